// The keys' and values' gradients. Rows are keys here.

PORTABLE_KERNEL portable_key_grad(const Problem<Element> p) {
    await_previous_kernel();
    using Real = Wide<Element>;
    using Rows = ::Rows<Element>;
    constexpr int TILE = 16 * SPAN;
    __shared__ Staging<Real, SPAN, COLUMNS> staging;
    Place<TILE, 16 * COLUMNS> place(p.kv_heads, p.keys, p.head_size);
    int b = place.b, group = p.heads / p.kv_heads;
    Rows k(p, p.k, p.k_strides, b, place.h, place.first, p.keys);
    Rows v(p, p.v, p.v_strides, b, place.h, place.first, p.keys);
    Real dk[SPAN][COLUMNS] = {}, dv[SPAN][COLUMNS] = {};
    Real scale = p.scale;

    for (int h = place.h * group; h < (place.h + 1) * group; ++h) {
        u32 head = (u32)b * p.heads + h;
        for (int first = max(place.first - p.offset, 0); first < p.queries; first += TILE) {
            Rows q(p, p.q, p.q_strides, b, h, first, p.queries);
            Rows dout(p, p.dout, p.out_strides, b, h, first, p.queries);
            Real weights[SPAN][SPAN] = {}, grads[SPAN][SPAN] = {};
            add_dots(staging, weights, k, q);
            add_dots(staging, grads, v, dout);
            UNROLLED(c, SPAN) {
                int query = first + column_of(c);
                i64 at = (i64)head * p.queries + min(query, p.queries - 1);
                Real log_sum_exp = p.log_sum_exp[at], delta = p.delta[at];
                UNROLLED(r, SPAN) {
                    int key = place.first + row_of(r);
                    bool seen = sees(p, b, query, key);
                    Real weight = exp(weights[r][c] * scale - log_sum_exp);
                    Real factor = dropout_factor(p, head, query, key);
                    grads[r][c] = seen ? weight * (grads[r][c] * factor - delta) * scale : 0;
                    weights[r][c] = seen ? weight * factor : 0;
                }
            }
            add_weighted(staging, dv, weights, dout, place.slab);
            add_weighted(staging, dk, grads, q, place.slab);
        }
    }
    store_rows(p, dk, p.dk, p.k_strides, place, p.keys);
    store_rows(p, dv, p.dv, p.v_strides, place, p.keys);
}
