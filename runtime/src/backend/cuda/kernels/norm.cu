// Layer norm and RMS norm. A team takes a few rows at a time, and a lane one pack of columns, which
// stays in registers. Rows wider than that are read again for each pass.

constexpr int MAX_THREADS = 512, FORWARD_ROWS = 4, BACKWARD_ROWS = 2;

struct Norm {
    u64 rows;
    u64 width;
    double eps;
    u32 lanes;
    u32 centred;
};

// One lane's view of a team's rows.
template <class T, int ROWS> struct Strip {
    static constexpr int N = PACK<T>;
    const Norm& norm;
    u64 row;

    INLINE bool aligned() const { return norm.width % N == 0; }
    INLINE bool resident() const { return norm.width <= norm.lanes * N; }
    INLINE bool has(int r) const { return row + r < norm.rows; }

    // Visits this lane's columns.
    template <class Visit> INLINE void each(Visit visit) const {
        u64 first = Team{norm.lanes}.lane() * N;
        _Pragma("unroll 1") for (u64 column = first; column < norm.width; column += norm.lanes * N) {
            visit(column, int(min(norm.width - column, u64(N))));
        }
    }

    INLINE void load(Pack<T, N> (&packs)[ROWS], const T* x, u64 column, int count) const {
        UNROLL for (int r = 0; r < ROWS; r++) {
            const T* from = x + (row + r) * norm.width + column;
            packs[r] = Pack<T, N>::load(from, x && has(r) ? count : 0, aligned());
        }
    }

    // Only f32 has a `rounded` copy, and then either destination may be null.
    INLINE void store(T* y, bf16* rounded, const Wide<T> (&values)[N], int r, u64 column,
                      int count) const {
        u64 at = (row + r) * norm.width + column;
        if constexpr (same<T, float>) {
            if (rounded) Pack<bf16, N>::of(values).store(rounded + at, has(r) ? count : 0, aligned());
            if (!y) return;
        }
        Pack<T, N>::of(values).store(y + at, has(r) ? count : 0, aligned());
    }

    static INLINE Pack<Wide<T>, N> affine(const Wide<T>* vector, u64 column, int count, int absent) {
        if (vector) return Pack<Wide<T>, N>::load(vector + column, count, true);
        Wide<T> values[N];
        UNROLL for (auto& value : values) value = absent;
        return Pack<Wide<T>, N>::of(values);
    }
};

template <class T>
__global__ void __launch_bounds__(MAX_THREADS)
    norm_forward(const __grid_constant__ Norm norm, const T* x, const Wide<T>* weight,
                 const Wide<T>* bias, T* y, bf16* rounded, Wide<T>* statistics) {
    await_previous_kernel();
    using W = Wide<T>;
    constexpr int N = PACK<T>, ROWS = FORWARD_ROWS;
    Team team{norm.lanes};
    Strip<T, ROWS> strip{norm, team.in_grid() * ROWS};
    Pack<T, N> xs[ROWS];
    W share = 1 / W(norm.width), means[ROWS] = {}, scales[ROWS] = {};

    strip.each([&](u64 column, int count) {
        strip.load(xs, x, column, count);
        UNROLL for (int r = 0; r < ROWS; r++) {
            UNROLL for (int j = 0; j < N; j++) means[r] += xs[r][j];
        }
    });
    if (norm.centred) team.sum(means);
    UNROLL for (W& mean : means) mean = norm.centred ? mean * share : W(0);

    strip.each([&](u64 column, int count) {
        if (!strip.resident()) strip.load(xs, x, column, count);
        UNROLL for (int j = 0; j < N; j++) {
            UNROLL for (int r = 0; r < ROWS; r++) {
                W deviation = xs[r][j] - means[r];
                if (j < count) scales[r] += deviation * deviation;
            }
        }
    });
    team.sum(scales);
    UNROLL for (int r = 0; r < ROWS; r++) {
        scales[r] = rsqrt(scales[r] * share + W(norm.eps));
        W pair[] = {means[r], scales[r]};
        if (team.lane() == 0 && strip.has(r)) Pack<W, 2>::of(pair).store(statistics + 2 * (strip.row + r));
    }

    strip.each([&](u64 column, int count) {
        if (!strip.resident()) strip.load(xs, x, column, count);
        auto weights = strip.affine(weight, column, count, 1);
        auto biases = strip.affine(bias, column, count, 0);
        UNROLL for (int r = 0; r < ROWS; r++) {
            W values[N];
            UNROLL for (int j = 0; j < N; j++) {
                values[j] = (xs[r][j] - means[r]) * scales[r] * weights[j] + biases[j];
            }
            strip.store(y, rounded, values, r, column, count);
        }
    });
}

// The sums over rows: the weight's gradient, the bias's, and if SUMMED that of the result itself.
template <bool SUMMED> constexpr int SUMS = SUMMED ? 3 : 2;

// Each block also leaves its rows' share of those in `partials` [blocks, SUMS, width], unless that is
// null. A block has one team if its rows are not resident, and then it is not SUMMED.
template <class T, bool SUMMED>
__global__ void __launch_bounds__(MAX_THREADS)
    norm_backward(const __grid_constant__ Norm norm, const T* x, const Wide<T>* statistics,
                  const T* dy, const Wide<T>* weight, const T* addend, T* dx, bf16* rounded,
                  Wide<T>* partials) {
    await_previous_kernel();
    using W = Wide<T>;
    constexpr int N = PACK<T>, ROWS = BACKWARD_ROWS;
    Team team{norm.lanes};
    W share = 1 / W(norm.width), gradients[SUMS<SUMMED>][N] = {};
    auto partial = [&](int which, u64 column) {
        return partials + (SUMS<SUMMED> * blockIdx.x + which) * norm.width + column;
    };

    u64 start = u64(blockIdx.x) * team.per_block() * ROWS, stride = u64(gridDim.x) * team.per_block() * ROWS;
    struct Operands {
        Pack<T, N> xs[ROWS], dys[ROWS], addends[ROWS];
        Pack<W, 2> moments[ROWS];
    };
    auto strip_at = [&](u64 first) { return Strip<T, ROWS>{norm, first + team.in_block() * ROWS}; };
    auto fetch = [&](Operands& to, const Strip<T, ROWS>& strip, u64 column, int count) {
        strip.load(to.xs, x, column, count);
        strip.load(to.dys, dy, column, count);
        strip.load(to.addends, addend, column, count);
        UNROLL for (int r = 0; r < ROWS; r++) {
            to.moments[r] = {};
            if (strip.has(r)) to.moments[r] = Pack<W, 2>::load(statistics + 2 * (strip.row + r));
        }
    };
    // Resident rows are fetched a turn early, so that memory is busy while a strip is summed.
    bool resident = strip_at(start).resident();
    u64 own_column = team.lane() * N;
    int own_count = resident && own_column < norm.width ? min(norm.width - own_column, u64(N)) : 0;
    Operands next;
    fetch(next, strip_at(start), own_column, own_count);
    auto weights = strip_at(start).affine(weight, own_column, own_count, 1);

    for (u64 first = start; first < norm.rows; first += stride) {
        auto strip = strip_at(first);
        Operands now = next;
        fetch(next, strip_at(first + stride), own_column, own_count);
        auto &xs = now.xs, &dys = now.dys, &addends = now.addends;
        auto& moments = now.moments;
        auto fetch_again = [&](u64 column, int count) {
            if (resident) return;
            fetch(now, strip, column, count);
            weights = strip.affine(weight, column, count, 1);
        };
        auto normalized = [&](int r, int j) { return (xs[r][j] - moments[r][0]) * moments[r][1]; };

        // For each row, the sums of the normalized value's gradient, and of its product with it.
        W sums[2 * ROWS] = {};
        strip.each([&](u64 column, int count) {
            fetch_again(column, count);
            UNROLL for (int r = 0; r < ROWS; r++) {
                UNROLL for (int j = 0; j < N; j++) {
                    W product = dys[r][j] * normalized(r, j);
                    gradients[0][j] += product;
                    gradients[1][j] += dys[r][j];
                    sums[2 * r] += dys[r][j] * weights[j];
                    sums[2 * r + 1] += product * weights[j];
                }
            }
            if (resident || !partials) return;
            UNROLL for (int which = 0; which < 2; which++) {
                W* to = partial(which, column);
                auto old = Pack<W, N>::load(to, first == start ? 0 : count, strip.aligned());
                UNROLL for (int j = 0; j < N; j++) gradients[which][j] += old[j];
                Pack<W, N>::of(gradients[which]).store(to, count, strip.aligned());
                UNROLL for (W& gradient : gradients[which]) gradient = 0;
            }
        });
        team.sum(sums);

        strip.each([&](u64 column, int count) {
            fetch_again(column, count);
            UNROLL for (int r = 0; r < ROWS; r++) {
                W mean = norm.centred ? sums[2 * r] * share : W(0), along = sums[2 * r + 1] * share;
                W values[N];
                UNROLL for (int j = 0; j < N; j++) {
                    W projected = dys[r][j] * weights[j] - mean - normalized(r, j) * along;
                    values[j] = projected * moments[r][1] + addends[r][j];
                    if constexpr (SUMMED) {
                        // A row past the end is all zeros.
                        bool rounds = same<T, bf16> || rounded;
                        gradients[2][j] += rounds ? high_bf16(pack_bf16(0, values[j])) : values[j];
                    }
                }
                strip.store(dx, rounded, values, r, column, count);
            }
        });
    }

    if (!partials || !resident) return;
    __shared__ W posted[MAX_THREADS * N];
    UNROLL for (int which = 0; which < SUMS<SUMMED>; which++) {
        __syncthreads();
        UNROLL for (int j = 0; j < N; j++) posted[threadIdx.x * N + j] = gradients[which][j];
        __syncthreads();
        for (u32 column = threadIdx.x; column < norm.width; column += blockDim.x) {
            W total = 0;
            for (u32 at = column; at < blockDim.x * N; at += norm.lanes * N) total += posted[at];
            *partial(which, column) = total;
        }
    }
}

constexpr int SUM_THREADS = 512, SUM_COLUMNS = 8;

// Sums `partials` [blocks, gridDim.y, width] over the blocks. Any result may be null.
template <class W>
__global__ void __launch_bounds__(SUM_THREADS)
    sum_partials(const W* partials, u32 blocks, u64 width, W* dweight, W* dbias, W* column_sums) {
    await_previous_kernel();
    constexpr int LANES = SUM_THREADS / SUM_COLUMNS;
    W* result = blockIdx.y == 0 ? dweight : blockIdx.y == 1 ? dbias : column_sums;
    if (!result) return;
    u32 lane = threadIdx.x / SUM_COLUMNS;
    u64 column = u64(blockIdx.x) * SUM_COLUMNS + threadIdx.x % SUM_COLUMNS;
    W totals[1] = {};
    if (column < width) {
        _Pragma("unroll 4") for (u32 block = lane; block < blocks; block += LANES) {
            totals[0] += partials[(block * gridDim.y + blockIdx.y) * width + column];
        }
    }
    fold<SUM_THREADS>(totals, lane, LANES, SUM_COLUMNS, [](W a, W b) { return a + b; });
    if (lane == 0 && column < width) result[column] = totals[0];
}
