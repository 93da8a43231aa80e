// Which rows a block owns, which it must stream, and what makes scores of their dot products.

template <bool OWNS_KEYS> struct Block {
    int b, h;
    // The head, counted across the batch.
    u32 head;
    int group, groups;
    // The first rows of this thread's group and warp, and one past the last row of all.
    int group_row, warp_row, row_end;

    // What this thread's two rows see, what all of its warp's do, and what any of its group's or
    // its block's does.
    Span own[2], clear, by_group, by_block;

    template <class T> INLINE Block(const Problem<T>& p) {
        int warp = warp_number(), heads = OWNS_KEYS ? p.kv_heads : p.heads, first = OWNS_KEYS ? 0 : p.first_query;
        group = warp / 4;
        groups = blockDim.x / GROUP_THREADS;
        row_end = OWNS_KEYS ? p.keys : p.query_end;
        u32 rows = groups * GROUP_ROWS, blocks = (row_end - first + rows - 1) / rows;
        // Within a section of heads, the blocks that take longest under a causal mask start first.
        u32 section_head = blockIdx.x / (p.section * blocks) * p.section, number = blockIdx.x - section_head * blocks;
        u32 members = min(p.section, p.batch * heads - section_head), rank = number / members;
        head = section_head + number % members;
        b = head / heads;
        h = head % heads;
        first += (OWNS_KEYS ? rank : blocks - 1 - rank) * rows;
        group_row = first + group * GROUP_ROWS;
        warp_row = first + warp * 16;
    }

    INLINE int row(int half) const { return warp_row + row_of(half); }

    // The whole block must call it.
    template <class T> INLINE void look(const Problem<T>& p) {
        constexpr int FAR = 1 << 30;
        int2 all = {0, FAR}, any = {FAR, 0};
        UNROLLED(half, 2) {
            own[half] = {};
            if (row(half) >= row_end) continue;
            Span span = own[half] = OWNS_KEYS ? p.queries_of(b, row(half)) : p.keys_of(b, row(half));
            all = {max(all.x, span.first), span.has_holes ? 0 : min(all.y, span.end)};
            if (span.first < span.end) any = {min(any.x, span.first), max(any.y, span.end)};
        }
        auto joined = [](int2 own) {
            return Span{__reduce_min_sync(ALL_LANES, own.x), __reduce_max_sync(ALL_LANES, own.y)};
        };
        clear = {__reduce_max_sync(ALL_LANES, all.x), __reduce_min_sync(ALL_LANES, all.y)};
        __shared__ int2 by_warp[WARP];
        Span warps = joined(any);
        if (lane() == 0) by_warp[threadIdx.x / WARP] = {warps.first, warps.end};
        __syncthreads();
        int2 none = {FAR, 0};
        any = lane() < 4 * groups ? by_warp[lane()] : none;
        by_group = joined(lane() / 4 == group ? any : none);
        by_block = joined(any);
        // Dropout's tiles start at multiples of 16.
        by_block.first &= ~15;
    }

    // Keeps this block's part of the steps, among the `gridDim.y` that have the same rows.
    template <int STEP> INLINE void share() {
        int each = (max(by_block.end - by_block.first, 0) + STEP * gridDim.y - 1) / (STEP * gridDim.y) * STEP;
        by_block.first += min(blockIdx.y * each, u32(max(by_block.end - by_block.first, 0)));
        by_block.end = min(by_block.end, by_block.first + each);
    }

    template <int CHUNK> INLINE bool sees(int chunk) const {
        return chunk < by_group.end && by_group.first < chunk + CHUNK;
    }

    // Overwrites what its rows may not see of the chunk that starts at `chunk`.
    template <class T, int EIGHTS>
    INLINE void hide(const Problem<T>& p, float (&scores)[EIGHTS][4], int chunk, float fill) const {
        if (clear.first <= chunk && chunk + 8 * EIGHTS <= clear.end) return;
        // A bit for each of this thread's columns that lies before `edge`.
        auto before = [&](int edge) {
            int columns = min(max(edge - chunk - column_of(0, 0), 0), 8 * EIGHTS);
            return u32((1ull << columns / 8 * 2 + min(columns % 8, 2)) - 1);
        };
        UNROLLED(half, 2) {
            u32 seen = before(own[half].end) & ~before(own[half].first);
            _Pragma("unroll 1") for (u32 left = own[half].has_holes ? seen : 0; left; left &= left - 1) {
                int bit = __ffs(left) - 1, other = chunk + column_of(bit / 2, bit);
                if (!p.meets(b, OWNS_KEYS ? other : row(half), OWNS_KEYS ? row(half) : other)) seen ^= 1u << bit;
            }
            UNROLLED(n, EIGHTS) UNROLLED(e, 2) {
                if (!(seen >> (2 * n + e) & 1)) scores[n][2 * half + e] = fill;
            }
        }
    }

    // For attention that is not plain. `bend(n, e, slope)` is told the slopes of a soft cap.
    template <bool RAISES, class T, class Bias, int EIGHTS, class Bend>
    INLINE void score(const Problem<T>& p, const Bias& bias, float (&dots)[EIGHTS][4], int query_head, int chunk, Bend bend) const {
        UNROLLED(n, EIGHTS) UNROLLED(e, 4) dots[n][e] *= float(p.scale);
        if (p.soft_cap > 0) UNROLLED(n, EIGHTS) UNROLLED(e, 4) bend(n, e, p.cap(dots[n][e]));
        if constexpr (!same<Bias, NoBias>) {
            bool is_bad = false;
            auto biased = [&](float score, int n, int e, bool raises) {
                int own = row(e / 2), other = chunk + column_of(n, e);
                return p.biased(score, bias, b, query_head, OWNS_KEYS ? other : own, OWNS_KEYS ? own : other, is_bad, raises);
            };
            UNROLLED(n, EIGHTS) UNROLLED(e, 4) dots[n][e] = biased(dots[n][e], n, e, false);
            if (RAISES && is_bad) {
                _Pragma("unroll 1") for (int i = 0; i < 4 * EIGHTS; i++) biased(0, i / 4, i % 4, true);
            }
        }
    }

    // Calls `visit(n, e, kept)` for each score of the chunk. `query_head` counts across the batch.
    template <int CHUNK, class T, class Visit>
    INLINE void visit_dropout(const Problem<T>& p, u64 random_key, u32 query_head, int chunk, Visit visit) const {
        // The host zeroes `keep_scale` for the one threshold that does not fit in 16 bits.
        u32 threshold = min(p.drop_threshold, 0xffffu) << 16;
        UNROLLED(n, CHUNK / 16) {
            int other = chunk + n * 16;
            uint4 bits = tile_bits(random_key, query_head, OWNS_KEYS ? other : warp_row, OWNS_KEYS ? warp_row : other, lane());
            // Across the warp, each word is an 8 by 8 matrix of 16-bit numbers.
            u32 words[2][2] = {{bits.x, bits.y}, {bits.z, bits.w}};
            UNROLLED(half, 2) UNROLLED(side, 2) {
                u32 word = OWNS_KEYS ? words[side][half] : words[half][side];
                if (OWNS_KEYS) asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
                visit(2 * n + side, half * 2, word << 16 >= threshold);
                visit(2 * n + side, half * 2 + 1, word >= threshold);
            }
        }
    }
};

// Two stages of two operands each, which start at `address`.
template <class T, int STEP, int HEAD> struct Stages {
    using Tile = SwizzledTile<T, STEP, HEAD>;
    static constexpr int BYTES = 4 * Tile::BYTES;
    u32 address;

    INLINE Tile tile(int stage, int operand) const { return {address + (2 * stage + operand) * Tile::BYTES}; }

    // The block's first group fetches one operand, and its last the other.
    template <bool ALIGNED, class Block>
    INLINE void fetch(const Block& block, int stage, int row, int columns, const T* first, i64 first_stride,
                      const T* second, i64 second_stride) const {
        int rows = block.by_block.end - row;
        if (block.group == 0) {
            tile(stage, 0).template fetch<ALIGNED>(first + row * first_stride, first_stride, rows, columns);
        }
        if (block.group == block.groups - 1) {
            tile(stage, 1).template fetch<ALIGNED>(second + row * second_stride, second_stride, rows, columns);
        }
    }
};

// Once the owned rows have arrived, calls `begin()`. Then calls `use(keys, values, row, key)` for each
// chunk that the group sees, which starts at that row of those tiles.
template <int CHUNK, bool ALIGNED, class T, int STEP, int HEAD, class Begin, class Use>
INLINE void stream_keys(const Problem<T>& p, const Block<false>& block, Stages<T, STEP, HEAD> stages, Begin begin, Use use) {
    int kv_head = block.h / (p.heads / p.kv_heads);
    const T *k = p.k + p.k_strides.start(block.b, kv_head), *v = p.v + p.v_strides.start(block.b, kv_head);
    auto fetch = [&](int stage, int key) {
        if (key < block.by_block.end) {
            stages.template fetch<ALIGNED>(block, stage, key, p.head_size, k, p.k_strides.row, v, p.v_strides.row);
        }
        end_fetches();
    };
    fetch(0, block.by_block.first);
    await_fetches();
    begin();
    for (int step = block.by_block.first, stage = 0; step < block.by_block.end; step += STEP, stage ^= 1) {
        fetch(stage ^ 1, step + STEP);
        _Pragma("unroll 1") for (int row = 0; row < STEP; row += CHUNK) {
            if (block.template sees<CHUNK>(step + row)) use(stages.tile(stage, 0), stages.tile(stage, 1), row, step + row);
        }
        await_fetches();
    }
}
