// The kernel's gradient of a 3x3 convolution in TF32.
//
// `wgmma` wants TF32's summed axis innermost, so each thread turns 4 images x 4 channels on their way
// to shared memory. One product then sums over eight images at one pixel, and a tap is just another pixel.
// A block has 64 x 64 channels and a run of lines, and each warpgroup has one row of three taps.
#include "common.cuh"

constexpr int IMAGES = 8, PIXEL = CHANNELS * IMAGES * 4, QUADS = CHANNELS / 4;
constexpr int ACROSS = divide_up(WIDTH, COLUMNS), LINES = BATCH / IMAGES * ACROSS * HEIGHT;
constexpr int IN_TILES = INPUTS / CHANNELS, TILES = IN_TILES * OUTPUTS / CHANNELS, RUNS = BLOCKS / TILES;
constexpr int X_PIXELS = COLUMNS + 2, WARPS = THREADS / 32, ROUNDS = divide_up(X_PIXELS + COLUMNS, WARPS);
constexpr int X_LINES = 3 * PIXEL, DY_LINES = X_LINES + 4 * X_PIXELS * PIXEL;  // after three pixels of zeros
static_assert(DY_LINES + 2 * COLUMNS * PIXEL == SHARED_BYTES && THREADS == 3 * WARPGROUP, "see conv_tf32.py");

__device__ inline char* x_line(int line) { return shared + X_LINES + (line & 3) * X_PIXELS * PIXEL; }
__device__ inline char* dy_line(int line) { return shared + DY_LINES + (line & 1) * COLUMNS * PIXEL; }
__device__ inline Operand operand(const char* pixel) { return {pixel, CORE, 2 * CORE}; }

// A warp's pixel of what a line needs anew: its own `dy`, and the next line of `x`.
// Channel 4q + c goes to row 16c + q, so that neighbouring threads write neighbouring rows.
struct Pixel {
    uint4 images[4];

    __device__ void load(const uint4* x, const uint4* dy, int slot, int line, int end) {
        const bool is_x = slot < X_PIXELS;
        const int own = line + is_x, lane = threadIdx.x % 32;
        const int column = own / HEIGHT % ACROSS * COLUMNS + slot - (is_x ? 1 : X_PIXELS);
        const int image = own / (HEIGHT * ACROSS) * IMAGES + lane / QUADS * 4;
        const int quads = is_x ? INPUTS / 4 : OUTPUTS / 4;
        const int first = ((image * HEIGHT + own % HEIGHT) * WIDTH + column) * quads + lane % QUADS;
        const bool exists = slot < X_PIXELS + COLUMNS && line < end && unsigned(own) < LINES && unsigned(column) < WIDTH;
        EACH(i, 4) images[i] = exists ? (is_x ? x : dy)[first + i * HEIGHT * WIDTH * quads] : uint4{};
    }

    __device__ void store(int slot, int line) const {
        if (slot >= X_PIXELS + COLUMNS) return;
        const int lane = threadIdx.x % 32;
        char* to = slot < X_PIXELS ? x_line(line + 1) + slot * PIXEL : dy_line(line) + (slot - X_PIXELS) * PIXEL;
        to += lane % QUADS / 8 * 2 * CORE + lane / QUADS * CORE + lane % 8 * CHUNK;
        EACH(c, 4) {
            const auto of = [&](int i) { return round_to_tf32((&images[i].x)[c]); };
            *(uint4*)(to + c * PIXEL / 4) = {of(0), of(1), of(2), of(3)};
        }
    }
};

// It gives [run][out][row][column][in].
extern "C" __global__ void __launch_bounds__(THREADS, 1)
hopper_wgmma_conv_tf32(const uint4* x, const uint4* dy, float4* dkernel) {
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), group = warp / 4;
    const int run = blockIdx.x / TILES, in_tile = blockIdx.x % IN_TILES, out_tile = blockIdx.x % TILES / IN_TILES;
    const int begin = run * LINES / RUNS, end = (run + 1) * LINES / RUNS;
    Pixel pixels[ROUNDS];
    const auto load = [&](int round, int line) {
        pixels[round].load(x + in_tile * QUADS, dy + out_tile * QUADS, round * WARPS + warp, line, end);
    };
    const auto advance = [&](int round, int line) {
        pixels[round].store(round * WARPS + warp, line);
        load(round, line + 1);
    };

    EACH(round, ROUNDS) load(round, begin - 2);
    ((uint4*)shared)[threadIdx.x] = {};
    for (int line = begin - 2; line <= begin; line++) EACH(round, ROUNDS) advance(round, line);
    float d[3 * CHANNELS / 2] = {};
    for (int line = begin; line < end; line++) {
        const bool inside = unsigned(line % HEIGHT + group - 1) < HEIGHT;
        const Operand a = operand(dy_line(line)), b = operand(inside ? x_line(line + group - 1) : shared);
        const auto multiply = [&](int share) {  // the next line arrives between the shares
            begin_products();
            EACH(w, COLUMNS)
                if (w * (ROUNDS + 1) / COLUMNS == share) product<false>(d, a.at(w * PIXEL), b.at(inside * w * PIXEL), true);
        };
        publish();
        __syncthreads();
        EACH(round, ROUNDS) multiply(round), advance(round, line + 1);
        multiply(ROUNDS);
        await_products();
        settle(d);
    }

    const Fragment own;
    EACH(tap, 3) EACH(e, 8) {
        const int out = out_tile * CHANNELS + (own.pair % 8 + e / 2 % 2 * 8) * 4 + own.pair / 8;
        const int quad = in_tile * QUADS + e / 4 * 8 + 2 * own.quad + e % 2;
        const float* first = d + 32 * tap + e;
        dkernel[((run * OUTPUTS + out) * 9 + 3 * group + tap) * (INPUTS / 4) + quad] = {first[0], first[8], first[16], first[24]};
    }
}
