// Building blocks of flash attention on tensor cores, for bf16 on Ampere and later.
//
// A block owns some rows (queries, or keys for their gradient), of which each warp holds BANDS
// bands of 16 in registers. It streams the other side through shared memory, STEP rows at a time. A
// warp takes a step in chunks of CHUNK rows, and skips the chunks that it cannot see.

constexpr int WARPS = 4;
constexpr int THREADS = WARPS * WARP;
constexpr float LOG2_E = 1.4426950408889634f;

// The bytes from one row of a tile to the next. The spare 16 spread the eight rows of an `ldmatrix`
// over all banks.
constexpr int pitch(int head_size) { return head_size * 2 + 16; }

// RESIDENT is how many blocks a multiprocessor must have registers for.
#define FLASH_KERNEL                                                                               \
    template <int HEAD_SIZE, bool DROPOUT, int BANDS, int STEP, int CHUNK, int RESIDENT>           \
    __global__ __launch_bounds__(THREADS, RESIDENT) void

extern __shared__ uint4 shared_memory[];

INLINE u32 shared_base() { return (u32)__cvta_generic_to_shared(shared_memory); }

INLINE int lane() { return threadIdx.x & 31; }

// The first of the block's rows that this warp owns.
INLINE int warp_row(int bands) {
    return threadIdx.x / WARP * bands * 16;
}

INLINE float power_of_two(float x) {
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

// Four neighbouring lanes share each row of a fragment.
INLINE float row_sum(float x) {
    x += __shfl_xor_sync(ALL_LANES, x, 1);
    return x + __shfl_xor_sync(ALL_LANES, x, 2);
}

INLINE float row_max(float x) {
    x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, 1));
    return fmaxf(x, __shfl_xor_sync(ALL_LANES, x, 2));
}

// Starts copying rows `first..first + COUNT` into a tile. Rows from `end` on become zeros.
template <int COUNT, int HEAD_SIZE>
INLINE void fetch_rows(u32 tile, const bf16* head, i64 stride, int first, int end) {
    constexpr int PIECES = HEAD_SIZE / 8, PASS = THREADS / PIECES;
    static_assert(COUNT % PASS == 0, "every pass is whole");
    int row = threadIdx.x / PIECES, piece = threadIdx.x % PIECES;
    const bf16* from = head + (first + row) * stride + piece * 8;
    u32 to = tile + row * pitch(HEAD_SIZE) + piece * 16;
    UNROLLED(pass, COUNT / PASS) {
        int bytes = first + row + pass * PASS < end ? 16 : 0;
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                     :
                     : "r"(to + pass * PASS * pitch(HEAD_SIZE)), "l"(from + pass * PASS * stride),
                       "r"(bytes)
                     : "memory");
    }
}

INLINE void await_fetches() {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
}

INLINE void load_matrices(u32 (&x)[4], u32 address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                 : "r"(address)
                 : "memory");
}

INLINE void load_transposed_matrices(u32 (&x)[4], u32 address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                 : "r"(address)
                 : "memory");
}

INLINE void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// A warp's rows of a head, as left operands. Words 0 and 2 lie in `row_of(band, 0)`, and words 1
// and 3 in `row_of(band, 1)`.
template <int BANDS, int HEAD_SIZE> struct Factor {
    u32 words[BANDS][HEAD_SIZE / 16][4];

    INLINE auto& operator[](int band) { return words[band]; }
    INLINE auto& operator[](int band) const { return words[band]; }
};

// A warp's rows of a product: [band][n][e] is at `row_of(band, e / 2)` and `column_of(n, e)`.
template <int BANDS, int WIDTH> struct Product {
    float values[BANDS][WIDTH / 8][4] = {};

    INLINE auto& operator[](int band) { return values[band]; }
    INLINE auto& operator[](int band) const { return values[band]; }
};

INLINE int row_of(int band, int half) { return band * 16 + half * 8 + (lane() >> 2); }

INLINE int column_of(int n, int e) { return n * 8 + (lane() & 3) * 2 + (e & 1); }

template <int BANDS, int HEAD_SIZE>
INLINE void load_factor(Factor<BANDS, HEAD_SIZE>& x, u32 tile) {
    u32 address = tile + (warp_row(BANDS) + (lane() & 15)) * pitch(HEAD_SIZE) + (lane() >> 4) * 16;
    UNROLLED(band, BANDS)
        UNROLLED(d, HEAD_SIZE / 16) {
            load_matrices(x[band][d], address + band * 16 * pitch(HEAD_SIZE) + d * 32);
        }
}

// Adds the dot products of the warp's rows with the CHUNK rows at `chunk`.
template <int BANDS, int CHUNK, int HEAD_SIZE>
INLINE void add_dots(Product<BANDS, CHUNK>& scores, const Factor<BANDS, HEAD_SIZE>& x, u32 chunk) {
    u32 address =
        chunk + ((lane() & 7) + (lane() >> 4) * 8) * pitch(HEAD_SIZE) + (lane() >> 3 & 1) * 16;
    UNROLLED(d, HEAD_SIZE / 16)
        UNROLLED(n, CHUNK / 16) {
            u32 y[4];
            load_matrices(y, address + n * 16 * pitch(HEAD_SIZE) + d * 32);
            UNROLLED(band, BANDS) {
                mma(scores[band][2 * n], x[band][d], y[0], y[1]);
                mma(scores[band][2 * n + 1], x[band][d], y[2], y[3]);
            }
        }
}

// Adds the CHUNK rows at `chunk`, weighted by `weights` rounded to bf16.
template <int BANDS, int CHUNK, int HEAD_SIZE>
INLINE void add_weighted(Product<BANDS, HEAD_SIZE>& sums, const Product<BANDS, CHUNK>& weights,
                         u32 chunk) {
    u32 address = chunk + (lane() & 15) * pitch(HEAD_SIZE) + (lane() >> 4) * 16;
    UNROLLED(n, CHUNK / 16) {
        u32 x[BANDS][4];
        UNROLLED(band, BANDS)
            UNROLLED(word, 4) {
                const float (&from)[4] = weights[band][2 * n + word / 2];
                x[band][word] = pack_bf16(from[word % 2 * 2], from[word % 2 * 2 + 1]);
            }
        UNROLLED(d, HEAD_SIZE / 16) {
            u32 y[4];
            load_transposed_matrices(y, address + n * 16 * pitch(HEAD_SIZE) + d * 32);
            UNROLLED(band, BANDS) {
                mma(sums[band][2 * d], x[band], y[0], y[1]);
                mma(sums[band][2 * d + 1], x[band], y[2], y[3]);
            }
        }
    }
}

// Writes the warp's rows, the first of which is `first`. They pass through its part of an owned
// tile, so that each lane stores 16 bytes at a time.
template <int BANDS, int HEAD_SIZE>
INLINE void store_rows(const Product<BANDS, HEAD_SIZE>& sums, float factor, u32 tile, bf16* head,
                       i64 stride, int first, int end) {
    char* staged =
        (char*)shared_memory + (tile - shared_base()) + warp_row(BANDS) * pitch(HEAD_SIZE);
    __syncwarp();
    UNROLLED(band, BANDS)
        UNROLLED(n, HEAD_SIZE / 8)
            UNROLLED(half, 2) {
                *(u32*)(staged + row_of(band, half) * pitch(HEAD_SIZE) + column_of(n, 0) * 2) =
                    pack_bf16(sums[band][n][half * 2] * factor,
                              sums[band][n][half * 2 + 1] * factor);
            }
    __syncwarp();
    constexpr int PIECES = HEAD_SIZE / 8, PASS = 32 / PIECES;
    int piece = lane() % PIECES;
    UNROLLED(pass, BANDS * 16 / PASS) {
        int row = pass * PASS + lane() / PIECES;
        if (first + row < end) {
            *(uint4*)(head + (first + row) * stride + piece * 8) =
                *(const uint4*)(staged + row * pitch(HEAD_SIZE) + piece * 16);
        }
    }
}
