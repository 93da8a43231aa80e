// Products of rows in groups. How many rows each has is known only here, so there are enough blocks
// for the worst case, and each finds its own part.

// The result is `a · b`. Its lines are the rows of `a`, and `b` is a group's matrix: [columns, terms],
// or [terms, columns] for the rows' gradient. For the matrices' gradient the terms are a group's rows
// of `a [.., lines]` and `b [.., columns]`.
enum Gives { ROWS_GRADIENT, MATRICES_GRADIENT, ROWS_RESULT };

struct Grouped {
    const i64* ends;
    u32 groups, rows;
    // The terms, or for the matrices' gradient the lines; and the columns.
    u32 size, columns;
};

// A block's tile, with its operands from their first elements on.
template <class T, class Out> struct Part {
    const T *a, *b;
    Out* out;
    int lines = 0, columns, terms = 0;
    i64 a_stride, b_stride;

    template <int GIVES> INLINE void find(const Grouped& p, u32 tile_lines, u32 tile_columns) {
        u32 across = (p.columns + tile_columns - 1) / tile_columns;
        u32 column = blockIdx.x % across * tile_columns, band = blockIdx.x / across;
        columns = p.columns - column;
        a_stride = p.size;
        b_stride = GIVES == ROWS_RESULT ? p.size : p.columns;
        out += column;
        b += GIVES == ROWS_RESULT ? column * b_stride : column;
        auto end_of = [&](u32 group, u32 least) { return u32(min(max(p.ends[group], i64(least)), i64(p.rows))); };
        if constexpr (GIVES == MATRICES_GRADIENT) {
            u32 down = (p.size + tile_lines - 1) / tile_lines, group = band / down, line = band % down * tile_lines;
            u32 start = group > 0 ? end_of(group - 1, 0) : 0;
            lines = p.size - line;
            terms = end_of(group, start) - start;
            a += start * a_stride + line;
            b += start * b_stride;
            out += (u64(group) * p.size + line) * p.columns;
        } else {
            // The rows past the last end are one more group, with no terms.
            for (u32 group = 0, start = 0; group <= p.groups; group++) {
                u32 end = group < p.groups ? end_of(group, start) : p.rows;
                u32 bands = (end - start + tile_lines - 1) / tile_lines;
                if (band < bands) {
                    u64 line = start + band * tile_lines;
                    lines = end - line;
                    terms = group < p.groups ? p.size : 0;
                    a += line * a_stride;
                    b += u64(group) * p.size * p.columns;
                    out += line * p.columns;
                    return;
                }
                band -= bands;
                start = end;
            }
        }
    }
};

template <class T, class Out, int GIVES, int COLUMNS, int STAGES, bool PACKED, bool TENSOR_CORES>
__global__ void __launch_bounds__(THREADS, 2) grouped_product(const Grouped p, const T* a, const T* b, Out* out) {
    await_previous_kernel();
    constexpr bool A_TURNED = GIVES == MATRICES_GRADIENT, B_TURNED = GIVES != ROWS_RESULT;
    using A = Tile<T, ROWS, A_TURNED, PACKED>;
    using B = Tile<T, COLUMNS, B_TURNED, PACKED>;
    Part<T, Out> part{a, b, out};
    part.template find<GIVES>(p, ROWS, COLUMNS);
    if (part.lines == 0) return;

    Sums<T, COLUMNS, TENSOR_CORES> sums;
    sums.template add_all<A, B, STAGES>(0, part.terms, [&](A left, B right, u32 first) {
        auto fetch = [&](auto tile, const T* start, i64 stride, int lines, bool is_turned) {
            u32 term = first + tile.own_term();
            tile.fetch(a, [&](u32 line) {
                const T* own = start + (is_turned ? term * stride + line : line * stride + term);
                return line < lines && term < part.terms ? own : nullptr;
            });
        };
        fetch(left, part.a, part.a_stride, part.lines, A_TURNED);
        fetch(right, part.b, part.b_stride, part.columns, B_TURNED);
    });
    UNROLL for (int i = 0; i < 2 * sums.BANDS; i++) {
        u32 line = sums.row(i / 2, i % 2);
        UNROLL for (int n = 0; n < sums.EIGHTS; n++) {
            Wide<T> pair[] = {sums.values[i / 2][n][i % 2 * 2], sums.values[i / 2][n][i % 2 * 2 + 1]};
            Out* to = part.out + u64(line) * p.columns + sums.column(n);
            if (line >= part.lines || sums.column(n) >= part.columns) continue;
            if constexpr (PACKED) {
                Pack<Out, 2>::of(pair).store(to);
            } else {
                to[0] = narrow<Out>(pair[0]);
                if (sums.column(n) + 1 < part.columns) to[1] = narrow<Out>(pair[1]);
            }
        }
    }
}

// For aligned bf16 on Hopper. Two groups take 64 lines by 256 columns each, and each fetches its own
// lines and half of the columns, two steps ahead.
template <class Out, int GIVES>
__global__ void __launch_bounds__(2 * GROUP_THREADS, 1) grouped_wgmma(const Grouped p, const bf16* a, const bf16* b, Out* out) {
    await_previous_kernel();
    constexpr int DEPTH = 64, COLUMNS = 256, HALF = COLUMNS / 2, STAGES = 4;
    constexpr bool A_TURNED = GIVES == MATRICES_GRADIENT, B_TURNED = GIVES != ROWS_RESULT;
    using A = SwizzledTile<bf16, GROUP_ROWS, DEPTH>;
    using B = SwizzledTile<bf16, B_TURNED ? DEPTH : HALF, B_TURNED ? HALF : DEPTH>;
    Part<bf16, Out> part{a, b, out};
    part.template find<GIVES>(p, 2 * GROUP_ROWS, COLUMNS);
    if (part.lines == 0) return;
    int group = warp_number() / 4, steps = __shfl_sync(ALL_LANES, (part.terms + DEPTH - 1) / DEPTH, 0);
    int line = group * GROUP_ROWS, column = group * HALF;
    auto stage = [](int step) { return first_tile_address() + step % STAGES * 2 * (A::BYTES + B::BYTES); };
    auto left = [&](int step) { return A{stage(step) + 2 * B::BYTES + group * A::BYTES}; };

    auto fetch = [&](int step) {
        auto half = [&](auto tile, const bf16* start, i64 stride, int first, int lines, bool is_turned) {
            int term = step * DEPTH, terms = part.terms - term;
            start += is_turned ? term * stride + first : first * stride + term;
            tile.template fetch<true>(start, stride, is_turned ? terms : lines - first, is_turned ? lines - first : terms);
        };
        if (step < steps) {
            half(left(step), part.a, part.a_stride, line, part.lines, A_TURNED);
            half(B{stage(step) + group * B::BYTES}, part.b, part.b_stride, column, part.columns, B_TURNED);
        }
        end_fetches();
    };
    fetch(0);
    fetch(1);
    Product<COLUMNS> sums = {};
    pin(sums);
    for (int step = 0; step < steps; step++) {
        await_fetches<1>();
        begin_products();
        UNROLL for (int i = 0; i < DEPTH / 16; i++) {
            u64 lines = A_TURNED ? left(step).descriptor(16 * i, 0) : left(step).descriptor(0, 2 * i);
            u64 columns = B_TURNED ? B{stage(step)}.descriptor(16 * i, 0) : B{stage(step)}.descriptor(0, 2 * i);
            wgmma<COLUMNS, 0, true, A_TURNED, B_TURNED>(sums, lines, columns);
        }
        end_products();
        fetch(step + 2);
        await_wgmma<1>();
    }
    await_wgmma<0>();
    pin(sums);
    __syncthreads();
    using Staged = SwizzledTile<Out, GROUP_ROWS, COLUMNS>;
    Staged{first_tile_address() + group * Staged::BYTES}.template store<true>(
        sums, 1.0f, part.out + u64(line) * p.columns, p.columns, part.lines - line, part.columns);
}
