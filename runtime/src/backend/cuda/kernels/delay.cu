// Keeps the GPU waiting, so that the kernels behind it are all queued when it gets to them.

INLINE u64 nanoseconds() {
    u64 now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

__global__ void delay(u64 duration) {
    await_previous_kernel();
    u64 start = nanoseconds();
    while (nanoseconds() - start < duration) {}
}
