// What every attention kernel is given.

#define UNROLLED(index, count) UNROLL for (int index = 0; index < (count); ++index)

struct Strides {
    i64 batch, head, row;

    INLINE i64 start(int b, int h) const { return b * batch + h * head; }
};

// Mirrors `Problem` in problem.rs. Each gradient has the strides of its value.
template <class Element> struct Problem {
    const Element *q, *k, *v;
    Element* out;
    Element *dq, *dk, *dv;
    const Element* dout;
    Wide<Element>* log_sum_exp;
    // Each query's `out . dout`, passed from the queries' gradient kernel to the keys'.
    Wide<Element>* delta;
    const u8* padding;
    const u64* random_key;
    Strides q_strides, k_strides, v_strides, out_strides;
    double scale, keep_scale;
    int batch, heads, kv_heads, queries, keys, head_size;
    // Query i sees key j only if j <= i + offset. Without a causal mask this is `keys`.
    int offset;
    u32 drop_threshold;
};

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
