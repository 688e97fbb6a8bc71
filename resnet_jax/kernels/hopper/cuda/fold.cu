// The fold's arithmetic on its weights, which XLA spreads over a dozen kernels of a few microseconds.
// The weights are [INPUTS, OUTPUTS], and the input's mean is `totals` over ROWS.
#include "device.cuh"

constexpr float SHARE = 1.0 / ROWS;

// Eight values of the step's type. `set` gives each back as the tensor cores will read it.
struct alignas(16) Eight {
    unsigned words[2 * ELEMENT_BYTES];
    __device__ void set(float (&values)[8]) {
#pragma unroll
        for (int i = 0; i < 8; i += 2) {
#if ELEMENT_BYTES == 2
            words[i / 2] = pack(values[i], values[i + 1]);
            values[i] = unpack(words[i / 2], 0), values[i + 1] = unpack(words[i / 2], 1);
#else
            for (int j = i; j < i + 2; j++) {  // TF32's ten bits, to the nearest even
                const unsigned bits = __float_as_uint(values[j]);
                values[j] = __uint_as_float(words[j] = bits + 0xfff + (bits >> 13 & 1) & ~0x1fffu);
            }
#endif
        }
    }
};

struct alignas(16) Floats {
    float values[8];
};

// Over the block's threads whose index is the same modulo COLUMNS. Each of them gets the sum.
template <int COLUMNS>
__device__ float block_sum(float value) {
    __shared__ float warps[THREADS / 32][COLUMNS];
    for (int other = COLUMNS; other < 32; other *= 2) value += __shfl_xor_sync(~0u, value, other);
    __syncthreads();
    if (threadIdx.x % 32 < COLUMNS) warps[threadIdx.x / 32][threadIdx.x % 32] = value;
    __syncthreads();
    float total = 0;
    for (int warp = 0; warp < THREADS / 32; warp++) total += warps[warp][threadIdx.x % COLUMNS];
    return total;
}

// For a block of eight columns, in which a thread has eight rows of one.
#define COLUMN (blockIdx.x * 8 + threadIdx.x % 8)
#define TOP (threadIdx.x / 8 * 8)
__device__ inline Floats down(const float* matrix) {
    Floats own;
#pragma unroll
    for (int i = 0; i < 8; i++) own.values[i] = matrix[(TOP + i) * OUTPUTS + COLUMN];
    return own;
}

#ifdef HOPPER_FOLD
extern "C" __global__ void __launch_bounds__(THREADS)
hopper_fold(const float* weights, const float* projected, const Floats* totals, const Floats* centres,
            const float* scales, const float* biases, Eight* folded, float* bias, float* means, float* vars,
            float* gains, float* offsets) {
    const Floats w = down(weights), p = down(projected), total = totals[TOP / 8], centre = centres[TOP / 8];
    const float scale = scales[COLUMN], shift = biases[COLUMN];
    float offset = 0, square = 0, mean = 0, through = 0, scaled[8];
#pragma unroll
    for (int i = 0; i < 8; i++) {
        offset += total.values[i] * w.values[i], mean += centre.values[i] * w.values[i];
        square += p.values[i] * w.values[i];
    }
    offset = SHARE * block_sum<8>(offset);
    const float spread = SHARE * block_sum<8>(square) - offset * offset, var = spread < 0 ? 0 : spread;
    const float gain = scale * rsqrtf(var + float(EPSILON));
#pragma unroll
    for (int i = 0; i < 8; i++) scaled[i] = w.values[i] * gain;
    Eight rounded;
    rounded.set(scaled);
    folded[(COLUMN * INPUTS + TOP) / 8] = rounded;
#pragma unroll
    for (int i = 0; i < 8; i++) through += total.values[i] * scaled[i];
    through = block_sum<8>(through), mean = block_sum<8>(mean);
    if (TOP) return;
    bias[COLUMN] = shift - SHARE * through, means[COLUMN] = mean + offset;
    vars[COLUMN] = var, gains[COLUMN] = gain, offsets[COLUMN] = offset;
}
#endif

#ifdef HOPPER_FOLD_BACK
extern "C" __global__ void __launch_bounds__(THREADS)
hopper_fold_back(const float* weights, const float* projected, const Floats* totals, const float* vars,
                 const float* gains, const float* offsets, const float* outer, const float* dbias,
                 float* dweights, float* dscale, Eight* pulled) {
    const Floats w = down(weights), p = down(projected), total = totals[TOP / 8];
    Floats direct = down(outer);
    const float gain = gains[COLUMN], offset = offsets[COLUMN], shift = SHARE * dbias[COLUMN];
    const float inverse_std = rsqrtf(vars[COLUMN] + float(EPSILON));
    float dgain = 0, scaled[8];
#pragma unroll
    for (int i = 0; i < 8; i++) dgain += (direct.values[i] -= total.values[i] * shift) * w.values[i];
    dgain = block_sum<8>(dgain);
    const float slope = -dgain * inverse_std * inverse_std * SHARE;
#pragma unroll
    for (int i = 0; i < 8; i++) {
        const float through = slope * (p.values[i] - total.values[i] * offset);
        dweights[(TOP + i) * OUTPUTS + COLUMN] = gain * (direct.values[i] + through);
        scaled[i] = w.values[i] * slope;
    }
    Eight rounded;
    rounded.set(scaled);
    pulled[(COLUMN * INPUTS + TOP) / 8] = rounded;
    if (!TOP) dscale[COLUMN] = dgain * inverse_std;
}
#endif

#ifdef HOPPER_FOLD_INPUT_BACK
// A block has one input channel.
extern "C" __global__ void __launch_bounds__(THREADS)
hopper_fold_input_back(const Floats* weights, const Floats* gains, const Floats* dbias,
                       const Floats* square, const Floats* totals, Eight* both, float* row) {
    constexpr int WIDE = OUTPUTS / 8, NARROW = INPUTS / 8;
    float through = 0;
    for (int part = threadIdx.x; part < WIDE + NARROW; part += THREADS) {
        const bool wide = part < WIDE;
        Floats own = wide ? weights[blockIdx.x * WIDE + part] : square[blockIdx.x * NARROW + part - WIDE];
        const Floats sums = wide ? dbias[part] : totals[part - WIDE];
        if (wide) {
            const Floats gain = gains[part];
#pragma unroll
            for (int i = 0; i < 8; i++) own.values[i] *= gain.values[i];
        }
        Eight rounded;
        rounded.set(own.values);
        both[blockIdx.x * (WIDE + NARROW) + part] = rounded;
#pragma unroll
        for (int i = 0; i < 8; i++) through += own.values[i] * sums.values[i];
    }
    through = block_sum<1>(through);
    if (!threadIdx.x) row[blockIdx.x] = -SHARE * through;
}
#endif
