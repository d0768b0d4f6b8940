// Attention for a prompt, tiled over its queries; and for single tokens, split over their keys.
#include "sweep.cuh"

// Each warp has its own queries, and scores every key. The grid is spans by heads of keys by 64 queries.
template <int SIZE> DEVICE void tiled(const Attend& job) {
    join_earlier_kernels();
    const int first = blockIdx.z * WARPS * QUERIES;
    Sweep<SIZE, TILE_KEYS> sweep = {
        job, job.spans[blockIdx.x], static_cast<int>(blockIdx.y), first + warp() * QUERIES, {}, {}, {}, {}};
    const Span span = sweep.span;
    if (first / sweep.group() >= span.tokens) return;
    const int tokens = least(divide_up(first + WARPS * QUERIES, sweep.group()), span.tokens);
    sweep.run(shared_memory<Tile<SIZE>>(), 0, span.position + tokens);

#pragma unroll
    for (int which = 0; which < 2; which++) {
        if (sweep.token(which) >= span.tokens) continue;
        float* row = job.output + static_cast<u64>(span.row + sweep.token(which)) * job.output_stride +
                     sweep.head(which) * job.cache.head_size;
        const float scale = 1.0f / sweep.totals[which];
#pragma unroll
        for (int at = 0; at < SIZE / 4; at++) {
            const int column = at / 2 * 8 + lane() % 4 * 2 + at % 2;
            if (column < job.cache.head_size) row[column] = sweep.sums[at / 2][2 * which + at % 2] * scale;
        }
    }
}

// The grid of a graph is fixed, so it is the kernel that works out how many splits a token's length fills.
DEVICE int keys_per_split(const Attend& job, const Span& span) {
    return divide_up(span.position + 1, job.splits * TILE_KEYS) * TILE_KEYS;
}

// A partial is a head's sums, then its highest score, then the total of its weights.
DEVICE float* partial(const Attend& job, int head, int split) {
    return job.partials +
           ((static_cast<u64>(blockIdx.x) * job.cache.heads + head) * job.splits + split) * (job.cache.head_size + 2);
}

template <int SIZE> union SplitMemory {
    Tile<SIZE> tile;
    float partials[WARPS][QUERIES][SIZE + 2];
};

// All warps have the same queries, and each a page of every tile. Spans have one token. The grid is spans
// by heads of keys (and 16 queries) by splits.
template <int SIZE> DEVICE void split(const Attend& job) {
    join_earlier_kernels();
    const int kv_head = blockIdx.y % job.cache.kv_heads, first = blockIdx.y / job.cache.kv_heads * QUERIES;
    Sweep<SIZE, PAGE_TOKENS> sweep = {job, job.spans[blockIdx.x], kv_head, first, {}, {}, {}, {}};
    const int length = keys_per_split(job, sweep.span), start = blockIdx.z * length;
    if (sweep.span.tokens == 0 || start > sweep.span.position) return;
    auto& memory = shared_memory<SplitMemory<SIZE>>();
    sweep.run(memory.tile, start / TILE_KEYS, least(start + length, sweep.span.position + 1));

    __syncthreads();  // No warp still reads the tile.
#pragma unroll
    for (int which = 0; which < 2; which++) {
        if (sweep.token(which) > 0) continue;
        float* own = memory.partials[warp()][sweep.query(which) - first];
#pragma unroll
        for (int at = 0; at < SIZE / 4; at++)
            own[at / 2 * 8 + lane() % 4 * 2 + at % 2] = sweep.sums[at / 2][2 * which + at % 2];
        if (lane() % 4 < 2) own[SIZE + lane() % 4] = lane() % 4 ? sweep.totals[which] : sweep.highest[which];
    }
    __syncthreads();  // Every warp's partials are there.

    const int size = job.cache.head_size;
    for (int query = warp(); query < least(QUERIES, sweep.group() - first); query += WARPS) {
        float top = NO_SCORE, fades[WARPS];
#pragma unroll
        for (int other = 0; other < WARPS; other++) top = fmaxf(top, memory.partials[other][query][SIZE]);
#pragma unroll
        for (int other = 0; other < WARPS; other++)
            fades[other] = quick_exp2(memory.partials[other][query][SIZE] - top);
        float* joined = partial(job, kv_head * sweep.group() + first + query, blockIdx.z);
        for (int at = lane(); at < size + 2; at += LANES) {
            float sum = 0.0f;
#pragma unroll
            for (int other = 0; other < WARPS; other++)
                sum += fades[other] * memory.partials[other][query][at < size ? at : SIZE + 1];
            joined[at] = at == size ? top : sum;
        }
    }
}

KERNEL(tiled_64, WARPS* LANES, 3, Attend) { tiled<64>(arguments); }
KERNEL(tiled_128, WARPS* LANES, 2, Attend) { tiled<128>(arguments); }
KERNEL(split_64, WARPS* LANES, 4, Attend) { split<64>(arguments); }
KERNEL(split_128, WARPS* LANES, 3, Attend) { split<128>(arguments); }

// Joins a head's splits, of which there are at most 32: one for each lane. The grid is spans by heads.
KERNEL(merge, WARPS* LANES, 1, Attend) {
    join_earlier_kernels();
    const Span span = arguments.spans[blockIdx.x];
    if (span.tokens == 0) return;
    const int size = arguments.cache.head_size, splits = divide_up(span.position + 1, keys_per_split(arguments, span));
    const float* own = partial(arguments, blockIdx.y, least(lane(), splits - 1));
    const float highest = own[size], top = across_lanes(highest, Highest());
    const float fade = lane() < splits ? quick_exp2(highest - top) : 0.0f;
    const float weight = fade / across_lanes(fade * own[size + 1], Sum());

    float sum = 0.0f;
    for (int first = 0; first < splits; first += 8) {
        float values[8];
#pragma unroll
        for (int at = 0; at < 8; at++) {
            values[at] =
                first + at < splits && thread() < size ? partial(arguments, blockIdx.y, first + at)[thread()] : 0.0f;
        }
#pragma unroll
        for (int at = 0; at < 8; at++) sum += values[at] * __shfl_sync(ALL_LANES, weight, first + at);
    }
    if (thread() < size)
        arguments.output[static_cast<u64>(span.row) * arguments.output_stride + blockIdx.y * size + thread()] = sum;
}
