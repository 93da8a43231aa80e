// Reductions along one axis.

constexpr int THREADS = 256;

enum Reduction { SUM, MAX, MIN, ARG_MAX, ARG_MIN };

template <class W, int KIND> struct Running {
    static constexpr bool LARGEST = KIND == MAX || KIND == ARG_MAX;
    W value;

    static INLINE Running none() {
        if constexpr (KIND == SUM) {
            return {0};
        } else if constexpr (same<W, i64>) {
            return {LARGEST ? -0x7fffffffffffffff - 1 : 0x7fffffffffffffff};
        } else {
            return {LARGEST ? -infinity() : infinity()};
        }
    }

    static INLINE Running of(W value, u64) { return {value}; }

    static INLINE bool beats(W a, W b) { return (LARGEST ? a > b : a < b) || (a != a && b == b); }

    INLINE Running with(Running other) const {
        if constexpr (KIND != SUM) {
            return beats(other.value, value) ? other : *this;
        } else if constexpr (same<W, i64>) {
            return {i64(u64(value) + u64(other.value))};
        } else {
            return {value + other.value};
        }
    }

    template <class T> INLINE void write(void* out, u64 at) const {
        if constexpr (KIND == SUM) {
            static_cast<W*>(out)[at] = value;
        } else {
            static_cast<T*>(out)[at] = narrow<T>(value);
        }
    }
};

template <class W, int KIND> struct Leading {
    using Extreme = Running<W, KIND>;
    W value;
    u64 index;

    static INLINE Leading none() { return {Extreme::none().value, ~0ull}; }
    static INLINE Leading of(W value, u64 index) { return {value, index}; }

    INLINE Leading with(Leading other) const {
        bool earlier = other.index < index && !Extreme::beats(value, other.value);
        return earlier || Extreme::beats(other.value, value) ? other : *this;
    }

    template <class T> INLINE void write(void* out, u64 at) const {
        static_cast<i64*>(out)[at] = index;
    }
};

template <class W, int KIND> INLINE auto initial() {
    if constexpr (KIND >= ARG_MAX) {
        return Leading<W, KIND>::none();
    } else {
        return Running<W, KIND>::none();
    }
}

// An item is one row if ROWS (`inner` is 1), and otherwise one pack of columns. `lanes` threads of
// each of `gridDim.y` blocks share its steps along the axis.
template <class T, int KIND, bool ROWS>
__global__ void __launch_bounds__(THREADS)
    reduce(const T* x, void* out, u64 items, u64 len, u64 inner, u32 lanes, void* workspace,
           u32* tickets) {
    await_previous_kernel();
    using State = decltype(initial<Wide<T>, KIND>());
    constexpr int N = PACK<T>, RESULTS = ROWS ? 1 : N, BATCH = 4;
    auto merge = [](State a, State b) { return a.with(b); };

    u32 slots = THREADS / lanes, lane_stride = ROWS ? 1 : slots;
    u32 lane = ROWS ? threadIdx.x % lanes : threadIdx.x / slots;
    u32 slot = ROWS ? threadIdx.x / lanes : threadIdx.x % slots;
    u64 item = u64(blockIdx.x) * slots + slot, outer = item;
    u64 column = ROWS ? 0 : divide(outer, (inner + N - 1) / N) * N;
    u64 steps = item >= items ? 0 : ROWS ? (len + N - 1) / N : len;
    bool aligned = ROWS ? outer * len % N == 0 : inner % N == 0;
    x += outer * len * inner + column;

    State states[RESULTS];
    UNROLL for (State& state : states) state = State::none();
    u64 stride = lanes * gridDim.y;
    for (u64 first = blockIdx.y * lanes + lane; first < steps; first += BATCH * stride) {
        Pack<T, N> packs[BATCH];
        UNROLL for (int i = 0; i < BATCH; i++) {
            u64 step = first + i * stride;
            i64 count = step >= steps ? 0 : ROWS ? len - step * N : inner - column;
            packs[i] = Pack<T, N>::load(x + step * (ROWS ? N : inner), count, aligned);
        }
        UNROLL for (int j = 0; j < N; j++) {
            State batch = State::none();
            UNROLL for (int i = 0; i < BATCH; i++) {
                u64 step = first + i * stride, index = ROWS ? step * N + j : step;
                if (KIND == SUM || index < len) batch = batch.with(State::of(packs[i][j], index));
            }
            states[j % RESULTS] = states[j % RESULTS].with(batch);
        }
    }
    fold<THREADS>(states, lane, lanes, lane_stride, merge);

    if (gridDim.y > 1) {
        auto partial = [&](u32 block, int j) -> State& {
            u64 row = (u64(blockIdx.x) * gridDim.y + block) * RESULTS + j;
            return static_cast<State*>(workspace)[row * slots + slot];
        };
        if (lane == 0) {
            UNROLL for (int j = 0; j < RESULTS; j++) partial(blockIdx.y, j) = states[j];
        }
        if (!last_to_finish(tickets + blockIdx.x, gridDim.y)) return;
        UNROLL for (State& state : states) state = State::none();
        for (u32 block = lane; block < gridDim.y; block += lanes) {
            UNROLL for (int j = 0; j < RESULTS; j++) states[j] = states[j].with(partial(block, j));
        }
        fold<THREADS>(states, lane, lanes, lane_stride, merge);
    }

    if (lane > 0 || item >= items) return;
    UNROLL for (int j = 0; j < RESULTS; j++) {
        if (column + j < inner) states[j].template write<T>(out, outer * inner + column + j);
    }
}
