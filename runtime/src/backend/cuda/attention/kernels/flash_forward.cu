// Attention with a running softmax. Shared memory holds the stages of keys and values, then each
// group's queries.

// A thread's two rows. Their totals lack the other lanes' terms.
template <int HEAD> struct RunningSoftmax {
    Product<HEAD> sums = {};
    float peak[2] = {-infinity(), -infinity()}, total[2] = {};

    // Makes `highest` a row's peak, and gives what to take from its scores. A score times `unit`
    // is in base 2.
    INLINE float raise(int half, float highest, float unit) {
        highest = fmaxf(highest, peak[half]);
        float shift = highest == -infinity() ? 0.0f : highest;
        float decay = power_of_two((peak[half] - shift) * unit);
        peak[half] = highest;
        total[half] *= decay;
        UNROLLED(n, HEAD / 8) UNROLLED(e, 2) sums[n][2 * half + e] *= decay;
        return shift;
    }

    // Turns scores into weights. Only a PLAIN score is small enough to be scaled before it is shifted.
    template <bool PLAIN, int EIGHTS> INLINE void absorb(float (&scores)[EIGHTS][4], float unit) {
        UNROLLED(half, 2) {
            float highest = -infinity();
            UNROLLED(n, EIGHTS) highest = fmaxf(highest, fmaxf(scores[n][2 * half], scores[n][2 * half + 1]));
            float shift = raise(half, row_max(highest), unit), scaled = shift * unit, added[2] = {};
            UNROLLED(n, EIGHTS) UNROLLED(e, 2) {
                float& score = scores[n][2 * half + e];
                score = power_of_two(PLAIN ? fmaf(score, unit, -scaled) : (score - shift) * unit);
                added[e] += score;
            }
            total[half] += added[0] + added[1];
        }
    }

    // Of the blocks that share their rows, the last to finish takes in all their results, in order.
    // Says whether this is that one.
    INLINE bool gather(float* partials, u32* tickets, bool has_rows, float unit) {
        constexpr int VALUES = HEAD / 2 + 4;
        auto place = [&](u32 split, int value) {
            return partials + ((blockIdx.x * gridDim.y + split) * VALUES + value) * blockDim.x + threadIdx.x;
        };
        if (has_rows) {
            UNROLLED(half, 2) *place(blockIdx.y, half) = peak[half], *place(blockIdx.y, 2 + half) = total[half];
            UNROLLED(i, HEAD / 2) *place(blockIdx.y, 4 + i) = sums[i / 4][i % 4];
        }
        if (!last_to_finish(tickets + blockIdx.x, gridDim.y)) return false;
        *this = {};
        _Pragma("unroll 1") for (u32 split = 0; has_rows && split < gridDim.y; split++) {
            UNROLLED(half, 2) {
                float highest = __ldcg(place(split, half));
                float weight = power_of_two((highest - raise(half, highest, unit)) * unit);
                total[half] = fmaf(weight, __ldcg(place(split, 2 + half)), total[half]);
                UNROLLED(n, HEAD / 8) UNROLLED(e, 2) {
                    float& sum = sums[n][2 * half + e];
                    sum = fmaf(weight, __ldcg(place(split, 4 + 4 * n + 2 * half + e)), sum);
                }
            }
        }
        return true;
    }
};

FLASH_KERNEL flash_forward(const __grid_constant__ Problem<T> p, const __grid_constant__ Bias bias) {
    await_previous_kernel();
    Block<false> block(p);
    Stages<T, STEP, HEAD> stages{first_tile_address()};
    Factor<T, HEAD, HELD> q;
    q.tile = {stages.address + stages.BYTES + block.group * q.tile.BYTES};
    int rows = block.row_end - block.group_row;
    i64 q_start = p.q_strides.start(block.b, block.h) + block.group_row * p.q_strides.row;
    q.tile.template fetch<ALIGNED>(p.q + q_start, p.q_strides.row, rows, p.head_size);
    block.look(p);
    if (gridDim.y > 1) block.template share<STEP>();
    u64 random_key = DROPOUT ? *p.random_key : 0;
    float natural = PLAIN ? p.scale : 1, unit = natural * LOG2_E;

    RunningSoftmax<HEAD> softmax;
    stream_keys<CHUNK, ALIGNED>(p, block, stages, [&] { q.hold(); }, [&](auto keys, auto values, int row, int key) {
        Product<CHUNK> scores;
        start_dots(scores, q, keys, row);
        await_products<T, 0>(scores);
        if constexpr (!PLAIN) block.template score<true>(p, bias, scores, block.h, key, [](int, int, float) {});
        block.hide(p, scores, key, -infinity());
        softmax.template absorb<PLAIN>(scores, unit);
        if constexpr (DROPOUT) {
            block.template visit_dropout<CHUNK>(p, random_key, block.head, key, [&](int n, int e, bool kept) {
                if (!kept) scores[n][e] = 0.0f;
            });
        }
        start_weighted(softmax.sums, scores, values, row);
        await_products<T, 0>(softmax.sums);
    });
    if (gridDim.y > 1 && !softmax.gather(p.partials, p.tickets, block.warp_row < block.row_end, unit)) return;

    UNROLLED(half, 2) {
        float total = row_sum(softmax.total[half]), inverse = total == 0.0f ? 0.0f : __fdividef(1.0f, total);
        UNROLLED(n, HEAD / 8) UNROLLED(e, 2) {
            float& sum = softmax.sums[n][2 * half + e];
            sum = total == 0.0f ? 0.0f : sum * inverse;
        }
        if (block.row(half) >= block.row_end || lane() % 4 > 0) continue;
        i64 at = i64(block.head) * p.queries + block.row(half);
        float peak = total == 0.0f ? infinity() : softmax.peak[half] * natural, rest = total == 0.0f ? 0.0f : __logf(total);
        p.log_sums[at] = PLAIN ? peak + rest : peak;
        if (!PLAIN) p.rests[at] = rest;
    }
    T* out = p.out + p.out_strides.start(block.b, block.h) + block.group_row * p.out_strides.row;
    q.tile.template store<ALIGNED>(softmax.sums, DROPOUT ? float(p.keep_scale) : 1.0f, out, p.out_strides.row, rows, p.head_size);
}
