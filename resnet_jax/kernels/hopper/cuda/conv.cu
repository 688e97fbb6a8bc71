// A 3x3 convolution of 64 channels, with the norm and ReLU before it and the sums after it.
//
// The weights are the 64 rows of each `wgmma`, and a tile of ROWS x 8 pixels is its columns. The
// tile lies in shared memory once, with its halo: each of the nine taps only starts elsewhere in it.
#include "common.cuh"

constexpr int COLUMNS = 8, PIXEL = CHUNKS * CHUNK;
constexpr int ACROSS = divide_up(WIDTH, COLUMNS), DOWN = divide_up(HEIGHT, ROWS);
constexpr int TILES = BATCH * DOWN * ACROSS;
constexpr int WEIGHT_BYTES = 9 * CHANNELS * CHUNKS * CHUNK;

// A pixel is one swizzled row of an operand. The swizzle follows the address, so an operand may
// start at any pixel.
template <int HALO>
struct Buffer {
    static constexpr int LINE = (COLUMNS + 2 * HALO) * PIXEL, BYTES = (ROWS + 2 * HALO) * LINE;
    char* start;
    __device__ uint4& at(int row, int column) const {
        char* pixel = start + (row + HALO) * LINE + (column + HALO) * PIXEL;
        return ((uint4*)pixel)[(thread_index() ^ shared_address(pixel) / PIXEL) % CHUNKS];
    }
    __device__ Operand operand() const { return {start, LINE, LINE, true}; }
};

struct Tile {
    int top, left, first;
    __device__ Tile(int number) : top(number / ACROSS % DOWN * ROWS), left(number % ACROSS * COLUMNS) {
        const int pixel = (number / (ACROSS * DOWN) * HEIGHT + top) * WIDTH + left;
        first = pixel * CHUNKS + thread_index() % CHUNKS;
    }
    __device__ bool has(int row, int column) const {
        return unsigned(top + row) < HEIGHT && unsigned(left + column) < WIDTH;
    }
    __device__ int index(int row, int column) const { return first + (row * WIDTH + column) * CHUNKS; }
};

// A team of threads shares out the pixels of a tile, and each keeps to one chunk of the channels.
template <int TEAM, int HALO>
struct Walk {
    static constexpr int LANES = TEAM / CHUNKS, TALL = ROWS + 2 * HALO;
    static constexpr int INNER = divide_up(TALL, LANES / COLUMNS);
    static constexpr int STEPS = INNER + HALO * divide_up(TALL, LANES / 2);
    template <class Visit>
    __device__ static void each(Visit visit) {
        const int lane = unsigned(thread_index()) % TEAM / CHUNKS;
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            const int across = step < INNER ? COLUMNS : 2;  // then the halo's two columns
            const int top = (step < INNER ? step : step - INNER) * (LANES / across);
            const int row = top + lane / across;
            const int column = step < INNER ? lane % COLUMNS : lane % 2 * (COLUMNS + 1) - 1;
            if (top + LANES / across <= TALL || row < TALL) visit(step, row - HALO, column);
        }
    }
};

// Of the thread's eight channels. `norm` is their mean, gain and bias.
struct Norm {
    float mean[8], gain[8], shift[8];
    __device__ Norm(const float* norm) {
        const float* own = norm + thread_index() % CHUNKS * 8;
#pragma unroll
        for (int c = 0; c < 8; c++) {
            mean[c] = own[c], gain[c] = own[CHANNELS + c];
            shift[c] = own[2 * CHANNELS + c] - mean[c] * gain[c];
        }
    }
    __device__ float operator()(const uint4& x, int c) const { return channel(x, c) * gain[c] + shift[c]; }
    __device__ uint4 activated(const uint4& x) const {
        const auto two = [&](int c) { return pack_relu((*this)(x, c), (*this)(x, c + 1)); };
        return {two(0), two(2), two(4), two(6)};
    }
};

template <int TEAM, int HALO>
struct Registers {
    uint4 chunks[Walk<TEAM, HALO>::STEPS];
    __device__ void load(const uint4* from, const Tile& tile) {
        Walk<TEAM, HALO>::each([&](int step, int row, int column) {
            chunks[step] = tile.has(row, column) ? from[tile.index(row, column)] : uint4{};
        });
    }
    __device__ void activate(const Buffer<HALO>& to, const Tile& tile, const Norm& norm) const {
        Walk<TEAM, HALO>::each([&](int step, int row, int column) {
            to.at(row, column) = tile.has(row, column) ? norm.activated(chunks[step]) : uint4{};
        });
    }
};

template <int TEAM>
__device__ void copy_with_halo(const Buffer<1>& to, const uint4* from, const Tile& tile) {
    Walk<TEAM, 1>::each([&](int, int row, int column) {
        const bool exists = tile.has(row, column);
        copy_async(&to.at(row, column), from + (exists ? tile.index(row, column) : 0), exists);
    });
}

// Has the L2 cache fetch a tile. Its halo comes with its neighbours.
__device__ void look_ahead(const uint4* from, int number) {
    const Tile tile(number);
    for (int pixel = thread_index() % WARPGROUP; pixel < ROWS * COLUMNS; pixel += WARPGROUP)
        if (number < TILES && tile.has(pixel / COLUMNS, pixel % COLUMNS))
            prefetch(from + (tile.index(pixel / COLUMNS, pixel % COLUMNS) & -CHUNKS));
}

#ifndef HOPPER_WGMMA_CONV_KERNEL_BACK
// Each warpgroup takes its own tiles through loading, products and storing, so that the three
// overlap. They share the weights.
class Convolution {
    static constexpr int PITCH = (CHUNKS + 1) * CHUNK;  // of a finished pixel
    const int group = __shfl_sync(~0u, threadIdx.x / WARPGROUP, 0);

  public:
    static constexpr int GROUPS = THREADS / WARPGROUP;
    static_assert(WEIGHT_BYTES + GROUPS * Buffer<1>::BYTES == SHARED_BYTES, "see conv.py");
    const Buffer<1> input{shared + WEIGHT_BYTES + group * Buffer<1>::BYTES};
    float sums[2][8] = {};

    template <class Work>
    __device__ void run(const uint4* source, const uint4* weights, float* all_sums, Work work) {
        copy_block(shared, weights, WEIGHT_BYTES);
        look_ahead(source, blockIdx.x + BLOCKS * group);
        await_copies();
        __syncthreads();
        for (int n = blockIdx.x + BLOCKS * group; n < TILES; n += BLOCKS * GROUPS) work(n);
        write_sums(all_sums + blockIdx.x * 2 * CHANNELS);
    }

    __device__ void sync() const { sync_threads(1 + group, WARPGROUP); }

    // The result takes the place of the input.
    __device__ void convolve() const {
        const Operand weights = weights_at(shared), pixels = input.operand();
        float y[ROWS * COLUMNS / 2];
        await_copies();
        sync();
        begin_products();
#pragma unroll
        for (int step = 0; step < 36; step++) {
            const int tap = step / 4, shift = tap / 3 * input.LINE + tap % 3 * PIXEL;
            product<false>(y, weights.at(step * WEIGHT_STEP), pixels.at(shift + step % 4 * 2 * CHUNK), step);
        }
        await_products();
        settle(y);
        sync();
        const Fragment own;
        char* to = input.start + 2 * own.quad * PITCH + 4 * own.pair;
#pragma unroll
        for (int i = 0; i < 2 * ROWS; i++) {
            const int first = i / 2 * 4 + i % 2;
            *(unsigned*)(to + (i / 2 * COLUMNS + i % 2) * PITCH) = pack(y[first], y[first + 2]);
        }
    }

    __device__ uint4 result(int row, int column) const {
        return ((uint4*)(input.start + (row * COLUMNS + column) * PITCH))[thread_index() % CHUNKS];
    }

  private:
    __device__ void write_sums(float* to) const {
        float(*lanes)[2 * CHANNELS] = (float(*)[2 * CHANNELS])shared;
        __syncthreads();
#pragma unroll
        for (int i = 0; i < 16; i++) {
            const int channel = threadIdx.x % CHUNKS * 8 + i % 8;
            lanes[threadIdx.x / CHUNKS][i / 8 * CHANNELS + channel] = sums[i / 8][i % 8];
        }
        __syncthreads();
        if (threadIdx.x >= 2 * CHANNELS) return;
        float total = 0;
        for (int lane = 0; lane < THREADS / CHUNKS; lane++) total += lanes[lane][threadIdx.x];
        to[threadIdx.x] = total;
    }
};
#endif

#ifdef HOPPER_WGMMA_CONV
extern "C" __global__ void __launch_bounds__(THREADS, 1)
hopper_wgmma_conv(const uint4* x, const float* norm, const uint4* weights, uint4* y, float* sums) {
    Convolution own;
    own.run(x, weights, sums, [&](int number) {
        Registers<WARPGROUP, 1> raw;
        raw.load(x, number);
        own.sync();
        raw.activate(own.input, number, norm);
        look_ahead(x, number + BLOCKS * own.GROUPS);
        own.convolve();
        own.sync();
        const Tile tile(number);
        Walk<WARPGROUP, 0>::each([&](int, int row, int column) {
            if (!tile.has(row, column)) return;
            const uint4 chunk = y[tile.index(row, column)] = own.result(row, column);
#pragma unroll
            for (int c = 0; c < 8; c++) {
                const float value = channel(chunk, c);
                own.sums[0][c] += value, own.sums[1][c] += value * value;
            }
        });
    });
}
#endif

#ifdef HOPPER_WGMMA_CONV_BACK
// The gradient as far back as the ReLU's input, and the sums that the norm's gradient needs.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
hopper_wgmma_conv_back(const uint4* dy, const uint4* x, const float* vectors, const uint4* weights,
                       uint4* gated, float* sums) {
    Convolution own;
    own.run(dy, weights, sums, [&](int number) {
        own.sync();
        copy_with_halo<WARPGROUP>(own.input, dy, number);
        look_ahead(x, number);
        own.convolve();
        const Tile tile(number);
        Registers<WARPGROUP, 0> raw;
        raw.load(x, tile);
        const Norm norm(vectors);
        own.sync();
        Walk<WARPGROUP, 0>::each([&](int step, int row, int column) {
            if (!tile.has(row, column)) return;
            const uint4 chunk = own.result(row, column), input = raw.chunks[step];
            float g[8];
#pragma unroll
            for (int c = 0; c < 8; c++) {
                g[c] = norm(input, c) > 0 ? channel(chunk, c) : 0;
                own.sums[0][c] += g[c] * (channel(input, c) - norm.mean[c]), own.sums[1][c] += g[c];
            }
            const auto two = [&](int c) { return pack(g[c], g[c + 1]); };
            gated[tile.index(row, column)] = {two(0), two(2), two(4), two(6)};
        });
    });
}
#endif

#ifdef HOPPER_WGMMA_CONV_KERNEL_BACK
// Here the pixels are summed over, two rows of a tile at a time. Each warpgroup has one column of
// taps, whose three rows of `dy` make one operand. It gives [block][column][in][row][out], flipped.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
hopper_wgmma_conv_kernel_back(const uint4* dy, const uint4* x, const float* norm, float* dkernel) {
    constexpr int STAGE = Buffer<0>::BYTES + Buffer<1>::BYTES;
    static_assert(2 * STAGE == SHARED_BYTES && THREADS == 3 * WARPGROUP, "see conv.py");
    const auto inputs = [](int stage) { return Buffer<0>{shared + stage * STAGE}; };
    const auto grads = [](int stage) { return Buffer<1>{shared + stage * STAGE + Buffer<0>::BYTES}; };
    const int group = __shfl_sync(~0u, threadIdx.x / WARPGROUP, 0);
    float d[3 * CHANNELS / 2] = {};
    Registers<THREADS, 0> raw;

    raw.load(x, blockIdx.x);
    copy_with_halo<THREADS>(grads(0), dy, blockIdx.x);
    raw.activate(inputs(0), blockIdx.x, norm);
    for (int number = blockIdx.x, stage = 0; number < TILES; number += BLOCKS, stage ^= 1) {
        const int next = number + BLOCKS;
        await_copies();
        __syncthreads();
        if (next < TILES) {
            raw.load(x, next);
            copy_with_halo<THREADS>(grads(stage ^ 1), dy, next);
        }
        const Operand a = inputs(stage).operand(), b = grads(stage).operand();
        begin_products();
#pragma unroll
        for (int row = 0; row < ROWS; row += 2)
            product<true>(d, a.at(row * Buffer<0>::LINE), b.at(row * Buffer<1>::LINE + group * PIXEL), true);
        if (next < TILES) raw.activate(inputs(stage ^ 1), next, norm);
        await_products();
        settle(d);
    }
    const Fragment own;
    const int row = (blockIdx.x * 3 + group) * CHANNELS + own.pair / 8 * 16 + own.pair % 8;
#pragma unroll
    for (int i = 0; i < 3 * CHANNELS / 2; i += 2) {
        const int at = (row + i % 4 * 4) * 3 * CHANNELS + i / 4 * 8 + 2 * own.quad;
        *(float2*)(dkernel + at) = {d[i], d[i + 1]};
    }
}
#endif
