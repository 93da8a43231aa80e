// Attention with a running softmax.

PORTABLE_KERNEL portable_forward(const __grid_constant__ Problem<Element> p, const __grid_constant__ Bias bias) {
    await_previous_kernel();
    using Real = Wide<Element>;
    using Rows = ::Rows<Element>;
    constexpr int TILE = 16 * SPAN;
    __shared__ Staging<Real, SPAN, COLUMNS> staging;
    Place<TILE, 16 * COLUMNS> place(p.heads, 0, p.queries, p.head_size);
    int b = place.b, kv_head = place.h / (p.heads / p.kv_heads);
    u32 head = (u32)b * p.heads + place.h;
    Rows q(p, p.q, p.q_strides, b, place.h, place.first, p.queries);
    Real sums[SPAN][COLUMNS] = {};
    Real peak[SPAN], total[SPAN] = {};
    UNROLLED(r, SPAN) peak[r] = -infinity();

    Sight<SPAN> sight(place.first, p.queries, [&](int query) { return p.keys_of(b, query); });
    for (int key = sight.first, key_end = sight.end; key < key_end; key += TILE) {
        Real scores[SPAN][SPAN] = {};
        add_dots(staging, scores, q, Rows(p, p.k, p.k_strides, b, kv_head, key, key_end));
        UNROLLED(r, SPAN) {
            int query = place.first + row_of(r);
            Real highest = peak[r];
            UNROLLED(c, SPAN) {
                Real slope;
                int own = key + column_of(c);
                scores[r][c] = score_of(p, bias, scores[r][c], sight.own[r], own, b, place.h, query, own, slope);
                highest = fmax(highest, scores[r][c]);
            }
            highest = row_max(highest);
            Real shift = highest == -infinity() ? 0 : highest;
            Real decay = exp(peak[r] - shift);
            peak[r] = highest;
            total[r] *= decay;
            UNROLLED(c, COLUMNS) sums[r][c] *= decay;
            UNROLLED(c, SPAN) {
                Real weight = exp(scores[r][c] - shift);
                total[r] += weight;
                scores[r][c] = weight * dropout_factor(p, head, query, key + column_of(c));
            }
        }
        add_weighted(staging, sums, scores, Rows(p, p.v, p.v_strides, b, kv_head, key, key_end),
                     place.slab);
    }

    UNROLLED(r, SPAN) {
        Real sum = row_sum(total[r]), inverse = 1 / sum;
        UNROLLED(c, COLUMNS) sums[r][c] = sum == 0 ? 0 : sums[r][c] * inverse;
        int query = place.first + row_of(r);
        if (query < p.queries && place.slab + column_of(0) == 0) {
            i64 at = (i64)head * p.queries + query;
            Real greatest = sum == 0 ? infinity() : peak[r], rest = sum == 0 ? 0 : log(sum);
            p.log_sums[at] = p.rests ? greatest : greatest + rest;
            if (p.rests) p.rests[at] = rest;
        }
    }
    store_rows(p, sums, p.out, p.out_strides, place, p.queries);
}
