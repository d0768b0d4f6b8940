// The heart of attention: a block of four warps goes through a sequence's pages, 64 keys at a time.
//
// A warp has 16 queries. They are the heads that share one head of keys, for one token after another, so
// keys and values are read once for a whole group. Softmax is taken on the way, by rescaling what has
// been summed whenever a higher score turns up.
#pragma once

#include "cache.cuh"

constexpr int WARPS = 4;
constexpr int TILE_KEYS = WARPS * PAGE_TOKENS;
constexpr int QUERIES = 16;

// Lower than any score, but finite, so that the difference of two is a number.
constexpr float NO_SCORE = -1e30f;

// Consecutive tokens of one sequence. One that only fills out a bucket has none.
struct Span {
    int row;
    int tokens;
    int position;
    int table;  // Where its pages start in `tables`.
};

struct Attend {
    Cache cache;
    const float* qkv;
    const Span* spans;
    const int* tables;
    float* output;
    float* partials;
    int qkv_stride;
    int output_stride;
    int splits;
};

// The spare 16 bytes put the eight rows of a matrix into different banks.
template <int SIZE> struct alignas(16) Tile {
    u16 of[2][TILE_KEYS][SIZE + 8];
};

// Heads are filled out with zeros to `SIZE`. The warp scores `SHARE` keys of each tile.
template <int SIZE, int SHARE> struct Sweep {
    const Attend& job;
    Span span;
    int kv_head;
    int first_query;
    // A lane has a quarter of two queries, eight apart.
    Words queries[SIZE / 16];
    float sums[SIZE / 8][4];
    float highest[2];
    float totals[2];

    DEVICE int group() const { return job.cache.heads / job.cache.kv_heads; }
    DEVICE int query(int which) const { return first_query + lane() / 4 + 8 * which; }
    DEVICE int token(int which) const { return query(which) / group(); }
    DEVICE int head(int which) const { return kv_head * group() + query(which) % group(); }

    DEVICE void load_queries() {
#pragma unroll
        for (int which = 0; which < 2; which++) {
            const float* row = job.qkv + static_cast<u64>(span.row + token(which)) * job.qkv_stride +
                               head(which) * job.cache.head_size;
#pragma unroll
            for (int eight = 0; eight < SIZE / 8; eight++) {
                const int at = 8 * eight + lane() % 4 * 2;
                const bool is_there = token(which) < span.tokens && at < job.cache.head_size;
                queries[eight / 2].at[eight % 2 * 2 + which] = is_there ? pack_f16_saturated(row[at], row[at + 1]) : 0;
            }
            highest[which] = NO_SCORE;
        }
    }

    // Each warp brings one page of a tile.
    DEVICE int page_in(int tile, int keys) const {
        const int number = tile * WARPS + warp();
        return number * PAGE_TOKENS < keys ? job.tables[span.table + number] : 0;
    }

    // What follows the last key in its page may be anything, and nothing times not a number is not zero.
    DEVICE void start_page(Tile<SIZE>& memory, Side side, int page, int tile, int keys) const {
        constexpr int ROWS_AT_ONCE = LANES / (SIZE / 8);
        const int size = job.cache.head_size, first = lane() / (SIZE / 8), at = lane() % (SIZE / 8) * 8;
        const int key = warp() * PAGE_TOKENS + first, wanted = at < size ? keys - tile * TILE_KEYS - key : 0;
        const u16* from = slab(job.cache, page, kv_head, side) + first * size + least(at, size - 8);
#pragma unroll
        for (int down = 0; down < PAGE_TOKENS; down += ROWS_AT_ONCE, from += ROWS_AT_ONCE * size) {
            start_copy(&memory.of[side][key + down][at], from, down < wanted);
        }
    }

    DEVICE void score(const Tile<SIZE>& memory, int first_key, float (&scores)[SHARE / 8][4]) const {
#pragma unroll
        for (int depth = 0; depth < SIZE / 16; depth++) {
#pragma unroll
            for (int eight = 0; eight < SHARE / 8; eight += 2) {
                const int key = first_key + 8 * eight + lane() % 8 + lane() / 16 * 8;
                const Words keys = load_matrices(&memory.of[KEYS][key][16 * depth + lane() / 8 % 2 * 8]);
                mma_f16(scores[eight], queries[depth], keys.at[0], keys.at[1]);
                mma_f16(scores[eight + 1], queries[depth], keys.at[2], keys.at[3]);
            }
        }
    }

    // Makes scores into weights, for a query that sees the first `visible` of them.
    DEVICE void weigh(float (&scores)[SHARE / 8][4], int which, int visible, float scale) {
        float top = highest[which];
#pragma unroll
        for (int at = 0; at < SHARE / 4; at++) {
            float& score = scores[at / 2][2 * which + at % 2];
            score = at / 2 * 8 + lane() % 4 * 2 + at % 2 < visible ? score * scale : minus_infinity();
            top = fmaxf(top, score);
        }
        top = across_lanes<4>(top, Highest());
        const float fade = quick_exp2(highest[which] - top);
        highest[which] = top;
        totals[which] *= fade;
#pragma unroll
        for (int at = 0; at < SIZE / 4; at++) sums[at / 2][2 * which + at % 2] *= fade;
#pragma unroll
        for (int at = 0; at < SHARE / 4; at++) {
            float& score = scores[at / 2][2 * which + at % 2];
            score = quick_exp2(score - top);
            totals[which] += score;
        }
    }

    DEVICE void add_values(const Tile<SIZE>& memory, int first_key, const float (&weights)[SHARE / 8][4]) {
#pragma unroll
        for (int eight = 0; eight < SHARE / 8; eight += 2) {
            Words halves;
#pragma unroll
            for (int at = 0; at < 4; at++) {
                halves.at[at] = pack_f16(weights[eight + at / 2][at % 2 * 2], weights[eight + at / 2][at % 2 * 2 + 1]);
            }
#pragma unroll
            for (int depth = 0; depth < SIZE / 8; depth += 2) {
                const Words values = load_matrices_transposed(
                    &memory.of[VALUES][first_key + 8 * eight + lane() % 16][8 * depth + lane() / 16 * 8]);
                mma_f16(sums[depth], halves, values.at[0], values.at[1]);
                mma_f16(sums[depth + 1], halves, values.at[2], values.at[3]);
            }
        }
    }

    // Goes through the keys from the start of `tile` up to `keys`. Values arrive while keys are scored, and
    // the next keys while values are summed.
    DEVICE void run(Tile<SIZE>& memory, int tile, int keys) {
        const int first_key = warp() * SHARE % TILE_KEYS;
        const int visible[2] = {span.position + token(0) + 1, span.position + token(1) + 1};
        const float scale = LOG2_E * rsqrtf(static_cast<float>(job.cache.head_size));
        int page = page_in(tile, keys);
        start_page(memory, KEYS, page, tile, keys);
        load_queries();
        for (; tile * TILE_KEYS < keys; tile++) {
            await_copies();
            __syncthreads();  // The keys are here, and no warp still reads the last values.
            start_page(memory, VALUES, page, tile, keys);
            page = page_in(tile + 1, keys);
            float scores[SHARE / 8][4] = {};
            score(memory, first_key, scores);

            await_copies();
            __syncthreads();  // The values are here, and no warp still reads the keys.
            if ((tile + 1) * TILE_KEYS < keys) start_page(memory, KEYS, page, tile + 1, keys);
#pragma unroll
            for (int which = 0; which < 2; which++)
                weigh(scores, which, visible[which] - tile * TILE_KEYS - first_key, scale);
            add_values(memory, first_key, scores);
        }
        totals[0] = across_lanes<4>(totals[0], Sum());
        totals[1] = across_lanes<4>(totals[1], Sum());
    }
};
