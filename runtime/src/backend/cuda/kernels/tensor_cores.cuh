// A warp's products on tensor cores, from Ampere on.

extern __shared__ uint4 shared_memory[];

INLINE void load_matrices(u32 (&words)[4], u32 address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address)
                 : "memory");
}

INLINE void load_transposed_matrices(u32 (&words)[4], u32 address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address)
                 : "memory");
}

INLINE u32 to_tf32(float value) {
    u32 word;
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(value));
    return word;
}

// Adds the product of 16 rows by 8 columns, over 32 bytes of terms.
template <class T> INLINE void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#define MMA(shape_and_types)                                                                       \
    asm volatile("mma.sync.aligned." shape_and_types                                               \
                 " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                \
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                  \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
    if constexpr (same<T, float>) {
        MMA("m16n8k8.row.col.f32.tf32.tf32.f32");
    } else {
        MMA("m16n8k16.row.col.f32.bf16.bf16.f32");
    }
#undef MMA
}
