// How a generated kernel's threads find their points, reach memory and combine their reductions.

constexpr int THREADS = 256;

// An item is a row, or a pack of them if the innermost dimension is not reduced.
template <class Int, int RANK> struct Geometry {
    // The first blocks take packs, and any others take single points from `packed_points`.
    Int packed_blocks, packed_items, items, packed_points;
    // Each item's steps are dealt out, 2^log_run at a time, to 2^log_lanes threads in each of
    // `splits` blocks.
    Int turns, log_run, log_lanes, splits, tiles, first_ticket;
    // If not zero, a block takes a tile of the two innermost dimensions, which have these sizes.
    Int height, width;
    Divisor<Int> dims[RANK];
};

// One map's sizes and addresses. The generated code knows which word and number is which.
template <class Int, int RANK, int WORDS, int NUMBERS> struct Member {
    u64 words[WORDS];
    Geometry<Int, RANK> geometry;
    Int numbers[NUMBERS];
};

// Naming the address space, with `__cvta_global_to_generic`, makes NVRTC loop on some reductions.
template <class T> INLINE T* global(u64 address) { return reinterpret_cast<T*>(address); }

// A thread's share of shared memory, in units of 16 bytes.
constexpr int UNITS = 8;

INLINE uint4* shared_units() {
    __shared__ uint4 units[UNITS * THREADS];
    return units;
}

// A thread's place in a domain whose dimensions FIRST..END are reduced. It takes N points at a time
// along the innermost one.
template <class Int, int RANK, int FIRST, int END, int N, bool MAY_TILE> struct Walker {
    static constexpr bool REDUCES = FIRST < END, ALONG_ROWS = REDUCES && END == RANK;
    const Geometry<Int, RANK>& geometry;
    Int at[RANK] = {};
    bool exists;
    u32 lane = 0, slot = threadIdx.x, tile, split = 0;

    INLINE Walker(const Geometry<Int, RANK>& geometry, u32 block) : geometry(geometry), tile(block) {
        if constexpr (MAY_TILE) {
            if (geometry.height) {
                // A warp takes 8 by 4, so that it uses whole sectors whichever way an operand lies.
                locate<false, 1>(block);
                at[RANK - 2] = at[RANK - 2] * 32 + slot % 8 + slot / 32 % 4 * 8;
                at[RANK - 1] = (at[RANK - 1] * 8 + slot / 8 % 4 + slot / 128 * 4) * N;
                exists = at[RANK - 2] < geometry.height && at[RANK - 1] < geometry.width;
                return;
            }
        }
        u32 slots = THREADS;
        if constexpr (REDUCES) {
            slots >>= geometry.log_lanes;
            lane = ALONG_ROWS ? threadIdx.x & (lanes() - 1) : threadIdx.x >> (8 - geometry.log_lanes);
            slot = ALONG_ROWS ? threadIdx.x >> geometry.log_lanes : threadIdx.x & (slots - 1);
            // Blocks that run together then take neighbouring columns.
            if (is_split()) split = block / u32(geometry.tiles), tile = block % u32(geometry.tiles);
        }
        Int item = Int(tile) * Int(slots) + Int(slot);
        if constexpr (N == 1 && RANK == 1 && !REDUCES) item += geometry.packed_points;
        exists = item < (N > 1 ? geometry.packed_items : geometry.items);
        // A thread with no item must still take part in combining, so it reads the first.
        locate<false, N>(exists ? item : 0);
    }

    INLINE u32 lanes() const { return 1u << geometry.log_lanes; }
    INLINE bool is_split() const { return geometry.splits > 1; }

    template <bool REDUCED, int SCALE> INLINE void locate(Int position) {
        constexpr int OUTERMOST = REDUCED ? FIRST : FIRST == 0 ? END : 0;
        UNROLL for (int dim = RANK - 1; dim >= 0; dim--) {
            if ((FIRST <= dim && dim < END) != REDUCED) continue;
            at[dim] = dim == OUTERMOST ? position : geometry.dims[dim].divide(position);
            if (dim == RANK - 1) at[dim] *= SCALE;
        }
    }

    INLINE Int first_turn() const { return Int(split << geometry.log_lanes) + Int(lane); }
    INLINE Int takers() const { return geometry.splits << geometry.log_lanes; }

    INLINE Int steps() const {
        Int left = exists ? geometry.turns - first_turn() : 0;
        return left > 0 ? (left + takers() - 1) / takers() << geometry.log_run : 0;
    }

    INLINE void go_to(Int step) {
        Int turn = (step >> geometry.log_run) * takers() + first_turn();
        locate<true, N>(turn << geometry.log_run | step & ((1 << geometry.log_run) - 1));
    }

    INLINE Int offset(const Int* strides) const {
        Int sum = 0;
        UNROLL for (int dim = 0; dim < RANK; dim++) sum += at[dim] * strides[dim];
        return sum;
    }

    INLINE bool inside(const Int* ranges) const {
        bool all = true;
        UNROLL for (int dim = 0; dim < RANK; dim++) {
            all &= ranges[2 * dim] <= at[dim] && at[dim] < ranges[2 * dim + 1];
        }
        return all;
    }

    // Gives each lane of an item the combination of all their values. The whole block must call it.
    template <class T, int M, class Combine> INLINE void combine(T (&values)[M], Combine both) const {
        if constexpr (ALONG_ROWS) {
            Team{lanes()}.combine(values, both);
        } else if (geometry.log_lanes > 0) {
            auto cells = reinterpret_cast<T(*)[THREADS]>(shared_units());
            __syncthreads();
            UNROLL for (int j = 0; j < M; j++) cells[j][threadIdx.x] = values[j];
            _Pragma("unroll 1") for (u32 half = THREADS / 2; half >= THREADS / lanes(); half /= 2) {
                __syncthreads();
                if (threadIdx.x >= half) continue;
                UNROLL for (int j = 0; j < M; j++) {
                    cells[j][threadIdx.x] = both(cells[j][threadIdx.x], cells[j][threadIdx.x + half]);
                }
            }
            __syncthreads();
            UNROLL for (int j = 0; j < M; j++) values[j] = cells[j][slot];
            __syncthreads();
        }
    }

    // Where a block of a split item leaves one of its COUNT reductions. The totals follow the blocks.
    template <int COUNT, class T, int M>
    INLINE T& posted(T (&)[M], u64 workspace, int which, u32 block, int j) const {
        u64 line = ((u64(tile) * (geometry.splits + 1) + block) * COUNT + which) * M + j;
        return *global<T>(workspace + (line * (THREADS >> geometry.log_lanes) + slot) * 8);
    }

    template <int COUNT, class T, int M>
    INLINE void post(T (&values)[M], u64 workspace, int which, u32 block) const {
        if (lane > 0) return;
        UNROLL for (int j = 0; j < M; j++) posted<COUNT>(values, workspace, which, block, j) = values[j];
    }

    // For the last block of an item to finish.
    template <int COUNT, class T, int M, class Combine>
    INLINE void collect(T (&values)[M], u64 workspace, int which, T start, Combine both) const {
        UNROLL for (T& value : values) value = start;
        _Pragma("unroll 2") for (u32 block = lane; block < geometry.splits; block += lanes()) {
            UNROLL for (int j = 0; j < M; j++) {
                values[j] = both(values[j], posted<COUNT>(values, workspace, which, block, j));
            }
        }
        combine(values, both);
        post<COUNT>(values, workspace, which, geometry.splits);
    }

    // For the launches of later passes.
    template <int COUNT, class T, int M>
    INLINE void recall(T (&values)[M], u64 workspace, int which) const {
        UNROLL for (int j = 0; j < M; j++) {
            values[j] = posted<COUNT>(values, workspace, which, geometry.splits, j);
        }
    }
};

// Loads that run some steps ahead through shared memory, where they take no registers. Each step
// has STEP units. Single elements, and cards before Ampere, are loaded when they are taken.
template <int STEP, int N> struct Ring {
    static constexpr int DEPTH = STEP > 0 ? UNITS / STEP : 1;
#if __CUDA_ARCH__ >= 800
    static constexpr bool IS_USED = STEP > 0 && N > 1;
#else
    static constexpr bool IS_USED = false;
#endif

    static INLINE uint4* unit(u32 step, int which) {
        return shared_units() + (step % DEPTH * STEP + which) * THREADS + threadIdx.x;
    }

    template <class T> static INLINE void fetch(u32 step, int first, const T* from) {
        if constexpr (IS_USED && N < PACK<T>) {
            u32 to = __cvta_generic_to_shared(unit(step, first));
            asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(to), "l"(from), "n"(N * sizeof(T)) : "memory");
        } else if constexpr (IS_USED) {
            UNROLL for (int part = 0; part < N / PACK<T>; part++) {
                u32 to = __cvta_generic_to_shared(unit(step, first + part));
                asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from + part * PACK<T>) : "memory");
            }
        }
    }

    static INLINE void end_step() {
        if constexpr (IS_USED) asm volatile("cp.async.commit_group;" ::: "memory");
    }

    static INLINE void await_step() {
        if constexpr (IS_USED) asm volatile("cp.async.wait_group %0;" ::"n"(DEPTH - 1) : "memory");
    }

    template <class T> static INLINE void take(Wide<T> (&values)[N], u32 step, int first, const T* from) {
        if constexpr (IS_USED) {
            constexpr int EACH = N < PACK<T> ? N : PACK<T>;
            UNROLL for (int part = 0; part < N / EACH; part++) {
                auto pack = bit_cast<Pack<T, PACK<T>>>(*unit(step, first + part));
                UNROLL for (int j = 0; j < EACH; j++) values[part * EACH + j] = pack[j];
            }
        } else {
            load(values, from);
        }
    }
};

// At neighbouring positions. If there are several, the first is a multiple of four.
template <int N> INLINE void uniform(float (&values)[N], u64 first, u64 key) {
    if constexpr (N == 1) {
        values[0] = uniform_at(first, key);
    } else {
        UNROLL for (int i = 0; i < N; i += 4) {
            uint4 bits = four_words(first + i, key);
            u32 words[] = {bits.x, bits.y, bits.z, bits.w};
            UNROLL for (int j = 0; j < 4; j++) values[i + j] = unit_interval(words[j]);
        }
    }
}

INLINE i64 checked(i64 index, u64 bound, Signals* signals, u32 tag) {
    return check_index(index, bound, signals, tag) ? index : 0;
}
