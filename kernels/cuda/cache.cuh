// One layer's keys and values, in F16: by page, head, keys or values, token, and place in the head.
#pragma once

#include "common.cuh"

struct Cache {
    u16* pages;
    int heads;
    int kv_heads;
    int head_size;  // A multiple of 8, up to 128.
};

enum Side : int { KEYS, VALUES };

DEVICE u16* slab(const Cache& cache, int page, int kv_head, Side side) {
    return cache.pages +
           ((static_cast<u64>(page) * cache.kv_heads + kv_head) * 2 + side) * PAGE_TOKENS * cache.head_size;
}
