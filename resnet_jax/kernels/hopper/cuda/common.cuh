// What the convolutions share: 64 channels, and how `wgmma` sees them.
#include "device.cuh"
#include "loops.cuh"

constexpr int CHANNELS = 64;
constexpr int CHUNK = 16;  // bytes: what one thread moves, and one row of a core matrix
constexpr int CHUNKS = 8;  // of a pixel
constexpr int WARPGROUP = 128;
constexpr int CORE = 8 * CHUNK;  // a core matrix is eight such rows, side by side in memory

__device__ constexpr int divide_up(int a, int b) { return (a + b - 1) / b; }

// An operand in shared memory. The strides are those from one core matrix to the next, along the
// summed axis and across it. Without a swizzle, it may start at any chunk.
struct Operand {
    unsigned long long descriptor;
    __device__ Operand(const void* start, unsigned long long along, unsigned long long across,
                       unsigned long long swizzled = false)
        : descriptor(shared_address(start) >> 4 | along >> 4 << 16 | across >> 4 << 32 | swizzled << 62) {}
    __device__ unsigned long long at(int bytes) const { return descriptor + (bytes >> 4); }
};

// Weights come from `launching.for_tensor_cores`, 16 of the summed axis to a step.
constexpr int WEIGHT_STEP = 2 * CHANNELS * CHUNK;
__device__ inline Operand weights_at(const void* start) { return {start, CHANNELS * CHUNK, CORE}; }

// Element 4i + 2c + p of a thread's accumulator is channel 2 pair + c, in column 8i + 2 quad + p.
struct Fragment {
    int pair, quad;
    __device__ Fragment() : pair(thread_index() % WARPGROUP / 4), quad(thread_index() % 4) {}
};

__device__ inline float channel(const uint4& x, int c) {
    return unpack(c < 2 ? x.x : c < 4 ? x.y : c < 6 ? x.z : x.w, c % 2);
}

__device__ inline void copy_block(void* to, const uint4* from, int bytes) {
    for (int i = threadIdx.x; i < bytes / CHUNK; i += THREADS) copy_async((uint4*)to + i, from + i);
}
