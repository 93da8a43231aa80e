// The queries' gradient and their notes, or else the gradient of the bias. A note is `out . dout`.

PORTABLE_KERNEL portable_query_grad(const __grid_constant__ Problem<Element> p, const __grid_constant__ Bias bias) {
    await_previous_kernel();
    using Real = Wide<Element>;
    using Rows = ::Rows<Element>;
    constexpr int TILE = 16 * SPAN;
    __shared__ Staging<Real, SPAN, COLUMNS> staging;
    Place<TILE, 16 * COLUMNS> place(p.heads, p.first_query, p.query_end, p.head_size);
    int b = place.b, kv_head = place.h / (p.heads / p.kv_heads);
    u32 head = (u32)b * p.heads + place.h;
    Rows q(p, p.q, p.q_strides, b, place.h, place.first, p.queries);
    Rows out(p, p.out, p.out_strides, b, place.h, place.first, p.queries);
    Rows dout(p, p.dout, p.out_strides, b, place.h, place.first, p.queries);

    Normaliser<Element> normalisers[SPAN] = {};
    Real delta[SPAN];
    UNROLLED(r, SPAN) {
        Real sum = 0;
#pragma unroll 1
        for (int d = column_of(0); d < p.head_size; d += 16) {
            sum += out.at(row_of(r), d) * dout.at(row_of(r), d);
        }
        delta[r] = row_sum(sum);
        bool inside = row_of(r) < q.count;
        i64 at = (i64)head * p.queries + place.first + row_of(r);
        if (inside) normalisers[r].load(p, at);
        if (inside && !p.dbias && place.slab + column_of(0) == 0) p.notes[at] = delta[r];
    }

    Real dq[SPAN][COLUMNS] = {};
    Sight<SPAN> sight(place.first, p.query_end, [&](int query) { return p.keys_of(b, query); });
    for (int first_key = sight.first, key_end = sight.end; first_key < key_end; first_key += TILE) {
        Rows k(p, p.k, p.k_strides, b, kv_head, first_key, key_end);
        Real scores[SPAN][SPAN] = {}, grads[SPAN][SPAN] = {};
        add_dots(staging, scores, q, k);
        add_dots(staging, grads, dout, Rows(p, p.v, p.v_strides, b, kv_head, first_key, key_end));
        UNROLLED(r, SPAN)
            UNROLLED(c, SPAN) {
                int query = place.first + row_of(r), key = first_key + column_of(c);
                Real slope, score = score_of(p, bias, scores[r][c], sight.own[r], key, b, place.h, query, key, slope);
                Real grad = normalisers[r].weight(score) * (grads[r][c] * dropout_factor(p, head, query, key) - delta[r]);
                bool seen = score != -infinity();
                grads[r][c] = seen ? grad * slope * Real(p.scale) : 0;
                i64 line = (i64)head * (p.query_end - p.first_query) + query - p.first_query;
                if (p.dbias && seen && place.slab == 0) p.dbias[line * p.keys + key] = grad;
            }
        if (!p.dbias) add_weighted(staging, dq, grads, k, place.slab);
    }
    if (!p.dbias) store_rows(p, dq, p.dq, p.q_strides, place, p.queries);
}
