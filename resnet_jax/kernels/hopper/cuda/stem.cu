// The stem's 7x7 convolution of stride 2, with its max pool. Its output never leaves the chip.
//
// An image has four channels, so from one output to the next its line moves on by one chunk, as
// from one row of a core matrix to the next: `wgmma` reads the overlapping patches from the line
// itself. A block is one warpgroup, and takes STRIP pooled rows at a time.
#include "common.cuh"

constexpr int PIXELS = 16 * divide_up(WIDTH, 16);  // a row's outputs, in whole steps of a product
constexpr int GROUPS = PIXELS / 8;
constexpr int LINE = (PIXELS + 3) * CHUNK, LINES = 2 * HEIGHT + 5;  // of a padded image
constexpr int POOLED_HEIGHT = HEIGHT / 2, POOLED_WIDTH = WIDTH / 2;
constexpr int STRIPS = divide_up(POOLED_HEIGHT, STRIP);
constexpr int WEIGHT_BYTES = 14 * WEIGHT_STEP;

// In shared memory: the lines that `ROWS` rows of the convolution read, from row `top` on.
template <int ROWS>
struct Lines {
    static constexpr int BYTES = (2 * ROWS + 5) * LINE;
    const int top;
    __device__ Lines(const uint4* images, int image, int top) : top(top) {
        constexpr int CHUNKS_AN_IMAGE = LINES * LINE / CHUNK;
        for (int i = threadIdx.x; i < BYTES / CHUNK; i += THREADS) {
            const int place = 2 * top * (LINE / CHUNK) + i;
            if (unsigned(place) < CHUNKS_AN_IMAGE)
                copy_async(shared + WEIGHT_BYTES + i * CHUNK, images + image * CHUNKS_AN_IMAGE + place);
        }
    }
    __device__ const char* of(int row) const { return shared + WEIGHT_BYTES + 2 * (row - top) * LINE; }

    __device__ void convolve(int row, float (&y)[PIXELS / 2]) const {
        const Operand weights = weights_at(shared), patches(of(row), CHUNK, CORE);
        begin_products();
#pragma unroll
        for (int step = 0; step < 14; step++) {
            const int start = step / 2 * LINE + step % 2 * 2 * CHUNK;
            product<false>(y, weights.at(step * WEIGHT_STEP), patches.at(start), step);
        }
        await_products();
        settle(y);
    }
};

// Whether the thread's two outputs in this group of eight are real.
__device__ inline bool exists(int group, const Fragment& own) {
    return 8 * group + 8 <= WIDTH || 8 * group + 2 * own.quad < WIDTH;
}

#ifdef HOPPER_WGMMA_STEM
constexpr float LOWEST = -3e38f;

// A candidate carries its place in the window in its four lowest bits, so a maximum finds both.
__device__ inline float placed(float y, int place) {
    return __uint_as_float(__float_as_uint(y) & ~15u | place);
}
__device__ inline float moved_down(float y, int rows) {
    return __uint_as_float(__float_as_uint(y) + 3 * rows);
}

// Each window's best in one row, as [group][channel].
__device__ inline void across(const float (&y)[PIXELS / 2], float (&best)[GROUPS][2]) {
    const int lane = threadIdx.x % 32, before = lane & ~3 | (lane + 3) & 3;
#pragma unroll
    for (int i = 0; i < 2 * GROUPS; i++) {
        const float handed = lane % 4 < 3 ? y[2 * i + 1] : i >= 2 ? y[2 * i - 3] : LOWEST;
        const float left = placed(__shfl_sync(~0u, handed, before), 0);
        best[i / 2][i % 2] = fmaxf(left, fmaxf(placed(y[2 * i], 1), placed(y[2 * i + 1], 2)));
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 3)
hopper_wgmma_stem(const uint4* images, const uint4* weights, unsigned* winners,
                  unsigned short* places, float* all_sums) {
    using Strip = Lines<2 * STRIP + 1>;
    static_assert(WEIGHT_BYTES + Strip::BYTES == SHARED_BYTES, "see stem.py");
    const Fragment own;
    float sums[2][2] = {};
    copy_block(shared, weights, WEIGHT_BYTES);
    for (int number = blockIdx.x; number < BATCH * STRIPS; number += BLOCKS) {
        const int image = number / STRIPS, first = number % STRIPS * STRIP;
        __syncthreads();
        const Strip strip(images, image, 2 * first - 1);
        await_copies();
        __syncthreads();

        float y[PIXELS / 2], latest[GROUPS][2], best[GROUPS][2];
        if (first) {
            strip.convolve(2 * first - 1, y);
            across(y, latest);
        } else {
#pragma unroll
            for (int i = 0; i < 2 * GROUPS; i++) latest[i / 2][i % 2] = placed(LOWEST, 0);
        }
        for (int row = first; row < min(first + STRIP, POOLED_HEIGHT); row++) {
#pragma unroll
            for (int i = 0; i < 2 * GROUPS; i++) best[i / 2][i % 2] = latest[i / 2][i % 2];
#pragma unroll
            for (int down = 1; down < 3; down++) {
                strip.convolve(2 * row - 1 + down, y);
#pragma unroll
                for (int i = 0; i < PIXELS / 2; i++) {
                    const float value = exists(i / 4, own) ? y[i] : 0;
                    sums[0][i / 2 % 2] += value, sums[1][i / 2 % 2] += value * value;
                }
                across(y, latest);
#pragma unroll
                for (int i = 0; i < 2 * GROUPS; i++)
                    best[i / 2][i % 2] = fmaxf(best[i / 2][i % 2], moved_down(latest[i / 2][i % 2], down));
            }
            const int pixel = (image * POOLED_HEIGHT + row) * POOLED_WIDTH + own.quad;
#pragma unroll
            for (int i = 0; i < GROUPS; i++) {
                if (!exists(i, own)) continue;
                const int at = (pixel + 4 * i) * (CHANNELS / 2) + own.pair;
                winners[at] = pack(best[i][0], best[i][1]);
                places[at] = __float_as_uint(best[i][0]) & 15 | (__float_as_uint(best[i][1]) & 15) << 8;
            }
        }
    }
#pragma unroll
    for (int i = 0; i < 4; i++) {
        float total = sums[i / 2][i % 2];
        for (int other = 1; other < 4; other *= 2) total += __shfl_xor_sync(~0u, total, other);
        if (!own.quad) all_sums[(blockIdx.x * 2 + i / 2) * CHANNELS + 2 * own.pair + i % 2] = total;
    }
}
#endif

#ifdef HOPPER_WGMMA_STEM_BACK
using Strip = Lines<2 * STRIP>;

// In shared memory: each window's gradient and then its winner's place, with a row and a column
// more than the strip has. Those beyond the image are zeros.
struct Windows {
    static constexpr int PLACES = CHUNKS * CHUNK, PITCH = PLACES + 6 * CHUNK;  // four of six are used
    static constexpr int COLUMNS = PIXELS / 2 + 1, COUNT = (STRIP + 1) * COLUMNS;
    static constexpr int START = WEIGHT_BYTES + Strip::BYTES;

    template <int PARTS>
    __device__ static void load(int offset, const uint4* from, int image, int top) {
        for (int i = threadIdx.x; i < COUNT * PARTS; i += THREADS) {
            const int window = i / PARTS, row = top + window / COLUMNS, column = window % COLUMNS;
            const bool real = row < POOLED_HEIGHT && column < POOLED_WIDTH;
            const int pixel = real ? (image * POOLED_HEIGHT + row) * POOLED_WIDTH + column : 0;
            char* to = shared + START + window * PITCH + offset + i % PARTS * CHUNK;
            copy_async(to, from + pixel * PARTS + i % PARTS, real);
        }
    }

    // Adds to the thread's four outputs of a group what they won in row `down` of these windows.
    __device__ static void unpool(float (&dy)[4], int row, int down, int group, const Fragment& own) {
#pragma unroll
        for (int next = 0; next < 2; next++) {
            const char* window = shared + START + (row * COLUMNS + 4 * group + own.quad + next) * PITCH;
            const unsigned grads = ((const unsigned*)window)[own.pair];
            const unsigned places = ((const unsigned short*)(window + PLACES))[own.pair];
#pragma unroll
            for (int c = 0; c < 2; c++) {
                const int place = places >> 8 * c & 255;
                if (!next && place == 3 * down + 1) dy[2 * c] += unpack(grads, c);
                if (place == 3 * down + (next ? 0 : 2)) dy[2 * c + 1] += unpack(grads, c);
            }
        }
    }
};

// It computes the convolution again, and from that its gradient, which goes straight into the
// weights'. That is [block][pair of columns][out][row][8], and still lacks the norm's gain.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
hopper_wgmma_stem_back(const uint4* images, const uint4* weights, const uint4* grads,
                       const uint4* places, const float* vectors, float* dweights) {
    static_assert(Windows::START + Windows::COUNT * Windows::PITCH == SHARED_BYTES, "see stem.py");
    const Fragment own;
    float gain[2], shift[2], slope[2], offset[2], d[4][28] = {};
#pragma unroll
    for (int c = 0; c < 2; c++) {
        const auto vector = [&](int n) { return vectors[n * CHANNELS + 2 * own.pair + c]; };
        gain[c] = vector(1), shift[c] = vector(2) - vector(0) * gain[c];
        slope[c] = vector(3), offset[c] = vector(4) - vector(0) * slope[c];
    }
    copy_block(shared, weights, WEIGHT_BYTES);
    for (int number = blockIdx.x; number < BATCH * STRIPS; number += BLOCKS) {
        const int image = number / STRIPS, first = number % STRIPS * STRIP;
        __syncthreads();
        const Strip strip(images, image, 2 * first);
        Windows::load<CHUNKS>(0, grads, image, first);
        Windows::load<CHUNKS / 2>(Windows::PLACES, places, image, first);
        await_copies();
        __syncthreads();

        for (int row = first; row < min(first + STRIP, POOLED_HEIGHT); row++) {
#pragma unroll
            for (int odd = 0; odd < 2; odd++) {
                float y[PIXELS / 2];
                unsigned dx[PIXELS / 4];
                strip.convolve(2 * row + odd, y);
#pragma unroll
                for (int i = 0; i < GROUPS; i++) {
                    float dy[4] = {};
                    Windows::unpool(dy, row - first, 1 + odd, i, own);
                    if (odd) Windows::unpool(dy, row - first + 1, 0, i, own);
#pragma unroll
                    for (int j = 0; j < 4; j++) {
                        const float x = y[4 * i + j], through = -x * slope[j / 2] - offset[j / 2];
                        dy[j] = x * gain[j / 2] + shift[j / 2] > 0 ? through + dy[j] : through;
                    }
                    dx[2 * i] = exists(i, own) ? pack(dy[0], dy[1]) : 0;
                    dx[2 * i + 1] = exists(i, own) ? pack(dy[2], dy[3]) : 0;
                }
                const Operand patches(strip.of(2 * row + odd), CORE, LINE);
                begin_products();
#pragma unroll
                for (int i = 0; i < PIXELS / 4; i++)
                    add_product(d[i % 4], dx + i / 4 * 4, patches.at((i / 4 * 16 + i % 4) * CHUNK));
                await_products();
#pragma unroll
                for (int pair = 0; pair < 4; pair++) settle(d[pair]);
            }
        }
    }
#pragma unroll
    for (int i = 0; i < 4 * 28; i += 2) {
        const int pair = i / 28, at = i % 28, channel = 2 * own.pair + at % 4 / 2;
        float* to = dweights + ((blockIdx.x * 4 + pair) * CHANNELS + channel) * 56;
        *(float2*)(to + at / 4 * 8 + 2 * own.quad) = {d[pair][at], d[pair][at + 1]};
    }
}
#endif
