// A block's product of ROWS lines by COLUMNS, whose terms stream through shared memory. Its four warps
// take a quarter each, and hold their sums as tensor cores do.

constexpr int THREADS = 128, ROWS = 128;

// Some terms of LINES lines: [LINES, DEPTH], or [DEPTH, LINES] if K_FIRST.
template <class T, int LINES, bool K_FIRST, bool PACKED> struct Tile {
    static constexpr int DEPTH = 64 / sizeof(T), UNIT = PACKED ? PACK<T> : 1;
    // The spare elements spread the rows over all banks.
    static constexpr int PITCH = K_FIRST ? LINES + 8 : DEPTH + PACK<T>;
    static constexpr int LEN = PITCH * (K_FIRST ? DEPTH : LINES);
    // A thread fetches one term of several lines, or a unit of terms.
    static constexpr int SHARERS = K_FIRST ? THREADS / DEPTH : DEPTH / UNIT;
    T* cells;

    static INLINE u32 own_term() { return K_FIRST ? threadIdx.x / SHARERS : threadIdx.x % SHARERS * UNIT; }

    INLINE T* at(u32 line, u32 term) const {
        return cells + (K_FIRST ? term * PITCH + line : line * PITCH + term);
    }

    // `source` gives where a line's own term is, or null for zeros. `any` is some readable address.
    template <class Source> INLINE void fetch(const T* any, Source source) const {
        constexpr int STEP = K_FIRST ? SHARERS * UNIT : THREADS / SHARERS;
        u32 first = K_FIRST ? threadIdx.x % SHARERS * UNIT : threadIdx.x / SHARERS;
        _Pragma("unroll 4") for (int i = 0; i < LINES / STEP; i++) {
            const T* from = source(first + i * STEP);
            T* to = at(first + i * STEP, own_term());
#if __CUDA_ARCH__ >= 800
            if constexpr (UNIT * sizeof(T) >= 4) {
                u32 address = __cvta_generic_to_shared(to), bytes = from ? UNIT * sizeof(T) : 0;
                asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
                             :
                             : "r"(address), "l"(from ? from : any), "n"(UNIT * sizeof(T)), "r"(bytes)
                             : "memory");
                continue;
            }
#endif
            using Unit = Bits<UNIT * sizeof(T)>;
            *reinterpret_cast<Unit*>(to) = from ? *reinterpret_cast<const Unit*>(from) : Unit{};
        }
    }

    // Sixteen lines by 32 bytes of terms, as a tensor core's left operand. Words 0 and 2 are the right
    // operand for the first eight lines, and words 1 and 3 for the rest.
    INLINE void fragment(u32 (&words)[4], u32 line, u32 term) const {
        u32 lane = threadIdx.x % WARP;
        if constexpr (same<T, float>) {
            UNROLL for (int i = 0; i < 4; i++) {
                words[i] = to_tf32(*at(line + lane / 4 + i % 2 * 8, term + lane % 4 + i / 2 * 4));
            }
        } else if constexpr (K_FIRST) {
            load_transposed_matrices(words, __cvta_generic_to_shared(at(line + (lane & 8), term + lane % 8 + lane / 16 * 8)));
        } else {
            load_matrices(words, __cvta_generic_to_shared(at(line + lane % 16, term + lane / 16 * 8)));
        }
    }
};

// [band][n][e] is at `row(band, e / 2)` and `column(n) + e % 2`.
template <class T, int COLUMNS, bool TENSOR_CORES> struct Sums {
    static constexpr int BANDS = ROWS / 32, EIGHTS = COLUMNS / 16;
    Wide<T> values[BANDS][EIGHTS][4] = {};

    static INLINE u32 first_row() { return threadIdx.x / WARP % 2 * (ROWS / 2); }
    static INLINE u32 first_column() { return threadIdx.x / WARP / 2 * (COLUMNS / 2); }
    static INLINE u32 row(int band, int half) { return first_row() + band * 16 + half * 8 + threadIdx.x % WARP / 4; }
    static INLINE u32 column(int n) { return first_column() + n * 8 + threadIdx.x % 4 * 2; }

    template <class A, class B> INLINE void add(A a, B b) {
        if constexpr (TENSOR_CORES) {
            UNROLL for (int term = 0; term < A::DEPTH; term += A::DEPTH / 2) {
                u32 rows[BANDS][4], columns[EIGHTS / 2][4];
                UNROLL for (int band = 0; band < BANDS; band++) a.fragment(rows[band], first_row() + band * 16, term);
                UNROLL for (int n = 0; n < EIGHTS / 2; n++) b.fragment(columns[n], first_column() + n * 16, term);
                UNROLL for (int n = 0; n < EIGHTS; n++) {
                    UNROLL for (int band = 0; band < BANDS; band++) {
                        mma<T>(values[band][n], rows[band], columns[n / 2][n % 2], columns[n / 2][n % 2 + 2]);
                    }
                }
            }
        } else {
            _Pragma("unroll 4") for (int term = 0; term < A::DEPTH; term++) {
                UNROLL for (int band = 0; band < BANDS; band++) {
                    UNROLL for (int n = 0; n < EIGHTS; n++) {
                        UNROLL for (int e = 0; e < 4; e++) {
                            values[band][n][e] +=
                                widen(*a.at(row(band, e / 2), term)) * widen(*b.at(column(n) + e % 2, term));
                        }
                    }
                }
            }
        }
    }

    // Takes in the terms `first..end`. `fetch` is given two tiles, and their first term.
    template <class A, class B, int STAGES, class Fetch> INLINE void add_all(u32 first, u32 end, Fetch fetch) {
        auto left = [](int stage) { return A{reinterpret_cast<T*>(shared_memory) + stage * (A::LEN + B::LEN)}; };
        auto right = [&](int stage) { return B{left(stage).cells + A::LEN}; };
        int steps = (end - first + A::DEPTH - 1) / A::DEPTH;
        _Pragma("unroll 1") for (int ahead = 0, step = 1 - STAGES; step < steps; ahead++, step++) {
#if __CUDA_ARCH__ >= 800
            asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
#endif
            __syncthreads();
            if (ahead < steps) fetch(left(ahead % STAGES), right(ahead % STAGES), first + ahead * A::DEPTH);
#if __CUDA_ARCH__ >= 800
            asm volatile("cp.async.commit_group;" ::: "memory");
#endif
            if (step >= 0) add(left(step % STAGES), right(step % STAGES));
        }
    }
};
