// Convolutions whose groups have few channels. A thread takes one result, and neighbours take
// neighbouring channels.

template <class T, bool BACK>
__global__ void __launch_bounds__(THREADS)
    direct_image(const __grid_constant__ Problem p, const T* image, const T* weights, T* out) {
    await_previous_kernel();
    u64 pixel = thread_index();
    u32 channel = divide(pixel, p.groups * p.width), group = channel / p.width, depth = p.depth.size;
    if (pixel >= p.pixels) return;
    Place place = p.place(pixel);
    image += group * depth;
    weights += BACK ? u64(group) * depth * p.filter + channel % p.width : u64(channel) * p.filter;
    auto &slabs = p.walks[0], &lines = p.walks[1], &columns = p.walks[2];
    Wide<T> sum = 0;
    for (u32 i = 0; i < slabs.taps.size && p.terms > 0; i++) {
        for (u32 j = 0; j < lines.taps.size; j++) {
            for (u32 k = 0; k < columns.taps.size; k++) {
                const T* from = p.find(image, place, {{i * slabs.dilation, j * lines.dilation, k * columns.dilation}, 0});
                u32 tap = p.first_tap + i * slabs.tap_step + j * lines.tap_step + k * columns.tap_step;
                const T* weight = weights + tap * (BACK ? p.width : depth);
                _Pragma("unroll 1") for (u32 c = 0; c < depth; c++) {
                    sum += (from ? widen(from[c]) : 0) * widen(weight[BACK ? c * p.filter : c]);
                }
            }
        }
    }
    out[p.result(pixel) + channel] = narrow<T>(sum);
}

template <class T>
__global__ void __launch_bounds__(THREADS)
    direct_filters(const __grid_constant__ Problem p, const T* x, const T* y, Wide<T>* pieces) {
    await_previous_kernel();
    u64 number = thread_index();
    u32 filters = p.groups * p.width, filter = divide(number, filters), tap;
    if (number >= p.terms) return;
    Term term = p.term(number, tap);
    x += filter / p.width * p.depth.size;
    u32 start = blockIdx.y * p.piece, end = min(start + p.piece, p.pixels);
    Wide<T> sum = 0;
    _Pragma("unroll 4") for (u32 pixel = start; pixel < end; pixel++) {
        const T* from = p.find(x, p.place(pixel), term);
        sum += (from ? widen(*from) : 0) * widen(y[u64(pixel) * filters + filter]);
    }
    pieces[(u64(blockIdx.y) * filters + filter) * p.filter + number] = sum;
}
