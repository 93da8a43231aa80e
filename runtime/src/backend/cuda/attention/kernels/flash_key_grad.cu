// The keys' and values' gradients. Rows are keys here, and the block streams the queries of every
// head in its group.
//
// Shared memory holds the keys and values, then two stages of queries, `dout`, `log_sum_exp` and
// `delta`. Queries past the end are all zeros, so they add nothing and need no mask.

template <int STEP, int HEAD_SIZE>
INLINE void fetch_queries(const Problem<bf16>& p, u32 stage, int b, int h, int first) {
    constexpr int STEP_BYTES = STEP * pitch(HEAD_SIZE);
    fetch_rows<STEP, HEAD_SIZE>(stage, p.q + p.q_strides.start(b, h), p.q_strides.row, first,
                                p.queries);
    fetch_rows<STEP, HEAD_SIZE>(stage + STEP_BYTES, p.dout + p.out_strides.start(b, h),
                                p.out_strides.row, first, p.queries);
    static_assert(2 * STEP <= THREADS, "a thread fetches one statistic");
    if (threadIdx.x < 2 * STEP) {
        int query = first + threadIdx.x % STEP;
        const float* from = threadIdx.x < STEP ? p.log_sum_exp : p.delta;
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;"
                     :
                     : "r"(stage + 2 * STEP_BYTES + threadIdx.x * 4),
                       "l"(from + ((i64)b * p.heads + h) * p.queries + query),
                       "r"(query < p.queries ? 4 : 0)
                     : "memory");
    }
}

FLASH_KERNEL flash_key_grad(const Problem<bf16> p) {
    await_previous_kernel();
    constexpr int ROWS = WARPS * BANDS * 16, PITCH = pitch(HEAD_SIZE);
    constexpr int OWNED_BYTES = ROWS * PITCH, STEP_BYTES = STEP * PITCH;
    constexpr int STAGE_BYTES = 2 * STEP_BYTES + 2 * STEP * sizeof(float);
    u32 blocks = (p.keys + ROWS - 1) / ROWS;
    int b = blockIdx.x / blocks / p.kv_heads, kv_head = blockIdx.x / blocks % p.kv_heads;
    int first = blockIdx.x % blocks * ROWS, warp_first = first + warp_row(BANDS);
    const u8* padding = p.padding ? p.padding + (i64)b * p.keys : nullptr;
    int key_end = end_of_keys(padding, p.keys);

    u32 k_tile = shared_base(), v_tile = k_tile + OWNED_BYTES, stages = v_tile + OWNED_BYTES;
    i64 k_start = p.k_strides.start(b, kv_head), v_start = p.v_strides.start(b, kv_head);
    fetch_rows<ROWS, HEAD_SIZE>(k_tile, p.k + k_start, p.k_strides.row, first, key_end);
    fetch_rows<ROWS, HEAD_SIZE>(v_tile, p.v + v_start, p.v_strides.row, first, key_end);
    // Dropout's tiles start at multiples of 16.
    int first_query = max(first - p.offset, 0) & ~15;
    int group = p.heads / p.kv_heads, h = kv_head * group;
    int head_end = first < key_end && first_query < p.queries ? h + group : h;
    if (h < head_end) fetch_queries<STEP, HEAD_SIZE>(p, stages, b, h, first_query);
    u64 random_key = DROPOUT ? *p.random_key : 0;
    float scale = (float)p.scale * LOG2_E, keep_scale = p.keep_scale;
    await_fetches();

    Factor<BANDS, HEAD_SIZE> k, v;
    load_factor(k, k_tile);
    load_factor(v, v_tile);
    Product<BANDS, HEAD_SIZE> dk, dv;
    int warp_query_end = warp_first < key_end ? p.queries : 0;

    for (int step = first_query, stage = 0; h < head_end; stage ^= 1) {
        await_fetches();
        bool last = step + STEP >= p.queries;
        int next_h = h + last, next_step = last ? first_query : step + STEP;
        if (next_h < head_end) {
            fetch_queries<STEP, HEAD_SIZE>(p, stages + (stage ^ 1) * STAGE_BYTES, b, next_h,
                                           next_step);
        }
#pragma unroll 1
        for (int query = step; query < min(step + STEP, warp_query_end); query += CHUNK) {
            if (query + CHUNK + p.offset <= warp_first) continue;
            u32 q_chunk = stages + stage * STAGE_BYTES + (query - step) * PITCH;
            const float* log_sum_exp = (const float*)shared_memory + (query - step) +
                                       (2 * OWNED_BYTES + stage * STAGE_BYTES + 2 * STEP_BYTES) / 4;
            Product<BANDS, CHUNK> weights, grads;
            add_dots(weights, k, q_chunk);
            add_dots(grads, v, q_chunk + STEP_BYTES);
            UNROLLED(n, CHUNK / 8) {
                float2 pair = *(const float2*)(log_sum_exp + column_of(n, 0));
                UNROLLED(band, BANDS)
                    UNROLLED(e, 4) {
                        float shift = (e & 1 ? pair.y : pair.x) * LOG2_E;
                        weights[band][n][e] =
                            power_of_two(fmaf(weights[band][n][e], scale, -shift));
                    }
            }
            if (query + p.offset < warp_first + BANDS * 16 - 1) {
                UNROLLED(band, BANDS)
                    UNROLLED(n, CHUNK / 8)
                        UNROLLED(e, 4) {
                            if (query + column_of(n, e) + p.offset <
                                warp_first + row_of(band, e / 2)) {
                                weights[band][n][e] = 0.0f;
                            }
                        }
            }
            auto finish = [&](int band, int n, int e, bool kept) {
                float2 pair = *(const float2*)(log_sum_exp + STEP + column_of(n, 0));
                float &weight = weights[band][n][e], &grad = grads[band][n][e];
                if (DROPOUT) grad *= kept ? keep_scale : 0.0f;
                grad = weight * (grad - (e & 1 ? pair.y : pair.x));
                if (!kept) weight = 0.0f;
            };
            if (DROPOUT) {
                visit_dropout<true, BANDS, CHUNK>(p, random_key, (u32)b * p.heads + h, query,
                                                  warp_first, finish);
            } else {
                UNROLLED(band, BANDS)
                    UNROLLED(n, CHUNK / 8)
                        UNROLLED(e, 4) finish(band, n, e, true);
            }
            add_weighted(dv, weights, q_chunk + STEP_BYTES);
            add_weighted(dk, grads, q_chunk);
        }
        h = next_h;
        step = next_step;
    }

    // Rows never mix, so padded keys need no mask until here.
    UNROLLED(band, BANDS)
        UNROLLED(half, 2) {
            int key = warp_first + row_of(band, half);
            if (padding && key < p.keys && padding[key]) {
                UNROLLED(n, HEAD_SIZE / 8)
                    UNROLLED(e, 2) {
                        dk[band][n][half * 2 + e] = dv[band][n][half * 2 + e] = 0.0f;
                    }
            }
        }
    store_rows(dk, p.scale, k_tile, p.dk + k_start, p.k_strides.row, warp_first, p.keys);
    store_rows(dv, DROPOUT ? keep_scale : 1.0f, v_tile, p.dv + v_start, p.v_strides.row, warp_first,
               p.keys);
}
