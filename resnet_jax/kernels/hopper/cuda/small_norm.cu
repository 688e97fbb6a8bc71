// A BatchNorm with its shortcut and ReLU, in one launch each way. A cluster of blocks takes a strip
// of the channels, and holds all its rows in registers while it adds up the sums.
#include "chunks.cuh"

// A strip is ACROSS chunks wide.
constexpr int LANES = THREADS / ACROSS, DEPTH = (ROWS + CLUSTER * LANES - 1) / (CLUSTER * LANES);
constexpr float SHARE = 1.0 / ROWS;

#define CHUNK (blockIdx.x / CLUSTER * ACROSS + threadIdx.x % ACROSS)

// The thread's share of a matrix. Rows past the end are zeros.
struct Column {
    Chunk chunks[DEPTH] = {};
    __device__ static int row(int i) { return (i * CLUSTER + blockIdx.x % CLUSTER) * LANES + threadIdx.x / ACROSS; }
    __device__ static bool has(int i) { return (i + 1) * CLUSTER * LANES <= ROWS || row(i) < ROWS; }
    __device__ static int index(int i) { return row(i) * (CHANNELS / VALUES) + CHUNK; }
    __device__ Column(const Chunk* from) {
        EACH(i, DEPTH) if (from && has(i)) chunks[i] = from[index(i)];
    }
    __device__ const Chunk& operator[](int i) const { return chunks[i]; }
};

// Each thread's sums become those of its channels over all rows, always added in the same order.
__device__ void add_up(float (&sums)[2 * VALUES]) {
    constexpr int COUNT = 2 * ACROSS * VALUES, WARPS = THREADS / 32;
    static_assert(4 * COUNT * (CLUSTER + WARPS) == SHARED_BYTES, "see small_norm.py");
    float(*blocks)[COUNT] = (float(*)[COUNT])shared, (*warps)[COUNT] = blocks + CLUSTER;
    const int own = threadIdx.x % ACROSS * 2 * VALUES;
    EACH(s, 2 * VALUES) {
        for (int other = ACROSS; other < 32; other *= 2) sums[s] += __shfl_xor_sync(~0u, sums[s], other);
        if (threadIdx.x % 32 < ACROSS) warps[threadIdx.x / 32][own + s] = sums[s];
    }
    __syncthreads();
    if (CLUSTER > 1) await_cluster();  // all its blocks have begun
    for (int i = threadIdx.x; i < COUNT; i += THREADS) {
        float total = 0;
        EACH(warp, WARPS) total += warps[warp][i];
        float* to = &blocks[blockIdx.x % CLUSTER][i];
        EACH(rank, CLUSTER) CLUSTER > 1 ? store_in_block(rank, to, total) : void(*to = total);
    }
    CLUSTER > 1 ? (arrive_in_cluster(), await_cluster()) : __syncthreads();
    EACH(s, 2 * VALUES) {
        sums[s] = 0;
        EACH(block, CLUSTER) sums[s] += blocks[block][own + s];
    }
}

#if CLUSTER == 1
#undef CLUSTER_OF
#define CLUSTER_OF(blocks)
#endif

#if SHORTCUT
#define WITH_SHORTCUT(parameter) parameter,
#else
#define WITH_SHORTCUT(parameter)
constexpr Chunk *shortcut = nullptr, *output = nullptr, *dshortcut = nullptr;
#endif

#ifdef HOPPER_SMALL_NORM
extern "C" __global__ void __launch_bounds__(THREADS) CLUSTER_OF(CLUSTER)
hopper_small_norm(const Chunk* input, const Vector* scales, const Vector* biases,
                  WITH_SHORTCUT(const Chunk* shortcut) Chunk* result, Vector* means, Vector* vars,
                  Vector* unbiased_vars) {
    if (CLUSTER > 1) arrive_in_cluster();
    const Column x(input), added(shortcut);
    const Vector scale = scales[CHUNK], bias = biases[CHUNK];
    float sums[2 * VALUES] = {}, gain[VALUES], y[VALUES];
    EACH(i, DEPTH) EACH(c, VALUES) sums[c] += x[i][c], sums[VALUES + c] += x[i][c] * x[i][c];
    add_up(sums);
    Vector mean, var, unbiased;
    EACH(c, VALUES) {
        mean.values[c] = SHARE * sums[c];
        const float spread = SHARE * sums[VALUES + c] - mean[c] * mean[c];
        var.values[c] = spread < 0 ? 0 : spread, unbiased.values[c] = var[c] * float(UNBIASED);
        gain[c] = scale[c] * rsqrtf(var[c] + float(EPSILON));
    }
    EACH(i, DEPTH) {
        EACH(c, VALUES) {
            y[c] = (x[i][c] - mean[c]) * gain[c] + bias[c] + added[i][c];
            if (RELU && y[c] < 0) y[c] = 0;
        }
        if (x.has(i)) result[x.index(i)] = Chunk::of(y);
    }
    if (!x.row(0)) means[CHUNK] = mean, vars[CHUNK] = var, unbiased_vars[CHUNK] = unbiased;
}
#endif

#ifdef HOPPER_SMALL_NORM_BACK
// Only after a shortcut does the ReLU's gradient need the output.
extern "C" __global__ void __launch_bounds__(THREADS) CLUSTER_OF(CLUSTER)
hopper_small_norm_back(const Chunk* grads, const Chunk* input, const Vector* means, const Vector* vars,
                       const Vector* scales, const Vector* biases, WITH_SHORTCUT(const Chunk* output)
                       Chunk* result, WITH_SHORTCUT(Chunk* dshortcut) Vector* dscales, Vector* dbiases) {
    if (CLUSTER > 1) arrive_in_cluster();
    Column dy(grads);
    const Column x(input), y(output);
    const Vector mean = means[CHUNK], var = vars[CHUNK], scale = scales[CHUNK], bias = biases[CHUNK];
    float sums[2 * VALUES] = {}, inverse_std[VALUES], gain[VALUES], value[VALUES];
    EACH(c, VALUES) inverse_std[c] = rsqrtf(var[c] + float(EPSILON)), gain[c] = scale[c] * inverse_std[c];
    EACH(i, DEPTH) {
        EACH(c, VALUES) {
            const float deviation = x[i][c] - mean[c];
            const bool open = !RELU || (SHORTCUT ? y[i][c] : deviation * gain[c] + bias[c]) > 0;
            value[c] = open ? dy[i][c] : 0;
            sums[c] += value[c] * deviation, sums[VALUES + c] += value[c];
        }
        dy.chunks[i] = Chunk::of(value);
        if (SHORTCUT && x.has(i)) dshortcut[x.index(i)] = dy[i];
    }
    add_up(sums);
    Vector dscale, dbias;
    EACH(c, VALUES) dscale.values[c] = sums[c] * inverse_std[c], dbias.values[c] = sums[VALUES + c];
    EACH(i, DEPTH) {
        EACH(c, VALUES) {
            const float through = (x[i][c] - mean[c]) * (inverse_std[c] * dscale[c]) + dbias[c];
            value[c] = (dy[i][c] - SHARE * through) * gain[c];
        }
        if (x.has(i)) result[x.index(i)] = Chunk::of(value);
    }
    if (!x.row(0)) dscales[CHUNK] = dscale, dbiases[CHUNK] = dbias;
}
#endif
