// Wide memory accesses, tables of operands and sums across threads.

// How many elements fill the widest access.
template <class T> constexpr int PACK = 16 / sizeof(T);

template <int BYTES> struct Sized;
template <> struct Sized<1> { using Type = u8; };
template <> struct Sized<2> { using Type = u16; };
template <> struct Sized<4> { using Type = u32; };
template <> struct Sized<8> { using Type = u64; };
template <> struct Sized<16> { using Type = uint4; };
template <int BYTES> using Bits = typename Sized<BYTES>::Type;

template <class To, class From> INLINE To bit_cast(const From& from) {
    To to;
    memcpy(&to, &from, sizeof(To));
    return to;
}

// N neighbouring elements, kept as they lie in memory until they are used, so that a thread can
// have many loads in flight.
template <class T, int N> struct Pack {
    static constexpr int BYTES = N * sizeof(T);
    static constexpr int PART = BYTES < 16 ? BYTES : 16;
    u32 words[BYTES / 4];

    INLINE Bits<sizeof(T)> bits(int i) const {
        if constexpr (sizeof(T) == 8) {
            return words[2 * i] | u64(words[2 * i + 1]) << 32;
        } else {
            return words[i * sizeof(T) / 4] >> i * sizeof(T) % 4 * 8;
        }
    }

    // The element must be zero so far.
    INLINE void put(int i, Bits<sizeof(T)> bits) {
        words[i * sizeof(T) / 4] |= u32(bits) << i * sizeof(T) % 4 * 8;
        if constexpr (sizeof(T) == 8) words[2 * i + 1] = bits >> 32;
    }

    INLINE Wide<T> operator[](int i) const {
        if constexpr (same<T, bf16>) {
            return i % 2 ? high_bf16(words[i / 2]) : low_bf16(words[i / 2]);
        } else if constexpr (same<T, bool>) {
            return bits(i) != 0;
        } else {
            return bit_cast<T>(bits(i));
        }
    }

    static INLINE Pack of(const Wide<T> (&values)[N]) {
        Pack pack = {};
        if constexpr (same<T, bf16>) {
            UNROLL for (int i = 0; i < N; i += 2) {
                pack.words[i / 2] = pack_bf16(values[i], values[i + 1]);
            }
        } else {
            UNROLL for (int i = 0; i < N; i++) pack.put(i, bit_cast<Bits<sizeof(T)>>(values[i]));
        }
        return pack;
    }

    // `from` is aligned to the pack's size, or to 16 bytes if that is less.
    static INLINE Pack load(const T* from) {
        Pack pack;
        UNROLL for (int part = 0; part < BYTES / PART; part++) {
            Bits<PART> bits = reinterpret_cast<const Bits<PART>*>(from)[part];
            memcpy(pack.words + part * PART / 4, &bits, PART);
        }
        return pack;
    }

    INLINE void store(T* to) const {
        UNROLL for (int part = 0; part < BYTES / PART; part++) {
            Bits<PART> bits;
            memcpy(&bits, words + part * PART / 4, PART);
            reinterpret_cast<Bits<PART>*>(to)[part] = bits;
        }
    }

    // Loads the first `count` elements, which may be any number, and gives zeros for the rest.
    static INLINE Pack load(const T* from, i64 count, bool aligned) {
        if (aligned && count >= N) return load(from);
        if (count <= 0) return {};
        return load_singly(from, count < N ? count : N);
    }

    INLINE void store(T* to, i64 count, bool aligned) const {
        if (aligned && count >= N) {
            store(to);
        } else if (count > 0) {
            store_singly(*this, to, 0, count < N ? count : N);
        }
    }

    static __device__ __noinline__ Pack load_singly(const T* from, int count) {
        Pack pack = {};
        UNROLL for (int i = 0; i < N; i++) {
            if (i < count) pack.put(i, reinterpret_cast<const Bits<sizeof(T)>*>(from)[i]);
        }
        return pack;
    }

    static __device__ __noinline__ void store_singly(Pack pack, T* to, int first, int end) {
        UNROLL for (int i = 0; i < N; i++) {
            if (first <= i && i < end) reinterpret_cast<Bits<sizeof(T)>*>(to)[i] = pack.bits(i);
        }
    }
};

// Neighbouring elements. If there are several, they are aligned.
template <class T, int N> INLINE void load(Wide<T> (&values)[N], const T* from, bool inside = true) {
    if constexpr (N == 1) {
        values[0] = inside ? widen(*from) : Wide<T>(0);
    } else {
        Pack<T, N> pack = {};
        if (inside) pack = Pack<T, N>::load(from);
        UNROLL for (int j = 0; j < N; j++) values[j] = pack[j];
    }
}

template <class T, int N> INLINE void store(T* to, const Wide<T> (&values)[N]) {
    if constexpr (N == 1) {
        *to = narrow<T>(values[0]);
    } else {
        Pack<T, N>::of(values).store(to);
    }
}

// Divides `n` by `by`, and gives the remainder. 32 bits are much quicker when they do.
INLINE u64 divide(u64& n, u64 by) {
    u64 quotient = (n | by) >> 32 ? n / by : u32(n) / u32(by);
    u64 remainder = n - quotient * by;
    n = quotient;
    return remainder;
}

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

INLINE u64 thread_index() { return u64(blockIdx.x) * blockDim.x + threadIdx.x; }

// It travels as a parameter, which a graph can capture. CAPACITY is even.
// Each entry's elements are cut into tiles, and `ends` counts the tiles up to and including it.
template <class Entry, int CAPACITY> struct Table {
    u64 count;
    u32 ends[CAPACITY];
    Entry entries[CAPACITY];

    INLINE u32 tiles() const { return count ? ends[count - 1] : 0; }

    // Gives the entry that holds `tile`, and makes `tile` count from that entry's start.
    INLINE u32 find(u32& tile) const {
        u32 low = 0, high = count - 1;
        while (low < high) {
            u32 middle = (low + high) / 2;
            if (ends[middle] <= tile) {
                low = middle + 1;
            } else {
                high = middle;
            }
        }
        if (low > 0) tile -= ends[low - 1];
        return low;
    }
};

// The threads of a block that share a row: a power of two up to a warp, or any number of warps.
struct Team {
    u32 lanes;

    INLINE u32 lane() const { return threadIdx.x % lanes; }
    INLINE u32 in_block() const { return threadIdx.x / lanes; }
    INLINE u32 per_block() const { return blockDim.x / lanes; }
    INLINE u64 in_grid() const { return u64(blockIdx.x) * per_block() + in_block(); }

    // Gives every lane the same combination of each value. The whole block must call it.
    template <class T, int N, class Combine>
    INLINE void combine(T (&values)[N], Combine combine) const {
        UNROLL for (int step = WARP / 2; step > 0; step /= 2) {
            if (step >= lanes) continue;
            UNROLL for (T& x : values) x = combine(x, __shfl_xor_sync(ALL_LANES, x, step));
        }
        if (lanes <= WARP) return;
        __shared__ T by_warp[WARP][N];
        __syncthreads();
        if (threadIdx.x % WARP == 0) {
            UNROLL for (int i = 0; i < N; i++) by_warp[threadIdx.x / WARP][i] = values[i];
        }
        __syncthreads();
        u32 warps = lanes / WARP, first = in_block() * warps;
        UNROLL for (int i = 0; i < N; i++) values[i] = by_warp[first][i];
        _Pragma("unroll 1") for (u32 warp = first + 1; warp < first + warps; warp++) {
            UNROLL for (int i = 0; i < N; i++) values[i] = combine(values[i], by_warp[warp][i]);
        }
    }

    template <class T, int N> INLINE void sum(T (&values)[N]) const {
        combine(values, [](T a, T b) { return a + b; });
    }
};

// Combines the values of `count` threads that lie `stride` apart, where `count` is a power of two
// and this thread is number `rank` of them. The first gets the result. The whole block must call it.
template <int THREADS, class T, int N, class Combine>
INLINE void fold(T (&values)[N], u32 rank, u32 count, u32 stride, Combine combine) {
    __shared__ T posted[N][THREADS];
    for (u32 half = count / 2; half > 0; half /= 2) {
        if (half <= rank && rank < 2 * half) {
            UNROLL for (int i = 0; i < N; i++) posted[i][threadIdx.x] = values[i];
        }
        __syncthreads();
        if (rank < half) {
            UNROLL for (int i = 0; i < N; i++) {
                values[i] = combine(values[i], posted[i][threadIdx.x + half * stride]);
            }
        }
    }
}

// The hardware's exponential: a few units in the last place near zero, where the terms that matter
// in a softmax lie, and zero in place of subnormal results.
INLINE float quick_exp(float x) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * 1.4426950408889634f));
    return power;
}

INLINE double quick_exp(double x) { return exp(x); }
