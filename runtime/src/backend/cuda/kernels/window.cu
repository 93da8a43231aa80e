// Copies between a dense value and a strided window. Elements are moved in units of 1 to 16 bytes.

constexpr int THREADS = 256, BATCH = 4, TILE = 32;

struct Transfer {
    void* dense;
    void* window;
    Layout layout;
    u64 count;
    // If not zero, the dense side is [.., across, along], and the window is contiguous across.
    u64 across;
    u64 along;
    // If not null, the copy is a change of state, which may be cancelled.
    const Signals* signals;
    u32 unit;
    u32 into_window;
};

template <class Unit> INLINE void copy_in_order(const Transfer& copy) {
    auto dense = static_cast<Unit*>(copy.dense), window = static_cast<Unit*>(copy.window);
    u64 first = u64(blockIdx.x) * BATCH * THREADS + threadIdx.x;
    Unit units[BATCH];
    Unit* targets[BATCH];
    UNROLL for (int i = 0; i < BATCH; i++) {
        u64 position = first + i * THREADS;
        if (position >= copy.count) break;
        Unit* strided = window + copy.layout.offset(position);
        units[i] = *(copy.into_window ? dense + position : strided);
        targets[i] = copy.into_window ? strided : dense + position;
    }
    UNROLL for (int i = 0; i < BATCH; i++) {
        if (first + i * THREADS < copy.count) *targets[i] = units[i];
    }
}

// Turns a tile in shared memory, so that both sides are accessed along their rows.
template <class Unit> INLINE void copy_turning(const Transfer& copy, Unit (*tile)[TILE + 1]) {
    u64 outer = blockIdx.x;
    u64 first_along = divide(outer, (copy.along + TILE - 1) / TILE) * TILE;
    u64 first_across = divide(outer, (copy.across + TILE - 1) / TILE) * TILE;
    auto visit = [&](bool in_window, auto action) {
        UNROLL for (u32 y = 0; y < TILE; y += THREADS / TILE) {
            u32 fast = threadIdx.x % TILE, slow = threadIdx.x / TILE + y;
            u32 across = in_window ? fast : slow, along = in_window ? slow : fast;
            if (first_across + across >= copy.across || first_along + along >= copy.along) continue;
            u64 at = (outer * copy.across + first_across + across) * copy.along + first_along + along;
            action(tile[across][along],
                   in_window ? static_cast<Unit*>(copy.window)[copy.layout.offset(at)]
                             : static_cast<Unit*>(copy.dense)[at]);
        }
    };
    visit(!copy.into_window, [](Unit& staged, Unit& element) { staged = element; });
    __syncthreads();
    visit(copy.into_window, [](Unit& staged, Unit& element) { element = staged; });
}

template <bool = true>
__global__ void __launch_bounds__(THREADS) copy_window(const __grid_constant__ Transfer copy) {
    await_previous_kernel();
    if (copy.signals && copy.signals->cancels()) return;
    __shared__ u64 tile[TILE * (TILE + 1)];
    with_unit(copy.unit, [&](auto zero) {
        using Unit = decltype(zero);
        if constexpr (sizeof(Unit) <= sizeof(u64)) {
            if (copy.across) return copy_turning(copy, reinterpret_cast<Unit(*)[TILE + 1]>(tile));
        }
        copy_in_order<Unit>(copy);
    });
}

// A unit is one element, or a whole pack of them.
template <class T>
__global__ void __launch_bounds__(THREADS) add_into_window(const __grid_constant__ Transfer copy) {
    await_previous_kernel();
    constexpr int N = PACK<T>;
    u64 position = thread_index();
    if (position >= copy.count) return;
    int count = copy.unit / sizeof(T);
    T* base = static_cast<T*>(copy.window) + copy.layout.offset(position) * count;
    const T* part = static_cast<T*>(copy.dense) + position * count;
    if (count == 1) {
        *base = narrow<T>(widen(*base) + widen(*part));
        return;
    }
    auto old = Pack<T, N>::load(base), added = Pack<T, N>::load(part);
    Wide<T> sums[N];
    UNROLL for (int j = 0; j < N; j++) sums[j] = old[j] + added[j];
    Pack<T, N>::of(sums).store(base);
}
