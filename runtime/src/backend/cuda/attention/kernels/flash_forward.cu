// Attention with a running softmax, in base 2. Shared memory holds the queries, then two stages of
// keys and values.

// Turns scores into weights relative to the running maximum, and rescales what came before.
template <int BANDS, int CHUNK, int HEAD_SIZE>
INLINE void advance_softmax(Product<BANDS, CHUNK>& scores, Product<BANDS, HEAD_SIZE>& sums,
                            float (&peak)[BANDS][2], float (&total)[BANDS][2]) {
    UNROLLED(band, BANDS)
        UNROLLED(half, 2) {
            float highest = peak[band][half];
            UNROLLED(n, CHUNK / 8)
                UNROLLED(e, 2) {
                    highest = fmaxf(highest, scores[band][n][half * 2 + e]);
                }
            highest = row_max(highest);
            float shift = highest == -infinity() ? 0.0f : highest;
            float decay = power_of_two(peak[band][half] - shift);
            peak[band][half] = highest;
            total[band][half] *= decay;
            UNROLLED(n, HEAD_SIZE / 8)
                UNROLLED(e, 2) sums[band][n][half * 2 + e] *= decay;
            UNROLLED(n, CHUNK / 8)
                UNROLLED(e, 2) {
                    float& score = scores[band][n][half * 2 + e];
                    score = power_of_two(score - shift);
                    total[band][half] += score;
                }
        }
}

FLASH_KERNEL flash_forward(const Problem<bf16> p) {
    await_previous_kernel();
    constexpr int ROWS = WARPS * BANDS * 16, PITCH = pitch(HEAD_SIZE);
    constexpr int OWNED_BYTES = ROWS * PITCH, STEP_BYTES = STEP * PITCH;
    QueryBlock<HEAD_SIZE, BANDS, STEP> block(p);
    u32 q_tile = shared_base(), stages = q_tile + OWNED_BYTES;
    fetch_rows<ROWS, HEAD_SIZE>(q_tile, p.q + p.q_strides.start(block.b, block.h), p.q_strides.row,
                                block.first, p.queries);
    block.find_keys(p);
    block.fetch_step(p, stages, 0);
    u64 random_key = DROPOUT ? *p.random_key : 0;
    float scale = (float)p.scale * LOG2_E;
    await_fetches();

    Factor<BANDS, HEAD_SIZE> q;
    load_factor(q, q_tile);
    Product<BANDS, HEAD_SIZE> sums;
    float peak[BANDS][2], total[BANDS][2] = {};
    UNROLLED(band, BANDS)
        UNROLLED(half, 2) peak[band][half] = -infinity();

    for (int step = 0, stage = 0; step < block.key_end; step += STEP, stage ^= 1) {
        await_fetches();
        if (step + STEP < block.key_end) {
            block.fetch_step(p, stages + (stage ^ 1) * 2 * STEP_BYTES, step + STEP);
        }
#pragma unroll 1
        for (int key = step; key < min(step + STEP, block.warp_key_end); key += CHUNK) {
            u32 k_chunk = stages + stage * 2 * STEP_BYTES + (key - step) * PITCH;
            Product<BANDS, CHUNK> scores;
            add_dots(scores, q, k_chunk);
            UNROLLED(band, BANDS)
                UNROLLED(n, CHUNK / 8)
                    UNROLLED(e, 4) scores[band][n][e] *= scale;
            block.hide(p, scores, key, -infinity());
            advance_softmax(scores, sums, peak, total);
            if (DROPOUT) {
                visit_dropout<false, BANDS, CHUNK>(p, random_key, block.head, block.warp_first, key,
                                                   [&](int band, int n, int e, bool kept) {
                                                       if (!kept) scores[band][n][e] = 0.0f;
                                                   });
            }
            add_weighted(sums, scores, k_chunk + STEP_BYTES);
        }
    }

    UNROLLED(band, BANDS)
        UNROLLED(half, 2) {
            float sum = row_sum(total[band][half]);
            float inverse = sum == 0.0f ? 0.0f : __fdividef(1.0f, sum);
            UNROLLED(n, HEAD_SIZE / 8)
                UNROLLED(e, 2) sums[band][n][half * 2 + e] *= inverse;
            int query = block.warp_first + row_of(band, half);
            if (query < p.queries && lane() % 4 == 0) {
                p.log_sum_exp[(i64)block.head * p.queries + query] =
                    sum == 0.0f ? infinity() : (peak[band][half] + __log2f(sum)) * (1.0f / LOG2_E);
            }
        }
    store_rows(sums, DROPOUT ? (float)p.keep_scale : 1.0f, q_tile,
               p.out + p.out_strides.start(block.b, block.h), p.out_strides.row, block.warp_first,
               p.queries);
}
