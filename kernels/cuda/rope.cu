// Normalises and rotates (RoPE) queries and keys, and stores keys and values in their page.
#include "cache.cuh"

constexpr int WARPS = 4;

struct Place {
    int position;
    int page;  // Negative for a token that only fills out its bucket.
};

struct Rope {
    Cache cache;
    float* qkv;
    const Place* places;
    const float* frequencies;
    const float* query_norm;  // Both are null for none.
    const float* key_norm;
    int stride;
    float query_epsilon;
    float key_epsilon;
};

// The angle is rounded to 32 bits, as in training. Whole turns are taken off it in 64, which keeps far
// positions exact without the table that `sincosf` would need.
DEVICE void apply_rope(float& first, float& second, float angle) {
    const double turns = angle * 0.15915494309189535;
    float sine, cosine;
    sincospif(static_cast<float>(2.0 * (turns - rint(turns))), &sine, &cosine);
    const float rotated = first * cosine - second * sine;
    second = second * cosine + first * sine;
    first = rotated;
}

// The grid is tokens by heads. A warp has a head, and a lane two neighbours in each half of it.
KERNEL(rope, WARPS* LANES, 1, Rope) {
    join_earlier_kernels();
    const Cache& cache = arguments.cache;
    const Place place = arguments.places[blockIdx.x];
    const int head = blockIdx.y * WARPS + warp(), half = cache.head_size / 2, at = 2 * lane();
    if (place.page < 0 || head >= cache.heads + 2 * cache.kv_heads) return;

    const bool is_query = head < cache.heads, is_value = head >= cache.heads + cache.kv_heads;
    float* row = arguments.qkv + static_cast<u64>(blockIdx.x) * arguments.stride + head * cache.head_size;
    const auto column = [=](int i) { return at + i % 2 + i / 2 * half; };
    float values[4], squares = 0.0f;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        values[i] = at < half ? row[column(i)] : 0.0f;
        squares += values[i] * values[i];
    }
    const float* norm = is_value ? nullptr : is_query ? arguments.query_norm : arguments.key_norm;
    if (norm) squares = across_lanes(squares, Sum());
    if (at >= half) return;

    if (norm) {
        const float scale =
            rsqrtf(squares / cache.head_size + (is_query ? arguments.query_epsilon : arguments.key_epsilon));
#pragma unroll
        for (int i = 0; i < 4; i++) values[i] *= scale * norm[column(i)];
    }
    if (!is_value) {
        apply_rope(values[0], values[2], place.position * arguments.frequencies[at]);
        apply_rope(values[1], values[3], place.position * arguments.frequencies[at + 1]);
    }
    if (is_query) {
#pragma unroll
        for (int i = 0; i < 4; i++) row[column(i)] = values[i];
        return;
    }
    u16* stored = slab(cache, place.page, (head - cache.heads) % cache.kv_heads, is_value ? VALUES : KEYS) +
                  place.position % PAGE_TOKENS * cache.head_size;
    *reinterpret_cast<u32*>(stored + at) = pack_f16_saturated(values[0], values[1]);
    *reinterpret_cast<u32*>(stored + at + half) = pack_f16_saturated(values[2], values[3]);
}
