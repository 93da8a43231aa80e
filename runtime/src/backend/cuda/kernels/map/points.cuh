// How a generated kernel's threads find their points, reach memory and combine their reductions.

constexpr int THREADS = 256, WIDEST_PACK = 8;

// `Int` is i32 wherever every position fits in 31 bits, and multiplying then does for dividing.
template <class Int> struct Divisor {
    Int size, magic, shift;

    // Divides `n`, and gives the remainder.
    INLINE Int divide(Int& n) const {
        Int quotient;
        if constexpr (sizeof(Int) == 4) {
            quotient = (__umulhi(n, magic) + u32(n)) >> shift;
        } else {
            quotient = u64(n) / u64(size);
        }
        Int remainder = n - quotient * size;
        n = quotient;
        return remainder;
    }
};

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

INLINE u64* shared_cells() {
    __shared__ u64 cells[WIDEST_PACK * THREADS];
    return cells;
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
            auto cells = reinterpret_cast<T(*)[THREADS]>(shared_cells());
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

// Neighbouring elements. If there are several, they are aligned.
template <class T, int N> INLINE void load(Wide<T> (&values)[N], const T* from, bool inside) {
    if constexpr (N == 1) {
        values[0] = inside ? widen(*from) : Wide<T>(0);
    } else {
        Pack<T, N> pack = {};
        if (inside) pack = Pack<T, N>::load(from);
        UNROLL for (int j = 0; j < N; j++) values[j] = pack[j];
    }
}

// As `load`, in two halves with other work between them.
template <class T, int N> struct Ahead {
    Pack<T, N> pack = {};

    INLINE void fetch(const T* from) { pack = Pack<T, N>::load(from); }
    INLINE void take(Wide<T> (&values)[N]) const {
        UNROLL for (int j = 0; j < N; j++) values[j] = pack[j];
    }
};

template <class T> struct Ahead<T, 1> {
    T value = {};

    INLINE void fetch(const T* from) { value = *from; }
    INLINE void take(Wide<T> (&values)[1]) const { values[0] = widen(value); }
};

template <class T, int N> INLINE void store(T* to, const Wide<T> (&values)[N]) {
    if constexpr (N == 1) {
        *to = narrow<T>(values[0]);
    } else {
        Pack<T, N>::of(values).store(to);
    }
}

INLINE float unit_interval(u32 word) { return float(word >> 8) * 0x1p-24f; }

INLINE uint4 four_words(u64 position, u64 key) {
    return philox({u32(position >> 2), u32(position >> 34), 0, 0}, key);
}

__device__ __noinline__ float uniform_at(u64 position, u64 key) {
    uint4 bits = four_words(position, key);
    return unit_interval(position & 2 ? position & 1 ? bits.w : bits.z : position & 1 ? bits.y : bits.x);
}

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
