// Building blocks of attention without tensor cores, for any float type, head size and alignment.
//
// A block of 16 by 16 threads owns a tile of 16 * SPAN rows, and meets the other side a tile at a
// time. It writes a slab of 16 * COLUMNS elements of each row; wider heads take several blocks.

constexpr int THREADS = 256;
constexpr int DEPTH = 32;

#define PORTABLE_KERNEL                                                                            \
    template <class Element, int SPAN, int COLUMNS, class Bias = NoBias>                           \
    __global__ __launch_bounds__(THREADS) void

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

    INLINE Place(int heads, int first_row, int row_end, int head_size) {
        u32 slabs = max((head_size + SLAB - 1) / SLAB, 1), tiles = (row_end - first_row + TILE - 1) / TILE;
        slab = blockIdx.x % slabs * SLAB;
        first = first_row + blockIdx.x / slabs % tiles * TILE;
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

// What this thread's rows see of the other side, and from where to where any of the block's does.
template <int SPAN> struct Sight {
    Span own[SPAN];
    int first, end;

    // The whole block must call it.
    template <class SpanOf> INLINE Sight(int first_row, int row_end, SpanOf span_of) {
        int least[] = {1 << 30, 0};
        UNROLLED(r, SPAN) {
            own[r] = first_row + row_of(r) < row_end ? span_of(first_row + row_of(r)) : Span{};
            if (own[r].first >= own[r].end) continue;
            least[0] = min(least[0], own[r].first);
            least[1] = min(least[1], -own[r].end);
        }
        Team{THREADS}.combine(least, [](int a, int b) { return min(a, b); });
        first = least[0];
        end = -least[1];
    }
};

// The score for a dot product, or minus infinity, and the slope of any soft cap. `other` is the one of
// the query and the key that `span` is a span of.
template <class Element, class Bias, class Real>
INLINE Real score_of(const Problem<Element>& p, const Bias& bias, Real dot, Span span, int other, int b, int h,
                     int query, int key, Real& slope) {
    slope = 0;
    if (other < span.first || other >= span.end || (span.has_holes && !p.meets(b, query, key))) return -infinity();
    Real score = dot * Real(p.scale);
    slope = p.soft_cap > 0 ? p.cap(score) : 1;
    bool is_bad = false;
    return p.biased(score, bias, b, h, query, key, is_bad, true);
}

// A score's weight, from its query's statistics.
template <class Element> struct Normaliser {
    Wide<Element> log_sum, rest;

    INLINE void load(const Problem<Element>& p, i64 at) {
        log_sum = p.log_sums[at];
        rest = p.rests ? p.rests[at] : 0;
    }

    INLINE Wide<Element> weight(Wide<Element> score) const { return exp(score - log_sum - rest); }
};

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
                UNROLLED(c, SPAN) scores[r][c] = fma(xs[row_of(r)][d], ys[column_of(c)][d], scores[r][c]);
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
                    sums[r][c] = fma(staging.weights[row_of(r)][start + row], ys[row][column_of(c)], sums[r][c]);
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
