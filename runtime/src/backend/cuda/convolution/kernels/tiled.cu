// Convolutions as products with patches, which are gathered as they are needed.

// A block's group, and its first row and column.
struct Corner {
    u32 group, row, column;

    INLINE Corner(u32 rows, u32 width, u32 columns) {
        u32 across = (width + columns - 1) / columns, down = (rows + ROWS - 1) / ROWS;
        column = blockIdx.x % across * columns;
        row = blockIdx.x / across % down * ROWS;
        group = blockIdx.x / across / down;
    }
};

// Rows are pixels. If BACK, the image is the result's gradient, and each filter is a line of terms.
template <class T, int COLUMNS, int STAGES, bool PACKED, bool TENSOR_CORES, bool BACK>
__global__ void __launch_bounds__(THREADS, 2)
    tiled_image(const __grid_constant__ Problem p, const T* image, const T* weights, T* out) {
    await_previous_kernel();
    using A = Tile<T, ROWS, false, PACKED>;
    using B = Tile<T, COLUMNS, BACK, PACKED>;
    Corner corner(p.pixels, p.width, COLUMNS);
    __shared__ Place places[ROWS];
    places[threadIdx.x] = p.place(corner.row + threadIdx.x);
    image += corner.group * p.depth.size;
    weights += u64(corner.group) * (BACK ? p.depth.size : p.width) * p.filter;

    Sums<T, COLUMNS, TENSOR_CORES> sums;
    sums.template add_all<A, B, STAGES>(0, p.terms, [&](A a, B b, u32 first) {
        u32 tap;
        Term term = p.term(first + A::own_term(), tap);
        a.fetch(image, [&](u32 line) { return p.find(image, places[line], term); });
        if (BACK) term = p.term(first + B::own_term(), tap);
        const T* start = weights + (BACK ? u64(term.channel) * p.filter + tap * p.width : first + B::own_term());
        b.fetch(weights, [&](u32 line) {
            u32 column = corner.column + line;
            bool exists = column < p.width && term.channel != Term::NONE;
            return exists ? start + (BACK ? column : u64(column) * p.filter) : nullptr;
        });
    });

    out += corner.group * p.width + corner.column;
    UNROLL for (int i = 0; i < 2 * sums.BANDS; i++) {
        u32 pixel = corner.row + sums.row(i / 2, i % 2);
        if (pixel >= p.pixels) continue;
        T* row = out + p.result(pixel);
        UNROLL for (int n = 0; n < sums.EIGHTS; n++) {
            Wide<T> pair[] = {sums.values[i / 2][n][i % 2 * 2], sums.values[i / 2][n][i % 2 * 2 + 1]};
            u32 column = sums.column(n);
            if constexpr (PACKED) {
                if (corner.column + column < p.width) Pack<T, 2>::of(pair).store(row + column);
            } else {
                UNROLL for (int e = 0; e < 2; e++) {
                    if (corner.column + column + e < p.width) row[column + e] = narrow<T>(pair[e]);
                }
            }
        }
    }
}

// Rows are a filter's terms, and the sum is over the pixels of piece `blockIdx.y`.
template <class T, int COLUMNS, int STAGES, bool PACKED, bool TENSOR_CORES>
__global__ void __launch_bounds__(THREADS, 2)
    tiled_filters(const __grid_constant__ Problem p, const T* x, const T* y, Wide<T>* pieces) {
    await_previous_kernel();
    using A = Tile<T, ROWS, true, PACKED>;
    using B = Tile<T, COLUMNS, true, PACKED>;
    Corner corner(p.terms, p.width, COLUMNS);
    __shared__ Term terms[ROWS];
    u32 tap, start = blockIdx.y * p.piece;
    terms[threadIdx.x] = p.term(corner.row + threadIdx.x, tap);
    x += corner.group * p.depth.size;
    y += corner.group * p.width;

    Sums<T, COLUMNS, TENSOR_CORES> sums;
    sums.template add_all<A, B, STAGES>(start, min(start + p.piece, p.pixels), [&](A a, B b, u32 first) {
        u32 pixel = first + A::own_term();
        Place place = p.place(pixel);
        a.fetch(x, [&](u32 line) { return p.find(x, place, terms[line]); });
        const T* own = y + u64(pixel) * (p.groups * p.width) + corner.column;
        b.fetch(y, [&](u32 line) {
            return pixel < p.pixels && corner.column + line < p.width ? own + line : nullptr;
        });
    });

    pieces += (u64(blockIdx.y) * p.groups + corner.group) * p.width * p.filter;
    UNROLL for (int band = 0; band < sums.BANDS; band++) {
        UNROLL for (int n = 0; n < sums.EIGHTS; n++) {
            UNROLL for (int e = 0; e < 4; e++) {
                u32 term = corner.row + sums.row(band, e / 2), filter = corner.column + sums.column(n) + e % 2;
                if (term < p.terms && filter < p.width) pieces[u64(filter) * p.filter + term] = sums.values[band][n][e];
            }
        }
    }
}
