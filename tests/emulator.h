// What our CUDA C kernels use of CUDA, for g++. A block's threads are coroutines, which take turns
// from one barrier to the next. The last goes first: nothing may rely on their order.
#include <pthread.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <memory>
#include <thread>
#include <vector>

#ifndef CLUSTER
#define CLUSTER 1
#endif

using std::max;
using std::min;
#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static thread_local

struct int2 { int x, y; };
struct int4 { int x, y, z, w; };
struct uint4 { unsigned x, y, z, w; };
struct float2 { float x, y; };
struct float4 { float x, y, z, w; };
static thread_local struct { int x, y, z; } threadIdx, blockIdx, gridDim;

static int2 make_int2(int x, int y) { return {x, y}; }
static unsigned atomicAdd(unsigned* to, unsigned more) { return (*to += more) - more; }
static void atomicMin(int* to, int value) { *to = min(*to, value); }
static int __popc(unsigned x) { return __builtin_popcount(x); }
static double __dmul_rn(double x, double y) { return x * y; }
static float __fdividef(float x, float y) { return x / y; }
static float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }
static unsigned __float_as_uint(float x) { unsigned bits; memcpy(&bits, &x, 4); return bits; }
static float __uint_as_float(unsigned bits) { float x; memcpy(&x, &bits, 4); return x; }
static float rsqrtf(float x) { return 1 / sqrtf(x); }
static unsigned __funnelshift_l(unsigned low, unsigned high, unsigned by) {
    return ((unsigned long long)high << 32 | low) << by % 32 >> 32;
}
static float __fmaf_rd(float a, float b, float c) {
    const long double exact = (long double)a * b + c;
    return (float)exact > exact ? nextafterf(exact, -INFINITY) : exact;
}

namespace emulator {
constexpr int STACK = 1 << 15;
struct Thread { ucontext_t start; void* resume[5]; bool done; char stack[STACK]; };
static thread_local std::unique_ptr<Thread[]> threads;
static thread_local void *scheduler[5], *kernel, ***arguments;
struct Barrier { int waiting, round, votes[2]; };
static thread_local Barrier barriers[16 + 32];  // those with a number, and then each warp's
static thread_local int thread_count, arrivals;
static pthread_barrier_t cluster;

// swapcontext would make a system call at each turn.
__attribute__((noinline)) static void jump(void** to) { __builtin_longjmp(to, 1); }
__attribute__((noinline)) static void leave(void** from, void** to) {
    if (!__builtin_setjmp(from)) jump(to);
}
static void wait() { leave(threads[threadIdx.x].resume, scheduler); }

static void run_thread() {
    for (;;) {
        wait();
        void*** p = arguments;
        ((void (*)(...))kernel)(ARGUMENTS);
        threads[threadIdx.x].done = true;
    }
}

__attribute__((noinline)) static void start(Thread& thread) {
    getcontext(&thread.start);
    thread.start.uc_stack = {thread.stack, 0, STACK};
    makecontext(&thread.start, run_thread, 0);
    if (!__builtin_setjmp(scheduler)) setcontext(&thread.start);
}

// False if the threads that are left all wait for others.
static bool run_block(int count) {
    for (int i = 0; i < count; i++) threads[i].done = false;
    for (Barrier& barrier : barriers) barrier = {};
    for (int done = 0; done < count;) {
        const int before = arrivals + done;
        for (threadIdx.x = count; threadIdx.x--;) {
            if (threads[threadIdx.x].done) continue;
            leave(scheduler, threads[threadIdx.x].resume);
            done += threads[threadIdx.x].done;
        }
        if (arrivals + done == before) return false;
    }
    return true;
}

// Whether any of the `count` threads voted.
static int meet(Barrier& barrier, int count, int vote = 0) {
    const int round = barrier.round;
    arrivals++, barrier.votes[round % 2] |= vote;
    if (++barrier.waiting == count) barrier.waiting = barrier.votes[++barrier.round % 2] = 0;
    while (barrier.round == round) wait();
    return barrier.votes[round % 2];
}

// The values of all 32 lanes, which hold until the warp's next exchange but one.
template <class T>
static const T* exchange(T value) {
    static thread_local T posted[2][1024];
    Barrier& warp = barriers[16 + threadIdx.x / 32];
    T* own = posted[warp.round % 2] + threadIdx.x / 32 * 32;
    own[threadIdx.x % 32] = value;
    meet(warp, 32);
    return own;
}
}  // namespace emulator

static int __syncthreads_or(int vote) {
    return emulator::meet(emulator::barriers[0], emulator::thread_count, vote);
}
static void __syncthreads() { __syncthreads_or(0); }
template <class T>
static T __shfl_sync(unsigned, T value, int lane) { return emulator::exchange(value)[lane]; }
template <class T>
static T __shfl_xor_sync(unsigned mask, T value, int bits) {
    return __shfl_sync(mask, value, threadIdx.x % 32 ^ bits);
}
static unsigned __shfl_up_sync(unsigned mask, unsigned value, int by) {
    const int lane = threadIdx.x % 32;
    return __shfl_sync(mask, value, lane < by ? lane : lane - by);
}

#ifdef HALF_TYPE
#include "emulator_hopper.h"
#endif

static bool run_blocks(int rank, void* kernel, int x, int y, int z, int threads, void*** arguments) {
    emulator::kernel = kernel, emulator::arguments = arguments, gridDim = {x, y, z};
    emulator::thread_count = threads;
    emulator::threads.reset(new emulator::Thread[threads]);
    for (threadIdx.x = threads; threadIdx.x--;) emulator::start(emulator::threads[threadIdx.x]);
    for (blockIdx.z = z; blockIdx.z--;)
        for (blockIdx.y = y; blockIdx.y--;)
            for (blockIdx.x = x - 1 - rank; blockIdx.x >= 0; blockIdx.x -= CLUSTER)
                if (!emulator::run_block(threads)) return false;
    return true;
}

extern "C" int launch(void* kernel, int x, int y, int z, int threads, void*** arguments) {
    if (CLUSTER > 1) pthread_barrier_init(&emulator::cluster, nullptr, CLUSTER);
    std::vector<std::thread> others;
    for (int rank = 1; rank < CLUSTER; rank++)
        others.emplace_back(run_blocks, rank, kernel, x, y, z, threads, arguments);
    const bool ended = run_blocks(0, kernel, x, y, z, threads, arguments);
    for (std::thread& other : others) other.join();
    return !ended;
}
