// Sixteen bytes of neighbouring channels, which is what a thread best moves at once.
#include "device.cuh"
#include "loops.cuh"

constexpr int VALUES = 16 / ELEMENT_BYTES;

struct alignas(16) Chunk {
    unsigned words[4];
    __device__ float operator[](int c) const {
        return ELEMENT_BYTES == 2 ? unpack(words[c / 2], c % 2) : __uint_as_float(words[c]);
    }
    __device__ static Chunk of(const float (&v)[VALUES]) {
        Chunk chunk;
        EACH(i, 4) chunk.words[i] = ELEMENT_BYTES == 2 ? pack(v[2 * i], v[2 * i + 1]) : __float_as_uint(v[i]);
        return chunk;
    }
};

// A float for each of them.
struct alignas(16) Vector {
    float values[VALUES];
    __device__ float operator[](int c) const { return values[c]; }
};
