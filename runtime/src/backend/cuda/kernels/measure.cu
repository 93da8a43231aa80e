// Statistics of a value's finite elements. A block takes a piece, and goes over it twice.

template <class T> __global__ void measure(const T* x, u64 len, u64 piece_len, double* out) {
    await_previous_kernel();
    u64 first = blockIdx.x * piece_len + threadIdx.x, end = (blockIdx.x + 1) * piece_len;
    if (end > len) end = len;
    Team team{blockDim.x};
    double sums[] = {0, 0}, largest[] = {0}, squares[] = {0};
    for (u64 at = first; at < end; at += blockDim.x) {
        double value = widen(x[at]);
        if (!(fabs(value) < infinity())) continue;
        sums[0] += 1;
        sums[1] += value;
        largest[0] = fmax(largest[0], fabs(value));
    }
    team.sum(sums);
    team.combine(largest, [](double a, double b) { return fmax(a, b); });
    double mean = sums[1] / fmax(sums[0], 1.0);
    for (u64 at = first; at < end; at += blockDim.x) {
        double value = widen(x[at]);
        if (fabs(value) < infinity()) squares[0] += (value - mean) * (value - mean);
    }
    team.sum(squares);
    if (threadIdx.x != 0) return;
    double* row = out + 4 * blockIdx.x;
    row[0] = sums[0];
    row[1] = mean;
    row[2] = squares[0];
    row[3] = largest[0];
}
