// The products of flash attention on tensor cores, in bf16 or TF32.
//
// Each group of a block owns 64 rows: queries, or keys for their gradient. The block streams the other
// side through two stages of shared memory, STEP rows at a time. A group takes a step in chunks of
// CHUNK rows, and skips the chunks that it cannot see. Heads are padded with zeros to HEAD.

constexpr float LOG2_E = 1.4426950408889634f;

// A block has up to GROUPS, and a multiprocessor must have registers for RESIDENT blocks. If HELD,
// the owned rows stay in registers.
#define FLASH_KERNEL                                                                               \
    template <class T, int HEAD, int GROUPS, int RESIDENT, int STEP, int CHUNK, bool HELD,         \
              bool ALIGNED, bool DROPOUT, bool PLAIN, bool TO_BIAS, class Bias = NoBias>           \
    __global__ __launch_bounds__(GROUPS * GROUP_THREADS, RESIDENT) void

template <class T> constexpr bool IS_ASYNC = HAS_WGMMA && same<T, bf16>;

INLINE float power_of_two(float x) {
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

// Four neighbouring lanes share each row of a product.
INLINE float row_sum(float x) {
    x += __shfl_xor_sync(ALL_LANES, x, 1);
    return x + __shfl_xor_sync(ALL_LANES, x, 2);
}

INLINE float row_max(float x) {
    x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, 1));
    return fmaxf(x, __shfl_xor_sync(ALL_LANES, x, 2));
}

template <class T> INLINE void load_rounded(u32 (&words)[4], u32 address) {
    load_matrices(words, address);
    if constexpr (same<T, float>) UNROLLED(i, 4) words[i] = to_tf32(__uint_as_float(words[i]));
}

// A group's owned rows, as a left operand.
template <class T, int HEAD, bool HELD> struct Factor {
    using Tile = SwizzledTile<T, GROUP_ROWS, HEAD>;
    static constexpr int DEPTHS = Tile::PIECES / 2;
    Tile tile;
    u32 words[HELD ? DEPTHS : 1][4];

    INLINE void load(u32 (&to)[4], int depth) const {
        int row = threadIdx.x % GROUP_THREADS / WARP * 16 + lane() % 16;
        load_rounded<T>(to, tile.piece(row, 2 * depth + lane() / 16));
    }

    // Once the tile has arrived.
    INLINE void hold() {
        if constexpr (HELD) UNROLLED(depth, DEPTHS) load(words[depth], depth);
    }
};

// Starts on the dot products of the owned rows with a chunk of `tile`, from row `first`.
template <class T, int HEAD, bool HELD, int STEP, int EIGHTS>
INLINE void start_dots(float (&dots)[EIGHTS][4], Factor<T, HEAD, HELD>& x, SwizzledTile<T, STEP, HEAD> tile, int first) {
    if constexpr (IS_ASYNC<T>) {
        static_assert(!HELD, "ptxas 12.9 and 13.0 give away a `wgmma` operand's registers while a loop still needs them");
        begin_products();
        wgmma<8 * EIGHTS, 0, false, false, false>(dots, x.tile.descriptor(0, 0), tile.descriptor(first, 0));
        UNROLL for (int depth = 1; depth < x.DEPTHS; depth++) {
            wgmma<8 * EIGHTS, 0, true, false, false>(dots, x.tile.descriptor(0, 2 * depth), tile.descriptor(first, 2 * depth));
        }
        end_products();
    } else {
        UNROLLED(n, EIGHTS) UNROLLED(e, 4) dots[n][e] = 0;
        UNROLLED(depth, x.DEPTHS) {
            u32 (&left)[4] = x.words[HELD ? depth : 0];
            if constexpr (!HELD) x.load(left, depth);
            UNROLLED(n, EIGHTS / 2) {
                u32 right[4];
                int row = n * 16 + lane() % 8 + lane() / 16 * 8;
                load_rounded<T>(right, tile.piece(row, 2 * depth + lane() / 8 % 2) + first * 128);
                mma<T>(dots[2 * n], left, right[0], right[1]);
                mma<T>(dots[2 * n + 1], left, right[2], right[3]);
            }
        }
    }
}

// `wgmma` takes the columns from FIRST on in parts whose widths are powers of two.
template <int FIRST, int EIGHTS, class Tile>
INLINE void wgmma_weighted(float (&sums)[EIGHTS][4], const u32 (&weights)[4], Tile tile, int row) {
    constexpr int REST = 8 * EIGHTS - FIRST;
    constexpr int WIDTH = REST >= 256 ? 256 : REST >= 128 ? 128 : REST >= 64 ? 64 : REST;
    wgmma<WIDTH, FIRST, true, false, true>(sums, weights, tile.descriptor(row, FIRST / 8));
    if constexpr (WIDTH < REST) wgmma_weighted<FIRST + WIDTH>(sums, weights, tile, row);
}

// Starts adding a chunk of `tile`, from row `first`, weighted by `weights` rounded to its type.
template <class T, int HEAD, int STEP, int EIGHTS, int CHUNK_EIGHTS>
INLINE void start_weighted(float (&sums)[EIGHTS][4], const float (&weights)[CHUNK_EIGHTS][4],
                           SwizzledTile<T, STEP, HEAD> tile, int first) {
    if constexpr (same<T, float>) {
        // The terms are taken in the order in which a thread holds their weights.
        UNROLLED(n, CHUNK_EIGHTS) {
            u32 left[] = {to_tf32(weights[n][0]), to_tf32(weights[n][2]), to_tf32(weights[n][1]), to_tf32(weights[n][3])};
            UNROLLED(d, EIGHTS) {
                u32 right[2];
                UNROLLED(e, 2) {
                    u32 piece = tile.piece(column_of(n, e), 2 * d + lane() / 16) + first * 128;
                    right[e] = to_tf32(in_shared<float>(piece + lane() / 4 % 4 * 4));
                }
                mma<T>(sums[d], left, right[0], right[1]);
            }
        }
    } else {
        u32 left[CHUNK_EIGHTS / 2][4];
        UNROLLED(n, CHUNK_EIGHTS) UNROLLED(half, 2) {
            left[n / 2][n % 2 * 2 + half] = pack_bf16(weights[n][2 * half], weights[n][2 * half + 1]);
        }
        if constexpr (IS_ASYNC<T>) {
            UNROLLED(n, CHUNK_EIGHTS / 2) UNROLLED(i, 4) asm volatile("" : "+r"(left[n][i])::"memory");
            pin(sums);
            begin_products();
            UNROLLED(n, CHUNK_EIGHTS / 2) wgmma_weighted<0>(sums, left[n], tile, first + 16 * n);
            end_products();
        } else {
            UNROLLED(n, CHUNK_EIGHTS / 2) UNROLLED(d, EIGHTS / 2) {
                u32 right[4];
                load_transposed_matrices(right, tile.piece(n * 16 + lane() % 16, 2 * d + lane() / 16) + first * 128);
                mma<T>(sums[2 * d], left[n], right[0], right[1]);
                mma<T>(sums[2 * d + 1], left[n], right[2], right[3]);
            }
        }
    }
}

// Waits for these products, and leaves the LATER last that were started to go on.
template <class T, int LATER, class... Products> INLINE void await_products(Products&... products) {
    if constexpr (IS_ASYNC<T>) {
        await_wgmma<LATER>();
        (pin(products), ...);
    }
}
