// A plain tiled product, for whatever cuBLASLt has no algorithm for, and the sum that ends a product
// that was taken in pieces.

constexpr int THREADS = 256, TILE = 64, DEPTH = 16, EACH = 4;

struct Factor {
    u64 batch_stride;
    u64 leading;
    u64 transposed;
};

struct Product {
    u64 m;
    u64 n;
    u64 k;
    Factor a;
    Factor b;
};

// Stages TILE lines of a factor that is [lines, k], or [k, lines] if `k_first`.
template <class T>
INLINE void stage(Wide<T> (&tile)[DEPTH][TILE + 1], const T* factor, u64 leading, bool k_first,
                  u64 first_line, u64 lines, u64 first_depth, u64 k) {
    for (u32 i = threadIdx.x; i < TILE * DEPTH; i += THREADS) {
        u32 x = k_first ? i % TILE : i / DEPTH, z = k_first ? i / TILE : i % DEPTH;
        u64 line = first_line + x, depth = first_depth + z;
        u64 at = k_first ? depth * leading + line : line * leading + depth;
        tile[z][x] = line < lines && depth < k ? widen(factor[at]) : Wide<T>(0);
    }
}

template <class T, class Out>
__global__ void __launch_bounds__(THREADS)
    matmul(Product p, const T* a, const T* b, const Out* bias, const Out* addend, Out* out) {
    await_previous_kernel();
    using W = Wide<T>;
    constexpr int SIDE = TILE / EACH;
    __shared__ W left[DEPTH][TILE + 1], right[DEPTH][TILE + 1];
    u64 batch = blockIdx.x;
    u64 first_column = divide(batch, (p.n + TILE - 1) / TILE) * TILE;
    u64 first_row = divide(batch, (p.m + TILE - 1) / TILE) * TILE;
    u32 x = threadIdx.x % SIDE, y = threadIdx.x / SIDE;

    a += batch * p.a.batch_stride;
    b += batch * p.b.batch_stride;
    W sums[EACH][EACH] = {};
    for (u64 depth = 0; depth < p.k; depth += DEPTH) {
        stage(left, a, p.a.leading, p.a.transposed, first_row, p.m, depth, p.k);
        stage(right, b, p.b.leading, !p.b.transposed, first_column, p.n, depth, p.k);
        __syncthreads();
        UNROLL for (int z = 0; z < DEPTH; z++) {
            UNROLL for (int i = 0; i < EACH; i++) {
                UNROLL for (int j = 0; j < EACH; j++) {
                    sums[i][j] += left[z][y + i * SIDE] * right[z][x + j * SIDE];
                }
            }
        }
        __syncthreads();
    }

    UNROLL for (int i = 0; i < EACH; i++) {
        UNROLL for (int j = 0; j < EACH; j++) {
            u64 row = first_row + y + i * SIDE, column = first_column + x + j * SIDE;
            if (row >= p.m || column >= p.n) continue;
            u64 at = (batch * p.m + row) * p.n + column;
            if (bias) sums[i][j] += widen(bias[column]);
            if (addend) sums[i][j] += widen(addend[at]);
            out[at] = narrow<Out>(sums[i][j]);
        }
    }
}

// Adds up `pieces` [count, results] and `rest` [results], which may be null, in a fixed order.
// `lanes` threads, a power of two, share each result.
template <class Out>
__global__ void __launch_bounds__(THREADS)
    sum_pieces(const Wide<Out>* pieces, const Wide<Out>* rest, u32 count, u32 lanes, u64 results,
               u64 n, const Out* bias, const Out* addend, Out* out) {
    await_previous_kernel();
    using W = Wide<Out>;
    u32 slots = THREADS / lanes, lane = threadIdx.x / slots;
    u64 at = u64(blockIdx.x) * slots + threadIdx.x % slots;
    W sum[1] = {};
    if (at < results) {
        _Pragma("unroll 8") for (u32 piece = lane; piece < count; piece += lanes) {
            sum[0] += pieces[piece * results + at];
        }
    }
    fold<THREADS>(sum, lane, lanes, slots, [](W a, W b) { return a + b; });
    if (lane > 0 || at >= results) return;
    if (rest) sum[0] += rest[at];
    u64 row = at;
    if (bias) sum[0] += widen(bias[divide(row, n)]);
    if (addend) sum[0] += widen(addend[at]);
    out[at] = narrow<Out>(sum[0]);
}
