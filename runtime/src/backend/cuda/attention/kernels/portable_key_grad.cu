// The keys' and values' gradients. Rows are keys here.

PORTABLE_KERNEL portable_key_grad(const __grid_constant__ Problem<Element> p, const __grid_constant__ Bias bias) {
    await_previous_kernel();
    using Real = Wide<Element>;
    using Rows = ::Rows<Element>;
    constexpr int TILE = 16 * SPAN;
    __shared__ Staging<Real, SPAN, COLUMNS> staging;
    Place<TILE, 16 * COLUMNS> place(p.kv_heads, 0, p.keys, p.head_size);
    int b = place.b, group = p.heads / p.kv_heads;
    Rows k(p, p.k, p.k_strides, b, place.h, place.first, p.keys);
    Rows v(p, p.v, p.v_strides, b, place.h, place.first, p.keys);
    Real dk[SPAN][COLUMNS] = {}, dv[SPAN][COLUMNS] = {};
    Sight<SPAN> sight(place.first, p.keys, [&](int key) { return p.queries_of(b, key); });

    for (int h = place.h * group; h < (place.h + 1) * group; ++h) {
        u32 head = (u32)b * p.heads + h;
        for (int first = sight.first; first < sight.end; first += TILE) {
            Rows q(p, p.q, p.q_strides, b, h, first, p.queries);
            Rows dout(p, p.dout, p.out_strides, b, h, first, p.queries);
            Real weights[SPAN][SPAN] = {}, grads[SPAN][SPAN] = {};
            add_dots(staging, weights, k, q);
            add_dots(staging, grads, v, dout);
            UNROLLED(c, SPAN) {
                int query = first + column_of(c);
                i64 at = (i64)head * p.queries + min(query, p.queries - 1);
                Normaliser<Element> normaliser;
                normaliser.load(p, at);
                Real delta = p.notes[at];
                UNROLLED(r, SPAN) {
                    int key = place.first + row_of(r);
                    Real slope, score = score_of(p, bias, weights[r][c], sight.own[r], query, b, h, query, key, slope);
                    Real weight = normaliser.weight(score), factor = dropout_factor(p, head, query, key);
                    bool seen = score != -infinity();
                    grads[r][c] = seen ? weight * (grads[r][c] * factor - delta) * slope * Real(p.scale) : 0;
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
