// The PTX instructions that our kernels use. NVRTC has no headers, and these compile much sooner.
#ifndef DEVICE_CUH
#define DEVICE_CUH

#define TEXT(...) #__VA_ARGS__
#define EXPANDED(...) TEXT(__VA_ARGS__)
#define HALF EXPANDED(HALF_TYPE)

extern __shared__ __align__(1024) char shared[];

__device__ inline unsigned shared_address(const void* p) { return __cvta_generic_to_shared(p); }

// Read anew at each use, or all that follows from it would be held in registers across a loop.
__device__ inline int thread_index() {
    int index;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
    return index;
}

__device__ inline void sync_threads(int barrier, int count) {
    asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(count) : "memory");
}

#define CLUSTER_OF(blocks) __cluster_dims__(blocks)

// The two halves of a barrier across the blocks of a cluster.
__device__ inline void arrive_in_cluster() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }
__device__ inline void await_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// To the same place in the shared memory of one of them.
__device__ inline void store_in_block(int rank, float* to, float value) {
    asm volatile("{.reg .u32 there; mapa.shared::cluster.u32 there, %0, %1;"
                 "st.shared::cluster.f32 [there], %2;}" ::"r"(shared_address(to)), "r"(rank), "f"(value)
                 : "memory");
}

// Two floats, rounded to the halves of a word.
__device__ inline unsigned pack(float low, float high) {
    unsigned word;
    asm("cvt.rn." HALF "x2.f32 %0, %2, %1;" : "=r"(word) : "f"(low), "f"(high));
    return word;
}

__device__ inline unsigned pack_relu(float low, float high) {
    unsigned word;
    asm("cvt.rn.relu." HALF "x2.f32 %0, %2, %1;" : "=r"(word) : "f"(low), "f"(high));
    return word;
}

__device__ inline float unpack(unsigned word, int half) {
    if (HALF[0] == 'b') return __uint_as_float(half ? word & 0xffff0000 : word << 16);
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((unsigned short)(word >> 16 * half)));
    return value;
}

// `wgmma` itself would truncate.
__device__ inline unsigned round_to_tf32(unsigned bits) {
    asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
    return bits;
}

// Sixteen bytes, or as many zeros, which have arrived after `await_copies`.
__device__ inline void copy_async(void* to, const void* from, bool exists = true) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
                 "l"(from), "r"(exists ? 16 : 0)
                 : "memory");
}

// After this and a barrier, the tensor cores too see what this thread has put into shared memory.
__device__ inline void publish() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

__device__ inline void await_copies() {
    asm volatile("cp.async.wait_all;" ::: "memory");
    publish();
}

__device__ inline void prefetch(const void* p) { asm volatile("prefetch.global.L2 [%0];" ::"l"(p)); }

__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void await_products() {
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
}

// Keeps the compiler from reading an accumulator before `await_products`.
template <int N>
__device__ inline void settle(float (&d)[N]) {
#pragma unroll
    for (int i = 0; i < N; i++) asm volatile("" : "+f"(d[i])::"memory");
}

// `d` [64, N] becomes or, if `adds`, gains `a` [64, 16] times `b` [16, N], across a warpgroup.
// With `TRANSPOSED`, the 16 bytes of a row in shared memory run along 64 or N, and not along 16.
// TF32 sums over 8, and cannot be transposed.
#if ELEMENT_BYTES == 4
#define OPERANDS "k8.f32.tf32.tf32"
#define LAYOUTS(TRANSPOSE)
#else
#define OPERANDS "k16.f32." HALF "." HALF
#define LAYOUTS(TRANSPOSE) ", " TRANSPOSE ", " TRANSPOSE
#endif
#define PRODUCT(N, PLACES, A, B, ADDS, TRANSPOSE, ...)                                           \
    template <bool TRANSPOSED>                                                                   \
    __device__ void product(float (&d)[N / 2], unsigned long long a, unsigned long long b,      \
                            bool adds) {                                                         \
        asm volatile("{.reg .pred p; setp.ne.b32 p, " ADDS ", 0;"                                \
                     "wgmma.mma_async.sync.aligned.m64n" #N OPERANDS                             \
                     " {" PLACES "}, " A ", " B ", p, 1, 1" LAYOUTS(TRANSPOSE) ";}"              \
                     : __VA_ARGS__                                                               \
                     : "l"(a), "l"(b), "r"(int(adds)), "n"(int(TRANSPOSED)));                    \
    }
#ifdef PRODUCTS
PRODUCTS(PRODUCT)
#endif

// As above with N of 56, `a` in registers as an accumulator lies there, and `b` transposed.
__device__ inline void add_product(float (&d)[28], const unsigned* a, unsigned long long b) {
#define FOUR(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
    asm volatile("wgmma.mma_async.sync.aligned.m64n56k16.f32." HALF "." HALF
                 " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17,"
                 " %18, %19, %20, %21, %22, %23, %24, %25, %26, %27}, {%28, %29, %30, %31}, %32,"
                 " 1, 1, 1, 1;"
                 : FOUR(0), FOUR(4), FOUR(8), FOUR(12), FOUR(16), FOUR(20), FOUR(24)
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}

#endif
