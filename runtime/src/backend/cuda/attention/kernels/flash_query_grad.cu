// The queries' gradient, and `delta`. The keys' gradient recomputes the weights in a kernel of its
// own, so that no sum crosses blocks and the results are the same on every run.
//
// Shared memory holds the queries and `dout`, then two stages of keys and values.

INLINE float dot_of_pairs(u32 x, u32 y) {
    return low_bf16(x) * low_bf16(y) + high_bf16(x) * high_bf16(y);
}

FLASH_KERNEL flash_query_grad(const Problem<bf16> p) {
    await_previous_kernel();
    constexpr int ROWS = WARPS * BANDS * 16, PITCH = pitch(HEAD_SIZE);
    constexpr int OWNED_BYTES = ROWS * PITCH, STEP_BYTES = STEP * PITCH;
    QueryBlock<HEAD_SIZE, BANDS, STEP> block(p);
    u32 q_tile = shared_base(), dout_tile = q_tile + OWNED_BYTES, stages = dout_tile + OWNED_BYTES;
    static_assert(ROWS <= 2 * STEP, "`out` borrows the second stage");
    u32 out_tile = stages + 2 * STEP_BYTES;
    i64 q_start = p.q_strides.start(block.b, block.h);
    i64 out_start = p.out_strides.start(block.b, block.h);
    fetch_rows<ROWS, HEAD_SIZE>(q_tile, p.q + q_start, p.q_strides.row, block.first, p.queries);
    fetch_rows<ROWS, HEAD_SIZE>(dout_tile, p.dout + out_start, p.out_strides.row, block.first,
                                p.queries);
    fetch_rows<ROWS, HEAD_SIZE>(out_tile, p.out + out_start, p.out_strides.row, block.first,
                                p.queries);
    block.find_keys(p);
    block.fetch_step(p, stages, 0);
    u64 random_key = DROPOUT ? *p.random_key : 0;
    float scale = (float)p.scale * LOG2_E, keep_scale = p.keep_scale;
    i64 statistics = (i64)block.head * p.queries;
    float shift[BANDS][2], delta[BANDS][2];
    UNROLLED(band, BANDS)
        UNROLLED(half, 2) {
            int query = block.warp_first + row_of(band, half);
            shift[band][half] =
                query < p.queries ? p.log_sum_exp[statistics + query] * LOG2_E : 0.0f;
        }
    await_fetches();

    Factor<BANDS, HEAD_SIZE> q, dout, out;
    load_factor(dout, dout_tile);
    load_factor(out, out_tile);
    UNROLLED(band, BANDS)
        UNROLLED(half, 2) {
            float sum = 0.0f;
            UNROLLED(d, HEAD_SIZE / 16)
                UNROLLED(side, 2) {
                    sum +=
                        dot_of_pairs(out[band][d][side * 2 + half], dout[band][d][side * 2 + half]);
                }
            delta[band][half] = row_sum(sum);
            int query = block.warp_first + row_of(band, half);
            if (query < p.queries && lane() % 4 == 0)
                p.delta[statistics + query] = delta[band][half];
        }
    load_factor(q, q_tile);

    Product<BANDS, HEAD_SIZE> dq;
    for (int step = 0, stage = 0; step < block.key_end; step += STEP, stage ^= 1) {
        await_fetches();
        if (step + STEP < block.key_end) {
            block.fetch_step(p, stages + (stage ^ 1) * 2 * STEP_BYTES, step + STEP);
        }
#pragma unroll 1
        for (int key = step; key < min(step + STEP, block.warp_key_end); key += CHUNK) {
            u32 k_chunk = stages + stage * 2 * STEP_BYTES + (key - step) * PITCH;
            Product<BANDS, CHUNK> scores, grads;
            add_dots(scores, q, k_chunk);
            add_dots(grads, dout, k_chunk + STEP_BYTES);
            if (DROPOUT) {
                visit_dropout<false, BANDS, CHUNK>(p, random_key, block.head, block.warp_first, key,
                                                   [&](int band, int n, int e, bool kept) {
                                                       grads[band][n][e] *=
                                                           kept ? keep_scale : 0.0f;
                                                   });
            }
            UNROLLED(band, BANDS)
                UNROLLED(n, CHUNK / 8)
                    UNROLLED(e, 4) {
                        float weight =
                            power_of_two(fmaf(scores[band][n][e], scale, -shift[band][e / 2]));
                        grads[band][n][e] = weight * (grads[band][n][e] - delta[band][e / 2]);
                    }
            block.hide(p, grads, key, 0.0f);
            add_weighted(dq, grads, k_chunk);
        }
    }
    store_rows(dq, p.scale, q_tile, p.dq + q_start, p.q_strides.row, block.warp_first, p.queries);
}
