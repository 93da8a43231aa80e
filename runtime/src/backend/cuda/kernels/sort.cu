// A merge sort of each row's positions, in which an element finds its place by bisecting the other
// runs, and is dropped once it is past those that are kept. Blocks sort tiles in shared memory, and
// later launches merge FAN runs at a time.

constexpr int THREADS = 512, TILE_BYTES = 16 << 10;

// Keys order as their values do, with the two zeros equal and NaN above all.
INLINE u64 sort_key(i64 x) { return u64(x) ^ 1ull << 63; }

INLINE u64 sort_key(double x) {
    u64 bits = x == 0 ? 0 : __double_as_longlong(x);
    return x != x ? ~0ull : bits >> 63 ? ~bits : bits | 1ull << 63;
}

INLINE u64 sort_key(float x) {
    u32 bits = x == 0 ? 0 : __float_as_uint(x);
    return u64(x != x ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31) << 32;
}

// A key, and the position that settles ties. Unless WIDE, each has half of a word.
template <bool WIDE> struct Item {
    u64 word;

    static INLINE Item of(u64 key, u64 position) { return {key >> 32 << 32 | position}; }
    INLINE i64 position() const { return u32(word); }
    INLINE bool operator<(Item other) const { return word < other.word; }
};

template <> struct alignas(16) Item<true> {
    u64 key, place;

    static INLINE Item of(u64 key, u64 position) { return {key, position}; }
    INLINE i64 position() const { return place; }
    INLINE bool operator<(Item other) const { return key < other.key || (key == other.key && place < other.place); }
};

template <bool WIDE> using Count = Bits<WIDE ? 8 : 4>;

// Rows are padded to whole segments of `span`, a power of two, and each segment's first `limit` items
// are kept: in `runs`, or if that is null as the result.
template <class T, bool WIDE>
__global__ void __launch_bounds__(THREADS)
    sort_tiles(const T* x, Item<WIDE>* runs, i64* out, u64 rows, u64 width, u32 span, u32 limit, u64 kept, u64 reversal) {
    await_previous_kernel();
    constexpr u32 TILE = TILE_BYTES / sizeof(Item<WIDE>);
    __shared__ Item<WIDE> buffers[2][TILE];
    u64 segments = (width + span - 1) / span, first_segment = u64(blockIdx.x) * (TILE / span);
    UNROLL for (u32 i = threadIdx.x; i < TILE; i += THREADS) {
        u64 row = first_segment + i / span, position = divide(row, segments) * span + i % span;
        u64 key = row < rows && position < width ? sort_key(widen(x[row * width + position])) ^ reversal : ~0ull;
        buffers[0][i] = Item<WIDE>::of(key, position);
    }
    __syncthreads();
    u32 count = TILE, run = 1, side = 0;
    for (u32 covered = 1; covered < span; covered *= 2, side ^= 1) {
        bool grows = run < limit;
        for (u32 i = threadIdx.x; i < count; i += THREADS) {
            const Item<WIDE> own = buffers[side][i], *other = buffers[side] + ((i & ~(run - 1)) ^ run);
            u32 below = 0, pair = i & ~(2 * run - 1);
            for (u32 half = run / 2; half > 0; half /= 2) below += other[below + half - 1] < own ? half : 0;
            u32 rank = (i & (run - 1)) + below + (other[below] < own);
            if (grows || rank < run) buffers[side ^ 1][(grows ? pair : pair / 2) + rank] = own;
        }
        grows ? run *= 2 : count /= 2;
        __syncthreads();
    }
    for (u32 i = threadIdx.x; i < count; i += THREADS) {
        u64 segment = first_segment + i / limit, rank = i % limit;
        if (segment >= rows * segments) continue;
        if (runs) {
            runs[segment * limit + rank] = buffers[side][i];
        } else if (rank < kept) {
            out[segment * kept + rank] = buffers[side][i].position();
        }
    }
}

// A row has `count` items in runs of `run`, a power of two, of which the last may be shorter. It gets
// `next_count` in runs of `next_run`: in `to`, or if that is null as the result.
template <bool WIDE, int FAN>
__global__ void __launch_bounds__(THREADS)
    merge_runs(const Item<WIDE>* from, Item<WIDE>* to, i64* out, u64 rows, u64 count, u64 run, u64 next_count, u64 next_run) {
    await_previous_kernel();
    u64 row = thread_index(), place = divide(row, count);
    if (row >= rows) return;
    u64 first = place & ~(FAN * run - 1), rank = place & (run - 1);
    const Item<WIDE> own = from[row * count + place], *others[FAN - 1];
    Count<WIDE> lengths[FAN - 1], below[FAN - 1] = {};
    UNROLL for (int i = 0; i < FAN - 1; i++) {
        u64 start = (place - rank) ^ (i + 1) * run;
        others[i] = from + row * count + start;
        lengths[i] = start < count ? min(run, count - start) : 0;
    }
    auto step = [&](Count<WIDE> half) {
        UNROLL for (int i = 0; i < FAN - 1; i++) {
            if (below[i] + half <= lengths[i] && others[i][below[i] + half - 1] < own) below[i] += half;
        }
    };
    for (Count<WIDE> half = run / 2; half > 0; half /= 2) step(half);
    step(1);
    UNROLL for (u64 some : below) rank += some;
    if (rank >= next_run) return;
    u64 target = row * next_count + (first >> __ffsll(FAN * run) - 1) * next_run + rank;
    if (to) {
        to[target] = own;
    } else {
        out[target] = own.position();
    }
}
