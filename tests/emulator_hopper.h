// Takes the place of `device.cuh`. What is asynchronous on a card happens as late as it may, and
// a copy's target is NaN until then, so a missing wait shows. `wgmma` follows the PTX manual.
#define DEVICE_CUH
#define TEXT(x) #x
#define EXPANDED(x) TEXT(x)

alignas(128) static thread_local char shared[SHARED_BYTES + 1];

static unsigned shared_address(const void* p) { return (const char*)p - shared; }
static int thread_index() { return threadIdx.x; }
static void sync_threads(int id, int count) { emulator::meet(emulator::barriers[id], count); }

namespace emulator {
constexpr bool BRAIN = EXPANDED(HALF_TYPE)[0] == 'b';

static unsigned short narrow(float x) {
    const unsigned bits = __float_as_uint(x);
    if (BRAIN) return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    const int exponent = x ? max(ilogbf(x), -14) : -14;
    const long steps = lrintf(ldexpf(fabsf(x), 10 - exponent)) + (exponent + 14) * 1024L;
    return (bits >> 16 & 0x8000) | (x != x ? 0x7fff : min(steps, 0x7c00L));
}

static float wide(unsigned short x) {
    if (BRAIN) return __uint_as_float(x << 16);
    // By way of no subnormal float, which XLA's threads take for zero.
    const float size = x & 0x7c00 ? __uint_as_float((x & 0x7fff) << 13) * 0x1p112f : (x & 0x3ff) * 0x1p-24f;
    return (x & 0x7c00) == 0x7c00 ? NAN : x & 0x8000 ? -size : size;
}

struct Copy { void* to; uint4 chunk; };
struct Product { float* d; int n; bool transposed, adds, held; unsigned long long a, b; float rows[2][16]; };
static thread_local std::vector<Copy> copies[THREADS];
static thread_local std::vector<Product> products[THREADS];

// `k` is along the summed axis, and `i` along the other. The swizzle is that of 128 bytes.
static float element(unsigned long long descriptor, bool transposed, int i, int k) {
    const auto field = [&](int bit) { return int(descriptor >> bit & 0x3fff) << 4; };
    if (ELEMENT_BYTES == 4) {  // eight deep, and the tensor cores drop 13 bits
        if (k >= 8) return 0;
        const int at = field(0) + k / 4 * field(16) + i / 8 * field(32) + i % 8 * 16 + k % 4 * 4;
        return at < SHARED_BYTES ? __uint_as_float(*(unsigned*)(shared + at) & ~0x1fff) : NAN;
    }
    const int row = transposed ? k : i, place = transposed ? i : k;
    int address = field(0) + k / 8 * field(16) + i / 8 * field(32) + row % 8 * 16 + place % 8 * 2;
    if (descriptor >> 62) {
        address = field(0) + row / 8 * field(32) + place / 64 * field(16) + row % 8 * 128 + place % 64 * 2;
        address ^= address >> 3 & 0x70;
    }
    return address < SHARED_BYTES ? wide(*(unsigned short*)(shared + address)) : NAN;
}
}  // namespace emulator

// The blocks of a cluster each have a thread of the system.
namespace emulator {
static char* memories[CLUSTER];
}
#define CLUSTER_OF(blocks)
static void arrive_in_cluster() { emulator::memories[blockIdx.x % CLUSTER] = shared; }
static void await_cluster() {
    __syncthreads();
    if (!threadIdx.x) pthread_barrier_wait(&emulator::cluster);
    __syncthreads();
}
static void store_in_block(int rank, float* to, float value) {
    *(float*)(emulator::memories[rank] + shared_address(to)) = value;
}

static unsigned pack(float low, float high) { return emulator::narrow(low) | emulator::narrow(high) << 16; }
static unsigned pack_relu(float low, float high) { return pack(low < 0 ? 0 : low, high < 0 ? 0 : high); }
static unsigned round_to_tf32(unsigned bits) { return (bits + 0xfff + (bits >> 13 & 1)) & ~0x1fff; }
static float unpack(unsigned word, int half) { return emulator::wide(word >> 16 * half); }

static void copy_async(void* to, const void* from, bool exists = true) {
    if (shared_address(to) % 16 || shared_address(to) >= SHARED_BYTES) abort();
    emulator::copies[threadIdx.x].push_back({to, exists ? *(const uint4*)from : uint4{}});
    memset(to, 255, 16);
}

static void await_copies() {
    for (const auto& copy : emulator::copies[threadIdx.x]) *(uint4*)copy.to = copy.chunk;
    emulator::copies[threadIdx.x].clear();
}

static void publish() {}
static void prefetch(const void*) {}
static void begin_products() {}
template <int N>
static void settle(float (&)[N]) {}

template <bool TRANSPOSED, int N>
static void product(float (&d)[N], unsigned long long a, unsigned long long b, bool adds) {
    emulator::products[threadIdx.x].push_back({d, N, TRANSPOSED, adds, false, a, b});
}

static void add_product(float (&d)[28], const unsigned* a, unsigned long long b) {
    const uint4* quad = emulator::exchange(uint4{a[0], a[1], a[2], a[3]}) + threadIdx.x % 32 / 4 * 4;
    emulator::Product product{d, 28, true, true, true, 0, b};
    for (int row = 0; row < 2; row++)
        for (int k = 0; k < 16; k++)
            product.rows[row][k] = unpack((&quad[k % 8 / 2].x)[k / 8 * 2 + row], k % 2);
    emulator::products[threadIdx.x].push_back(product);
}

static void await_products() {
    const int top = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4, left = threadIdx.x % 4 * 2;
    for (auto& p : emulator::products[threadIdx.x]) {
        for (int i = 0; i < 32 && !p.held; i++)
            p.rows[i / 16][i % 16] = emulator::element(p.a, p.transposed, top + i / 16 * 8, i % 16);
        for (int i = 0; i < p.n; i++) {
            if (!p.adds) p.d[i] = 0;
            for (int k = 0; k < 16; k++)
                p.d[i] += p.rows[i / 2 % 2][k] * emulator::element(p.b, p.transposed, i / 4 * 8 + left + i % 2, k);
        }
    }
    emulator::products[threadIdx.x].clear();
}
