// Between two bottlenecks of the first stage: a product that makes 64 whole rows of the wide tensor
// or of its gradient, and all the products that read them, while they are in shared memory.
//
// Each of four warpgroups has a quarter of the columns. A panel is a swizzled 64 columns of a matrix.
#include "common.cuh"

constexpr int WIDE = 4, TILE = 64, TILES = divide_up(ROWS, TILE);
constexpr int ROW = CHUNKS * CHUNK, PANEL = TILE * ROW;
constexpr int NEXT_WEIGHTS = DEPTH * WIDE * PANEL, STAGES = NEXT_WEIGHTS + NEXT_PANELS * WIDE * PANEL;

__device__ inline char* chunk_of(char* panel, int row, int chunk) {
    return panel + row * ROW + (chunk ^ row) % CHUNKS * CHUNK;
}

// `HEIGHT` rows of `PANELS` panels. `source` gives each one's row in the matrix, or -1 for zeros.
template <int PANELS, int HEIGHT = TILE, class Source>
__device__ void load(char* to, const uint4* from, Source source) {
    constexpr unsigned ACROSS = PANELS * CHUNKS;
    EACH(i, HEIGHT * ACROSS / THREADS) {
        const unsigned thread = thread_index(), chunk = thread % ACROSS;
        const int row = i * (THREADS / ACROSS) + thread / ACROSS, there = source(row);
        char* panel = to + chunk / CHUNKS * HEIGHT * ROW;
        copy_async(chunk_of(panel, row, chunk), from + max(there, 0) * ACROSS + chunk, there >= 0);
    }
}

struct Tile {
    static constexpr int WORDS = 2 * WIDE, BYTES = (WIDE + DEPTH + LEFTS) * PANEL + WORDS * TILE * 4;
    static_assert(STAGES + 2 * BYTES == SHARED_BYTES, "see junction.py");
    const int top;
    char *const wide, *const factors, *const lefts;
    unsigned* const mask;
    __device__ Tile(int number, int stage)
        : top(number * TILE), wide(shared + STAGES + stage * BYTES), factors(wide + WIDE * PANEL),
          lefts(factors + DEPTH * PANEL), mask((unsigned*)(lefts + LEFTS * PANEL)) {}

    __device__ int operator()(int row) const { return ROWS % TILE && top + row >= ROWS ? -1 : top + row; }
};

// Element 4i + 2h + p of a thread's accumulator is in row `row` + 8h, and column 8i + 2 quad + p.
struct Own {
    const int group = __shfl_sync(~0u, threadIdx.x / WARPGROUP, 0);
    const int quad = threadIdx.x % 4, row = threadIdx.x % WARPGROUP / 32 * 16 + threadIdx.x % 32 / 4;

    // For each tile, `finish` takes each pair of the first product, with the addend's, to a word of
    // the tile. `before` runs once the tile is there, and `after` once it is complete.
    template <class Fetch, class Before, class Finish, class After>
    __device__ void run(const uint4* weights, const uint4* next_weights, Fetch fetch, Before before,
                        Finish finish, After after) const {
        const auto at = [](int n, int stage) { return Tile(UPWARDS ? TILES - 1 - n : n, stage); };
        load<DEPTH, WIDE * TILE>(shared, weights, [](int row) { return row; });
        // In the order that gives a thread neighbouring columns, which it can store as they are.
        load<WIDE, NEXT_PANELS * TILE>(shared + NEXT_WEIGHTS, next_weights, [](int row) {
            return row / TILE * TILE + row % 8 / 2 * 16 + row % TILE / 8 * 2 + row % 2;
        });
        fetch(at(blockIdx.x, 0));
        for (int n = blockIdx.x, stage = 0; n < TILES; n += BLOCKS, stage ^= 1) {
            const Tile tile = at(n, stage);
            float x[32];
            await_copies();
            __syncthreads();
            begin_products();
            multiply<DEPTH, WIDE>(x, tile.factors, shared);
            if (n + BLOCKS < TILES) fetch(at(n + BLOCKS, stage ^ 1));
            before(tile);
            await_products();
            settle(x);
            EACH(i, 16) {
                unsigned& word = ((unsigned*)chunk_of(tile.wide + group * PANEL, row + i % 2 * 8, i / 2))[quad];
                if (ADDEND) x[2 * i] += unpack(word, 0), x[2 * i + 1] += unpack(word, 1);
                word = finish(i % 2, i / 2 * 8, x[2 * i], x[2 * i + 1]);
            }
            publish();
            __syncthreads();
            after(tile);
        }
        __syncthreads();
    }

    // Over `PANELS` of `left`, with this warpgroup's 64 of the `ACROSS` x 64 columns of `right`.
    template <int PANELS, int ACROSS>
    __device__ void multiply(float (&d)[32], const char* left, const char* right) const {
        const Operand a(left, 0, 8 * ROW, true), b(right + group * PANEL, 0, 8 * ROW, true);
        EACH(step, 4 * PANELS) {
            const int along = step % 4 * 2 * CHUNK, panel = step / 4 * PANEL;
            product<false>(d, a.at(panel + along), b.at(panel * ACROSS + along), step);
        }
    }

    // The first warpgroups each make a panel of the product that follows, and `keep` its chunks.
    template <class Keep>
    __device__ void follow(const Tile& tile, Keep keep) const {
        if (group >= NEXT_PANELS) return;
        float d[32];
        begin_products();
        multiply<WIDE, NEXT_PANELS>(d, tile.wide, shared + NEXT_WEIGHTS);
        await_products();
        settle(d);
        EACH(i, 4) {
            const auto two = [&](int j) { return pack(d[i % 2 * 16 + 4 * j + i / 2 * 2], d[i % 2 * 16 + 4 * j + i / 2 * 2 + 1]); };
            if (const int there = tile(row + i / 2 * 8); there >= 0) keep(there, i % 2, uint4{two(0), two(1), two(2), two(3)});
        }
    }

    // The last two warpgroups go through the tile's chunks, each thread in the same columns.
    template <class Visit>
    __device__ void each_chunk(const Tile& tile, Visit visit) const {
        constexpr unsigned ACROSS = WIDE * CHUNKS, TEAM = 2 * WARPGROUP;
        if (group < 2) return;
        EACH(i, TILE * ACROSS / TEAM) {
            const unsigned thread = thread_index() % TEAM, chunk = thread % ACROSS;
            const int row = i * (TEAM / ACROSS) + thread / ACROSS;
            const uint4 value = *(uint4*)chunk_of(tile.wide + chunk / CHUNKS * PANEL, row, chunk);
            if (tile(row) >= 0) visit(tile(row) * ACROSS + chunk, value);
        }
    }
};

// The block's part of `to`, from `PARTS` rows of `COUNT` in shared memory.
template <int PARTS, int COUNT>
__device__ void add_up(float* to) {
    __syncthreads();
    if (threadIdx.x >= COUNT) return;
    float total = 0;
    for (int part = 0; part < PARTS; part++) total += ((float*)shared)[part * COUNT + threadIdx.x];
    to[blockIdx.x * COUNT + threadIdx.x] = total;
}

#ifdef HOPPER_WGMMA_JUNCTION
// `second` is the shortcut, or else the input of its projection.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
hopper_wgmma_junction(const uint4* first, const uint4* second, const uint4* weights, const float2* biases,
                      const uint4* next_weights, uint4* wide, unsigned* mask, uint4* narrow,
                      float* all_sums) {
    const Own own;
    float sums[2][16] = {};
    unsigned bits[4];
    float2 bias[8];
    EACH(i, 8) bias[i] = biases[own.group * 32 + 4 * i + own.quad];
    const auto fetch = [&](const Tile& tile) {
        load<1>(tile.factors, first, tile);
        load<ADDEND ? WIDE : 1>(ADDEND ? tile.wide : tile.factors + PANEL, second, tile);
    };
    const auto before = [&](const Tile&) { EACH(i, 4) bits[i] = 0; };
    const auto finish = [&](int half, int column, float left, float right) {
        const unsigned word = pack_relu(left + bias[column / 8].x, right + bias[column / 8].y);
        bits[column / 32 * 2 + half] |= (bool(word & 0x7fff) + 2u * bool(word & 0x7fff0000)) << column % 32;
        return word;
    };
    own.run(weights, next_weights, fetch, before, finish, [&](const Tile& tile) {
        own.each_chunk(tile, [&](int index, const uint4& value) { wide[index] = value; });
        own.follow(tile, [&](int row, int second, const uint4& value) {
            narrow[(row * NEXT_PANELS + own.group) * CHUNKS + 2 * own.quad + second] = value;
            EACH(c, 8) {
                const float y = channel(value, c);
                sums[0][8 * second + c] += y, sums[1][8 * second + c] += y * y;
            }
        });
        EACH(i, 4) {
            bits[i] <<= 2 * own.quad;
            for (int other = 1; other < 4; other *= 2) bits[i] |= __shfl_xor_sync(~0u, bits[i], other);
        }
        const int row = tile(own.row + own.quad % 2 * 8);
        const unsigned low = own.quad % 2 ? bits[1] : bits[0], high = own.quad % 2 ? bits[3] : bits[2];
        if (row >= 0) mask[(2 * own.group + own.quad / 2) * ROWS + row] = own.quad < 2 ? low : high;
    });
    constexpr int WIDTH = NEXT_PANELS * TILE;
    float* part = (float*)shared + threadIdx.x % WARPGROUP / 4 * 2 * WIDTH + own.group * TILE + 16 * own.quad;
    if (own.group < NEXT_PANELS) EACH(term, 2) EACH(c, 16) part[term * WIDTH + c] = sums[term][c];
    add_up<WARPGROUP / 4, 2 * WIDTH>(all_sums);
}
#endif

#ifdef HOPPER_WGMMA_JUNCTION_BACK
// `dwide` has only every second pixel of every second line, if LINE is their width. With two LEFTS,
// nothing else needs the masked gradient: `second` is the projection's input, and `last` its product.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
hopper_wgmma_junction_back(const uint4* dnarrow, const uint4* weights, const uint4* dwide, const uint4* mask,
                           const uint4* next_weights, const uint4* first, const uint4* second,
                           float* all_sums, float2* outers, uint4* direct, uint4* last) {
    const Own own;
    float sums[8] = {}, outer[LEFTS][32] = {};
    unsigned bits[4];
    const auto fetch = [&](const Tile& tile) {
        load<DEPTH>(tile.factors, dnarrow, tile);
        load<WIDE>(tile.wide, dwide, [&](int row) {
            if (!LINE || tile(row) < 0) return tile(row);
            const int line = unsigned(tile(row)) / max(LINE, 1), pixel = tile(row) - line * LINE;
            return (line | pixel) & 1 ? -1 : line / 2 * (LINE / 2) + pixel / 2;
        });
        EACH(left, LEFTS) load<1>(tile.lefts + left * PANEL, left ? second : first, tile);
        const int thread = thread_index(), row = tile(thread % 16 * 4);
        if (thread < tile.WORDS * 16)
            copy_async(tile.mask + 4 * thread, mask + (thread / 16 * ROWS + max(row, 0)) / 4, row >= 0);
    };
    const auto before = [&](const Tile& tile) {
        EACH(i, 4) bits[i] = tile.mask[(2 * own.group + i / 2) * TILE + own.row + i % 2 * 8] >> 2 * own.quad;
    };
    const auto finish = [&](int half, int column, float left, float right) {
        const unsigned kept = bits[column / 32 * 2 + half] >> column % 32;
        return pack(kept & 1 ? left : 0, kept & 2 ? right : 0);
    };
    own.run(weights, next_weights, fetch, before, finish, [&](const Tile& tile) {
        const Operand a(tile.lefts, 0, 8 * ROW, true), b(tile.wide + own.group * PANEL, 0, 8 * ROW, true);
        own.follow(tile, [&](int row, int second, const uint4& value) {
            (own.group ? last : direct)[row * CHUNKS + 2 * own.quad + second] = value;
        });
        begin_products();
        EACH(left, LEFTS) EACH(step, 4)
            product<true>(outer[left], a.at(left * PANEL + step * 16 * ROW), b.at(step * 16 * ROW), true);
        own.each_chunk(tile, [&](int index, const uint4& value) {
            if (LEFTS == 1) last[index] = value;
            EACH(c, 8) sums[c] += channel(value, c);
        });
        await_products();
        EACH(left, LEFTS) settle(outer[left]);
    });
    EACH(left, LEFTS) EACH(i, 16) {
        const int row = (blockIdx.x * LEFTS + left) * TILE + own.row + i % 2 * 8;
        outers[(row * WIDE + own.group) * 32 + i / 2 * 4 + own.quad] = {outer[left][2 * i], outer[left][2 * i + 1]};
    }
    EACH(c, 8) ((float*)shared)[threadIdx.x * 8 + c] = sums[c];
    add_up<THREADS / (WIDE * CHUNKS), WIDE * TILE>(all_sums);
}
#endif
