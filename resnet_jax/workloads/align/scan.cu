// The best end of an alignment on each diagonal, where that is a site's: scan.py's best_ends.
//
// A thread takes one microRNA along one segment of the joined UTRs, a column at a time, with the
// whole column in registers. Threads share nothing, and all do the same amount of work. A cell
// takes six integer instructions on Hopper, which adds and takes a maximum in one.
//
// Macros: LENGTH (of the microRNAs), QUERIES, SEGMENTS, SEGMENT, OVERLAP, CAPACITY, and scan.py's
// packed constants.

#define IN_SEED(position) ((position) >= SEED_FIRST && (position) <= SEED_LAST)

extern "C" __global__ void __launch_bounds__(128) scan(
    unsigned* __restrict__ count,
    int2* __restrict__ ends,                    // [CAPACITY] of (key, alignment), in any order
    const int4* __restrict__ profiles,          // [QUERIES][8][6 codes], four positions in each
    const unsigned char* __restrict__ columns)  // [OVERLAP + SEGMENT + 1][SEGMENTS] codes
{
    const int thread = blockIdx.x * 128 + threadIdx.x;
    const int query = thread / SEGMENTS, segment = thread % SEGMENTS;
    if (query >= QUERIES) return;
    profiles += query * 8 * 6;
    columns += segment;

    // By position. No alignment that ends above the seed's last position can be a site.
    int best[LENGTH + 1] = {}, utr_unpaired[LENGTH + 1] = {}, diagonals[SEED_LAST + 1] = {};
    int next = *columns;

#pragma unroll 2
    for (int column = -OVERLAP; column < SEGMENT; column++) {
        const int code = next;
        next = *(columns += SEGMENTS);
        // No gap reaches across a separator.
        const int extend = code == SEPARATOR ? NONE : UTR_EXTEND;
        const int seed_extend = code == SEPARATOR ? NONE : SEED_UTR_EXTEND;
        int before = 0, paired = 0, mirna_unpaired = NONE, diagonal = 0;
        int4 four;

#pragma unroll
        for (int position = LENGTH; position >= 1; position--) {
            const int slot = (position - 1) % 4;
            if (slot == 3 || position == LENGTH) four = profiles[(position - 1) / 4 * 6 + code];
            const int score = slot == 0 ? four.x : slot == 1 ? four.y : slot == 2 ? four.z : four.w;

            const bool in_seed = IN_SEED(position), no_gap = in_seed || position == LENGTH;
            if (position == 1 || position == LENGTH - 1) mirna_unpaired = paired + MIRNA_OPEN;
            else if (!no_gap) mirna_unpaired = max(mirna_unpaired + MIRNA_EXTEND, paired + MIRNA_OPEN);
            paired = max(before + score, 0);
            const int end = no_gap ? paired : max(paired, mirna_unpaired);

            before = best[position];
            best[position] = max(end, utr_unpaired[position]);
            utr_unpaired[position] = max(utr_unpaired[position] + (in_seed ? seed_extend : extend),
                                         paired + (in_seed ? SEED_UTR_OPEN : UTR_OPEN));
            if (position < SEED_LAST) {
                const int earlier = diagonals[position];
                diagonals[position] = max(end - position, diagonal);
                diagonal = earlier;
            }
        }

        if (diagonals[1] > BELOW_THRESHOLD && column >= 0) {
            const unsigned index = atomicAdd(count, 1u);
            const int key = (query << COLUMN_BITS) + segment * SEGMENT + column;
            if (index < CAPACITY) ends[index] = make_int2(key, diagonals[1]);
        }
    }
}
