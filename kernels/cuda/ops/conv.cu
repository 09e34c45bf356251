// A convolution as a matrix product over patches. A thread writes one element.
//
// Images are [batch, channels, height, width], and patches are [batch, rows, cols, channels, down, across].

#include "rows.cuh"

struct Geometry {
    int channels, height, width, down, across, rows, cols, stride, padding;
};

// Takes the last coordinate off a row-major index.
INLINE int split(u64& index, int size) {
    const u64 outer = index / size;
    const int coordinate = index - outer * size;
    index = outer;
    return coordinate;
}

KERNEL(THREADS) conv_patches(Operand x, Operand patches, u64 len, const Geometry g) {
    const u64 index = u64(blockIdx.x) * THREADS + threadIdx.x;
    if (index >= len) return;
    u64 image = index;
    const int across = split(image, g.across), down = split(image, g.down), channel = split(image, g.channels);
    const int left = split(image, g.cols) * g.stride - g.padding, top = split(image, g.rows) * g.stride - g.padding;
    const u32 col = left + across, row = top + down;
    const bool inside = row < u32(g.height) && col < u32(g.width);
    set_element(patches, index,
                inside ? element(x, ((image * g.channels + channel) * g.height + row) * g.width + col) : 0);
}

// Each pixel adds the gradients of the patches that cover it.
KERNEL(THREADS) conv_pixels(const float* d_patches, Operand dx, u64 len, const Geometry g) {
    const u64 index = u64(blockIdx.x) * THREADS + threadIdx.x;
    if (index >= len) return;
    u64 image = index;
    const int x = split(image, g.width) + g.padding, y = split(image, g.height) + g.padding;
    const int channel = split(image, g.channels);
    float sum = 0.0f;
    NO_UNROLL for (int row = min(y / g.stride, g.rows - 1); row >= 0 && y - row * g.stride < g.down; row--) {
        NO_UNROLL for (int col = min(x / g.stride, g.cols - 1); col >= 0 && x - col * g.stride < g.across; col--) {
            const u64 window = ((image * g.rows + row) * g.cols + col) * g.channels + channel;
            sum += d_patches[(window * g.down + y - row * g.stride) * g.across + x - col * g.stride];
        }
    }
    set_element(dx, index, sum);
}
