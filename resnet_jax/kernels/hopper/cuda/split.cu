// Copies each of a flat buffer's vectors, in a block of its own, to where a kernel can take it.
#define PARAMETER(index, start, size) , float* vector##index
#define COPY(index, start, size)   \
    if (blockIdx.x == index)       \
        to = vector##index, from = flat + start, count = size;

extern "C" __global__ void hopper_split(const float* flat VECTORS(PARAMETER)) {
    const float* from;
    float* to;
    int count = 0;
    VECTORS(COPY)
    for (int i = threadIdx.x; i < count; i += THREADS) to[i] = from[i];
}
