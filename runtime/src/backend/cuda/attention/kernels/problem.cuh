// What every attention kernel is given.

#define UNROLLED(index, count) UNROLL for (int index = 0; index < (count); ++index)

struct Strides {
    i64 batch, head, row;

    INLINE i64 start(int b, int h) const { return b * batch + h * head; }
};

// Some positions. With holes, those that `Problem::meets` refuses are left out.
struct Span {
    int first, end, has_holes;
};

// Mirrors `Problem` in problem.rs. Each gradient has the strides of its value.
template <class Element> struct Problem {
    using Real = Wide<Element>;
    const Element *q, *k, *v;
    Element* out;
    Element *dq, *dk, *dv;
    const Element* dout;
    // The two parts of the statistics. The second is null if attention is plain.
    Real *log_sums, *rests;
    // What the queries' gradient kernel tells the keys' about each query.
    Real* notes;
    Real* dbias;
    const u8* padding;
    const i64* documents;
    const Span* spans;
    const i64* starts;
    const u64* random_key;
    // For blocks that share the keys of the same queries.
    float* partials;
    u32* tickets;
    Signals* signals;
    Strides q_strides, k_strides, v_strides, out_strides;
    double scale, keep_scale, soft_cap;
    int batch, heads, kv_heads, queries, keys, head_size;
    // Query i is at the position i * query_step, and sees the `window` keys up to that plus `offset`.
    // That plus `shift` is its place among the keys' documents. `starts`, if any, stand for both.
    int query_step, offset, window, shift;
    // The queries that the kernel works on.
    int first_query, query_end;
    u32 drop_threshold;
    // So many heads' operands fit in the cache together.
    u32 section;

    INLINE int start_or(int b, int otherwise) const { return starts ? int(min(u64(starts[b]), u64(shift))) : otherwise; }

    INLINE Span keys_of(int b, int query) const {
        int offset = start_or(b, this->offset), shift = start_or(b, this->shift);
        int at = query * query_step;
        Span own = {max(at + offset - window + 1, 0), min(at + offset + 1, keys), false};
        if (!spans) return own;
        Span shown = spans[documents ? i64(b) * keys + at + shift : b];
        return {max(own.first, shown.first), min(own.end, shown.end), shown.has_holes};
    }

    INLINE Span queries_of(int b, int key) const {
        if (padding && padding[i64(b) * keys + key]) return {};
        int offset = start_or(b, this->offset), shift = start_or(b, this->shift);
        Span own = {max(key - offset, 0), min(key - offset + window, queries), false};
        if (!documents) return own;
        Span same = spans[i64(b) * keys + key];
        return {max(own.first, same.first - shift), min(own.end, same.end - shift), same.has_holes};
    }

    INLINE bool meets(int b, int query, int key) const {
        i64 row = i64(b) * keys;
        return !(padding && padding[row + key]) &&
               !(documents && documents[row + key] != documents[row + query * query_step + start_or(b, shift)]);
    }

    // Applies the soft cap to a score, and gives the slope of that.
    INLINE Real cap(Real& score) const {
        Real bent = tanh(score * Real(1 / soft_cap));
        score = bent * Real(soft_cap);
        return 1 - bent * bent;
    }

    // Places past the edges stand for the edges. A bad index sets `is_bad`, and is raised if it `raises`.
    template <class Bias>
    INLINE Real biased(Real score, const Bias& bias, int b, int h, int query, int key, bool& is_bad, bool raises = false) const {
        Real term = bias.at(b, h, min(query, queries - 1), min(key, keys - 1), is_bad, raises ? signals : nullptr);
        return term == -infinity() ? term : score + term;
    }
};

// A bias is generated, with this method.
struct NoBias {
    u64 unused;

    INLINE float at(int, int, int, int, bool&, Signals*) const { return 0; }
};

// What a generated bias checks its indices with.
INLINE i64 checked_softly(i64 index, u64 bound, u32 tag, bool& is_bad, Signals* signals) {
    if (signals) check_index(index, bound, signals, tag);
    is_bad |= u64(index) >= bound;
    return u64(index) < bound ? index : 0;
}

// The random bits of the 16 by 16 tile at (query, key) that belong to one lane of a warp.
INLINE uint4 tile_bits(u64 random_key, u32 head, int query, int key, int lane) {
    u32 row = (query >> 4) * 8 + (lane >> 2);
    u32 column = (key >> 4) * 4 + (lane & 3);
    return philox(make_uint4(row, column, head, 0), random_key);
}

// Whether dropout keeps one weight. `head` counts across the batch.
__device__ __noinline__ bool keeps(u64 random_key, u32 threshold, u32 head, int query, int key) {
    uint4 bits = tile_bits(random_key, head, query, key, (query & 7) * 4 + (key >> 1 & 3));
    u32 word = query & 8 ? (key & 8 ? bits.w : bits.z) : (key & 8 ? bits.y : bits.x);
    return (key & 1 ? word >> 16 : word & 0xffff) >= threshold;
}
