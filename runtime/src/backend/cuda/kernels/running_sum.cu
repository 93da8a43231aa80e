// Running sums. A warp takes a segment of a row. If a row has several, a first launch leaves each
// one's total, and the second starts each from the totals before it.

constexpr int THREADS = 128, EACH = 4;

template <class T> INLINE T add(T a, T b) { return a + b; }
template <> INLINE i64 add(i64 a, i64 b) { return u64(a) + u64(b); }

// With no `out`, it writes the totals.
template <class T>
__global__ void __launch_bounds__(THREADS) running_sum(const T* x, T* totals, T* out, u64 rows, u64 width, u64 span) {
    await_previous_kernel();
    u64 segments = (width + span - 1) / span, row = thread_index() / WARP, segment = divide(row, segments);
    u32 lane = threadIdx.x % WARP;
    if (row >= rows) return;
    T carry = 0;
    for (u64 earlier = lane; out && earlier < segment; earlier += WARP) carry = add(carry, totals[row * segments + earlier]);
    UNROLL for (int step = WARP / 2; step > 0; step /= 2) carry = add(carry, __shfl_xor_sync(ALL_LANES, carry, step));

    u64 first = row * width + segment * span, end = min(first + span, (row + 1) * width);
    for (; first < end; first += EACH * WARP) {
        T sums[EACH];
        UNROLL for (int i = 0; i < EACH; i++) sums[i] = first + i * WARP + lane < end ? x[first + i * WARP + lane] : 0;
        UNROLL for (int i = 0; i < EACH; i++) {
            UNROLL for (int step = 1; step < WARP; step *= 2) {
                T earlier = __shfl_up_sync(ALL_LANES, sums[i], step);
                if (lane >= step) sums[i] = add(sums[i], earlier);
            }
            sums[i] = add(sums[i], carry);
            carry = __shfl_sync(ALL_LANES, sums[i], WARP - 1);
            if (out && first + i * WARP + lane < end) out[first + i * WARP + lane] = sums[i];
        }
    }
    if (!out && lane == 0) totals[row * segments + segment] = carry;
}
