// Building blocks of attention without tensor cores, for any float type, head size and alignment.
//
// A block of 16 by 16 threads owns a tile of 16 * SPAN rows, and meets the other side a tile at a
// time. It writes a slab of 16 * COLUMNS elements of each row; wider heads take several blocks.

constexpr int THREADS = 256;
constexpr int DEPTH = 32;

#define PORTABLE_KERNEL                                                                            \
    template <class Element, int SPAN, int COLUMNS> __global__ __launch_bounds__(THREADS) void

template <class Real, int SPAN, int COLUMNS> struct Staging {
    union {
        Real factors[2][16 * SPAN][DEPTH + 1];
        Real terms[16][16 * COLUMNS];
    };
    Real weights[16 * SPAN][16 * SPAN + 1];
};

// A thread's element [r][c] of a product is at `row_of(r)` and `column_of(c)`.
INLINE int row_of(int r) {
    return r * 16 + threadIdx.x / 16;
}

INLINE int column_of(int c) { return c * 16 + threadIdx.x % 16; }

template <class Real> INLINE Real row_sum(Real x) {
    UNROLLED(bit, 4) x += __shfl_xor_sync(ALL_LANES, x, 1 << bit);
    return x;
}

template <class Real> INLINE Real row_max(Real x) {
    UNROLLED(bit, 4) x = fmax(x, __shfl_xor_sync(ALL_LANES, x, 1 << bit));
    return x;
}

// Which rows and slab of which head a block owns.
template <int TILE, int SLAB> struct Place {
    int b, h, first, slab;

    INLINE Place(int heads, int rows, int head_size) {
        u32 slabs = max((head_size + SLAB - 1) / SLAB, 1), tiles = (rows + TILE - 1) / TILE;
        slab = blockIdx.x % slabs * SLAB;
        first = blockIdx.x / slabs % tiles * TILE;
        h = blockIdx.x / slabs / tiles % heads;
        b = blockIdx.x / slabs / tiles / heads;
    }
};

// The rows of a head from `first` on, which read as zeros past its edges.
template <class Element> struct Rows {
    const Element* data;
    i64 stride;
    int count, width;

    INLINE Rows(const Problem<Element>& p, const Element* base, const Strides& strides, int b,
                int h, int first, int end)
        : data(base + strides.start(b, h) + first * strides.row), stride(strides.row),
          count(end - first), width(p.head_size) {}

    INLINE Wide<Element> at(int row, int d) const {
        return row < count && d < width ? widen(data[row * stride + d]) : 0;
    }
};

template <class Element> INLINE bool sees(const Problem<Element>& p, int b, int query, int key) {
    return query < p.queries && key < p.keys && key <= query + p.offset &&
           !(p.padding && p.padding[(i64)b * p.keys + key]);
}

// What dropout multiplies a weight by.
template <class Element>
INLINE Wide<Element> dropout_factor(const Problem<Element>& p, u32 head, int query, int key) {
    if (!p.random_key) return 1;
    return keeps(*p.random_key, p.drop_threshold, head, query, key) ? p.keep_scale : 0;
}

// Adds the dot products of a tile of `x` with a tile of `y`.
template <class Real, int SPAN, int COLUMNS, class Element>
INLINE void add_dots(Staging<Real, SPAN, COLUMNS>& staging, Real (&scores)[SPAN][SPAN],
                     const Rows<Element>& x, const Rows<Element>& y) {
    auto &xs = staging.factors[0], &ys = staging.factors[1];
#pragma unroll 1
    for (int start = 0; start < x.width; start += DEPTH) {
        __syncthreads();
#pragma unroll 4
        for (int row = threadIdx.x / DEPTH; row < 16 * SPAN; row += THREADS / DEPTH) {
            int d = threadIdx.x % DEPTH;
            xs[row][d] = x.at(row, start + d);
            ys[row][d] = y.at(row, start + d);
        }
        __syncthreads();
#pragma unroll 4
        for (int d = 0; d < DEPTH; ++d) {
            UNROLLED(r, SPAN)
                UNROLLED(c, SPAN) scores[r][c] += xs[row_of(r)][d] * ys[column_of(c)][d];
        }
    }
}

// Adds one slab of a tile of `y`, weighted by `weights`.
template <class Real, int SPAN, int COLUMNS, class Element>
INLINE void add_weighted(Staging<Real, SPAN, COLUMNS>& staging, Real (&sums)[SPAN][COLUMNS],
                         const Real (&weights)[SPAN][SPAN], const Rows<Element>& y, int slab) {
    auto& ys = staging.terms;
    __syncthreads();
    UNROLLED(r, SPAN)
        UNROLLED(c, SPAN) staging.weights[row_of(r)][column_of(c)] = weights[r][c];
#pragma unroll 1
    for (int start = 0; start < min(16 * SPAN, y.count); start += 16) {
        UNROLLED(c, COLUMNS) {
            ys[row_of(0)][column_of(c)] = y.at(start + row_of(0), slab + column_of(c));
        }
        __syncthreads();
#pragma unroll 2
        for (int row = 0; row < 16; ++row) {
            UNROLLED(r, SPAN)
                UNROLLED(c, COLUMNS) {
                    sums[r][c] += staging.weights[row_of(r)][start + row] * ys[row][column_of(c)];
                }
        }
        __syncthreads();
    }
}

template <class Element, int SPAN, int COLUMNS, class Place>
INLINE void store_rows(const Problem<Element>& p, const Wide<Element> (&sums)[SPAN][COLUMNS],
                       Element* base, const Strides& strides, const Place& place, int end) {
    Element* head = base + strides.start(place.b, place.h);
    UNROLLED(r, SPAN)
        UNROLLED(c, COLUMNS) {
            int row = place.first + row_of(r), d = place.slab + column_of(c);
            if (row < end && d < p.head_size)
                head[row * strides.row + d] = narrow<Element>(sums[r][c]);
        }
}
