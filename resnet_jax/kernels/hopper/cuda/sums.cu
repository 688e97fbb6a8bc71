// Sums down the columns of a tall matrix of any width. A thread keeps to one chunk of the channels.
//
// All blocks move upwards together, since the kernel before has left the last rows in the L2 cache.
#include "chunks.cuh"

constexpr int CHUNKS = CHANNELS / VALUES, LANES = THREADS / ACROSS, PARTS = BLOCKS / (CHUNKS / ACROSS);
constexpr int DEPTH = 4;  // rows that a thread has on their way

class Columns {
    const int lane = threadIdx.x / ACROSS, part = blockIdx.x / (CHUNKS / ACROSS);
    const int left = blockIdx.x % (CHUNKS / ACROSS) * ACROSS;

  public:
    const int chunk = left + threadIdx.x % ACROSS;
    float sums[TERMS][VALUES] = {};

    // `visit` gets the chunks of `a` and `b`, and their index.
    template <class Visit>
    __device__ void each(const Chunk* a, const Chunk* b, Visit visit) const {
        for (int last = ROWS - 1 - part * DEPTH * LANES - lane; last >= 0; last -= PARTS * DEPTH * LANES) {
            const auto index = [&](int i) { return max(last - i * LANES, 0) * CHUNKS + chunk; };
            Chunk first[DEPTH], second[DEPTH];
            EACH(i, DEPTH) first[i] = a[index(i)], second[i] = b[index(i)];
            EACH(i, DEPTH) if (last >= i * LANES) visit(first[i], second[i], index(i));
        }
    }

    // The block's, into [part][term][channel].
    __device__ void write(float* to) const {
        constexpr int WIDE = ACROSS * VALUES;
        EACH(term, TERMS) EACH(c, VALUES) ((float*)shared)[(term * THREADS + threadIdx.x) * VALUES + c] = sums[term][c];
        __syncthreads();
        for (int i = threadIdx.x; i < TERMS * WIDE; i += THREADS) {
            float total = 0;
            EACH(other, LANES) total += ((float*)shared)[(i / WIDE * LANES + other) * WIDE + i % WIDE];
            to[(part * TERMS + i / WIDE) * CHANNELS + left * VALUES + i % WIDE] = total;
        }
    }
};

#ifdef HOPPER_MOMENTS
extern "C" __global__ void __launch_bounds__(THREADS, 2) hopper_moments(const Chunk* x, float* sums) {
    Columns own;
    own.each(x, x, [&](const Chunk& x, const Chunk&, int) {
        EACH(c, VALUES) own.sums[0][c] += x[c], own.sums[1][c] += x[c] * x[c];
    });
    own.write(sums);
}
#endif

#ifdef HOPPER_NORM_SUMS
// `vectors` are the mean, gain and bias.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
hopper_norm_sums(const Chunk* dy, const Chunk* x, const Vector* vectors, float* sums) {
    Columns own;
    const Vector mean = vectors[own.chunk], gain = vectors[CHUNKS + own.chunk], bias = vectors[2 * CHUNKS + own.chunk];
    own.each(dy, x, [&](const Chunk& dy, const Chunk& x, int) {
        EACH(c, VALUES) {
            const float deviation = x[c] - mean[c], gated = deviation * gain[c] + bias[c] > 0 ? dy[c] : 0;
            own.sums[0][c] += gated * deviation, own.sums[1][c] += gated;
        }
    });
    own.write(sums);
}
#endif

#ifdef HOPPER_RELU_BACK
extern "C" __global__ void __launch_bounds__(THREADS, 2)
hopper_relu_back(const Chunk* dy, const Chunk* y, Chunk* dx, float* sums) {
    Columns own;
    own.each(dy, y, [&](const Chunk& dy, const Chunk& y, int index) {
        float gated[VALUES];
        EACH(c, VALUES) own.sums[0][c] += gated[c] = y[c] != 0 ? dy[c] : 0;
        dx[index] = Chunk::of(gated);
    });
    own.write(sums);
}
#endif
