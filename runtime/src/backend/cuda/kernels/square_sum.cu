// The sum of the squares of many values at once.

constexpr int THREADS = 256;

template <class T> struct Squared {
    const T* elements;
    u64 count;
};

constexpr int SQUARE_BATCH = 4;

template <class T, int CAPACITY>
__global__ void __launch_bounds__(THREADS)
    square_sum(const __grid_constant__ Table<Squared<T>, CAPACITY> table, double* out, u32 adds,
               double* partials, u32* tickets) {
    await_previous_kernel();
    constexpr int N = PACK<T>;
    double sum[] = {0};
    for (u32 next = blockIdx.x; next < table.tiles(); next += gridDim.x) {
        u32 tile = next;
        Squared<T> value = table.entries[table.find(tile)];
        Pack<T, N> packs[SQUARE_BATCH];
        UNROLL for (int i = 0; i < SQUARE_BATCH; i++) {
            u64 at = ((u64(tile) * SQUARE_BATCH + i) * THREADS + threadIdx.x) * N;
            packs[i] = Pack<T, N>::load(value.elements + at, value.count - at, true);
        }
        UNROLL for (const auto& pack : packs) {
            UNROLL for (int j = 0; j < N; j++) sum[0] += double(pack[j]) * double(pack[j]);
        }
    }
    Team{THREADS}.sum(sum);
    if (threadIdx.x == 0) partials[blockIdx.x] = sum[0];
    if (!last_to_finish(tickets, gridDim.x)) return;
    sum[0] = 0;
    for (u32 block = threadIdx.x; block < gridDim.x; block += THREADS) sum[0] += partials[block];
    Team{THREADS}.sum(sum);
    if (threadIdx.x == 0) *out = adds ? *out + sum[0] : sum[0];
}
