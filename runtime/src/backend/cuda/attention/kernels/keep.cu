// Writes out the dropout mask that the attention kernels compute as they go.

template <class Element> __global__ void attention_keep(const Problem<Element> p, u8* keep) {
    await_previous_kernel();
    u64 count = (u64)p.batch * p.heads * p.queries * p.keys;
    u64 stride = (u64)gridDim.x * blockDim.x;
    for (u64 at = (u64)blockIdx.x * blockDim.x + threadIdx.x; at < count; at += stride) {
        u64 row = at / p.keys;
        keep[at] =
            keeps(*p.random_key, p.drop_threshold, row / p.queries, row % p.queries, at % p.keys);
    }
}
