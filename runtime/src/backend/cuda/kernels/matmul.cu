// A plain tiled product, for whatever cuBLASLt has no algorithm for.

constexpr int THREADS = 256, TILE = 64, DEPTH = 16, EACH = 4;

struct Product {
    u64 m;
    u64 n;
    u64 k;
    u32 a_transposed;
    u32 b_transposed;
};

// Stages TILE lines of a factor that is [lines, k], or [k, lines] if `k_first`.
template <class T>
INLINE void stage(Wide<T> (&tile)[DEPTH][TILE + 1], const T* factor, bool k_first, u64 first_line,
                  u64 lines, u64 first_depth, u64 k) {
    for (u32 i = threadIdx.x; i < TILE * DEPTH; i += THREADS) {
        u32 x = k_first ? i % TILE : i / DEPTH, z = k_first ? i / TILE : i % DEPTH;
        u64 line = first_line + x, depth = first_depth + z;
        u64 at = k_first ? depth * lines + line : line * k + depth;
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

    W sums[EACH][EACH] = {};
    for (u64 depth = 0; depth < p.k; depth += DEPTH) {
        stage(left, a + batch * p.m * p.k, p.a_transposed, first_row, p.m, depth, p.k);
        stage(right, b + batch * p.k * p.n, !p.b_transposed, first_column, p.n, depth, p.k);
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
