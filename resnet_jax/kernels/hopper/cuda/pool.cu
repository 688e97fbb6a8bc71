// The pools at which XLA is far from the speed of memory. A thread has one chunk of the channels.
#include "chunks.cuh"

constexpr int CHUNKS = CHANNELS / VALUES;

// The thread's place in a grid of ROWS x COLUMNS for each image.
template <int ROWS, int COLUMNS>
struct Cell {
    const unsigned index = blockIdx.x * THREADS + threadIdx.x, chunk = index % CHUNKS;
    const int column = index / CHUNKS % COLUMNS, row = index / (CHUNKS * COLUMNS) % ROWS;
    const unsigned image = index / (CHUNKS * COLUMNS * ROWS);

    // Where its chunk of a pixel is, in images of this size, or -1.
    __device__ int at(int y, int x, unsigned height, unsigned width) const {
        return image < BATCH && y < height && x < width ? ((image * height + y) * width + x) * CHUNKS + chunk : -1;
    }
};

#ifdef HOPPER_UNPOOL
constexpr int REACH = (SIZE + STRIDE - 1) / STRIDE;

struct alignas(VALUES) Places {
    unsigned char of[VALUES];
};

// A thread has a square of STRIDE pixels of the padded input, and asks the windows that cover it.
// With NORM, it goes on through the norm before the pool: `vectors` are mean, gain, slope and offset.
extern "C" __global__ void __launch_bounds__(THREADS)
hopper_unpool(const Chunk* dy, const Places* places,
#if NORM
              const Chunk* x, const Vector* vectors,
#endif
              Chunk* dx) {
    const Cell<(HEIGHT + BEFORE + STRIDE - 1) / STRIDE, (WIDTH + BEFORE + STRIDE - 1) / STRIDE> own;
    Chunk grads[REACH * REACH] = {};
    Places won[REACH * REACH] = {};
    EACH(w, REACH * REACH) {
        const int at = own.at(own.row - w / REACH, own.column - w % REACH, POOLED_HEIGHT, POOLED_WIDTH);
        if (at >= 0) grads[w] = dy[at], won[w] = places[at];
    }
    int pixels[STRIDE * STRIDE];
    EACH(p, STRIDE * STRIDE) {
        const int row = STRIDE * own.row + p / STRIDE, column = STRIDE * own.column + p % STRIDE;
        pixels[p] = own.at(row - BEFORE, column - BEFORE, HEIGHT, WIDTH);
    }
#if NORM
    Chunk inputs[STRIDE * STRIDE];
    EACH(p, STRIDE * STRIDE) inputs[p] = x[max(pixels[p], 0)];
    const Vector mean = vectors[own.chunk], gain = vectors[CHUNKS + own.chunk];
    const Vector slope = vectors[2 * CHUNKS + own.chunk], offset = vectors[3 * CHUNKS + own.chunk];
#endif
    EACH(p, STRIDE * STRIDE) {
        float sum[VALUES] = {};
        EACH(w, REACH * REACH) {
            const int down = p / STRIDE + w / REACH * STRIDE, right = p % STRIDE + w % REACH * STRIDE;
            if (down >= SIZE || right >= SIZE) continue;
            EACH(c, VALUES) if (won[w].of[c] == down * SIZE + right) sum[c] += grads[w][c];
        }
#if NORM
        EACH(c, VALUES) sum[c] = (sum[c] - (inputs[p][c] - mean[c]) * slope[c] - offset[c]) * gain[c];
#endif
        if (pixels[p] >= 0) dx[pixels[p]] = Chunk::of(sum);
    }
}
#endif

#ifdef HOPPER_AVERAGE_POOL
// Of the 3x3 window around a pixel.
__device__ inline float share(int row, int column) {
    const int rows = 1 + (row > 0) + (row < HEIGHT - 1), columns = 1 + (column > 0) + (column < WIDTH - 1);
    return COUNTS_PADDING ? 1.0f / 9 : __fdividef(1, rows * columns);
}

// The gradient has the same windows, and each term has its own window's share.
extern "C" __global__ void __launch_bounds__(THREADS) hopper_average_pool(const Chunk* x, Chunk* y) {
    const Cell<HEIGHT, WIDTH> own;
    float sum[VALUES] = {};
    EACH(tap, 9) {
        const int row = own.row + tap / 3 - 1, column = own.column + tap % 3 - 1;
        const int at = own.at(row, column, HEIGHT, WIDTH);
        const Chunk term = at < 0 ? Chunk{} : x[at];
        const float weight = GRADIENT && at >= 0 ? share(row, column) : share(own.row, own.column);
        EACH(c, VALUES) sum[c] += weight * term[c];
    }
    if (own.image < BATCH) y[own.index] = Chunk::of(sum);
}
#endif
