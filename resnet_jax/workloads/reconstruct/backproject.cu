// Adds filtered views to a slab of the volume: fdk.py's backproject, as a CUDA kernel.
//
// A thread owns DEEP voxels above one another. They share a detector column, a weight and a
// division in each view, and their sums stay in registers over all the views. Interpolation is in
// float32: the texture units would round its weights to 8 bits.
//
// Macros: SIZE, DEPTH (the slab is DEPTH x SIZE x SIZE), ROWS, COLUMNS (of a view, with its border
// of zeros), VIEWS, DEEP, and in voxels SOURCE_TO_AXIS, and in pixels SOURCE_TO_DETECTOR.

// Adding this leaves a float's whole part in its low bits. A conversion runs at an eighth the rate.
#define SHIFT 8388608.f

extern "C" __global__ void __launch_bounds__(256, 4) backproject(
    float* __restrict__ slab,
    const float* __restrict__ views,
    const float* __restrict__ turns,   // each view's cosine and sine
    const float* __restrict__ origin)  // the first slice's height, and the row at height 0
{
    // A warp covers 8 x 4 voxels, whose pixels lie in a few cache lines from any angle.
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const int x = blockIdx.x * 16 + warp % 2 * 8 + lane % 8;
    const int y = blockIdx.y * 16 + warp / 2 * 4 + lane / 8;
    const int z = blockIdx.z * DEEP;
    if (x >= SIZE || y >= SIZE) return;

    const float px = x - (SIZE - 1) / 2.f, py = y - (SIZE - 1) / 2.f, pz = origin[0] + z;
    // Rows are counted in fractions of the last, so that saturation keeps them in the view for free.
    const float last_row = ROWS - 2, level = (origin[1] + 1) / last_row;
    float sums[DEEP] = {};

#pragma unroll 1
    for (int view = 0; view < VIEWS; view++) {
        const float cos = turns[2 * view], sin = turns[2 * view + 1];
        const float nearness = __fdividef(1, SOURCE_TO_AXIS - px * sin + py * cos);
        const float scale = SOURCE_TO_DETECTOR * nearness;
        const float u = fminf(
            fmaxf((px * cos + py * sin) * scale + (COLUMNS - 2) / 2.f, 0.f), COLUMNS - 2);
        const int column = (int)u;
        const float weight = (SOURCE_TO_AXIS * nearness) * (SOURCE_TO_AXIS * nearness);
        const float right = weight * (u - column), left = weight - right;
        const float rise = scale * (1 / last_row), lowest = pz * rise + level;
        const unsigned first = view * ROWS * COLUMNS + column - __float_as_uint(SHIFT) * COLUMNS;

#pragma unroll
        for (int k = 0; k < DEEP; k++) {
            const float v = __saturatef(k * rise + lowest);
            const float shifted = __fmaf_rd(v, last_row, SHIFT);
            const float upper = fmaf(v, last_row, SHIFT - shifted);
            const float* pixel = views + (__float_as_uint(shifted) * COLUMNS + first);
            const float below = fmaf(left, pixel[0], right * pixel[1]);
            const float step = fmaf(left, pixel[COLUMNS], fmaf(right, pixel[COLUMNS + 1], -below));
            sums[k] += fmaf(upper, step, below);
        }
    }

#pragma unroll
    for (int k = 0; k < DEEP; k++)
        if (z + k < DEPTH) slab[((unsigned long long)(z + k) * SIZE + y) * SIZE + x] += sums[k];
}
