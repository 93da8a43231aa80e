// The queries' gradient, and `delta`.

PORTABLE_KERNEL portable_query_grad(const Problem<Element> p) {
    await_previous_kernel();
    using Real = Wide<Element>;
    using Rows = ::Rows<Element>;
    constexpr int TILE = 16 * SPAN;
    __shared__ Staging<Real, SPAN, COLUMNS> staging;
    Place<TILE, 16 * COLUMNS> place(p.heads, p.queries, p.head_size);
    int b = place.b, kv_head = place.h / (p.heads / p.kv_heads);
    u32 head = (u32)b * p.heads + place.h;
    Rows q(p, p.q, p.q_strides, b, place.h, place.first, p.queries);
    Rows out(p, p.out, p.out_strides, b, place.h, place.first, p.queries);
    Rows dout(p, p.dout, p.out_strides, b, place.h, place.first, p.queries);

    Real log_sum_exp[SPAN], delta[SPAN];
    UNROLLED(r, SPAN) {
        Real sum = 0;
#pragma unroll 1
        for (int d = column_of(0); d < p.head_size; d += 16) {
            sum += out.at(row_of(r), d) * dout.at(row_of(r), d);
        }
        delta[r] = row_sum(sum);
        bool inside = row_of(r) < q.count;
        i64 at = (i64)head * p.queries + place.first + row_of(r);
        log_sum_exp[r] = inside ? p.log_sum_exp[at] : 0;
        if (inside && place.slab + column_of(0) == 0) p.delta[at] = delta[r];
    }

    Real dq[SPAN][COLUMNS] = {};
    Real scale = p.scale;
    int key_end = min(p.keys, place.first + TILE + p.offset);
    for (int first_key = 0; first_key < key_end; first_key += TILE) {
        Rows k(p, p.k, p.k_strides, b, kv_head, first_key, key_end);
        Real scores[SPAN][SPAN] = {}, grads[SPAN][SPAN] = {};
        add_dots(staging, scores, q, k);
        add_dots(staging, grads, dout, Rows(p, p.v, p.v_strides, b, kv_head, first_key, key_end));
        UNROLLED(r, SPAN)
            UNROLLED(c, SPAN) {
                int query = place.first + row_of(r), key = first_key + column_of(c);
                Real weight = exp(scores[r][c] * scale - log_sum_exp[r]);
                Real grad = grads[r][c] * dropout_factor(p, head, query, key) - delta[r];
                grads[r][c] = sees(p, b, query, key) ? weight * grad * scale : 0;
            }
        add_weighted(staging, dq, grads, k, place.slab);
    }
    store_rows(p, dq, p.dq, p.q_strides, place, p.queries);
}
