// The product of a matrix with several tokens, on tensor cores.
//
// A block has some rows and some tokens, and its warps share out the columns. A sum does not care for
// the order of its columns, so a lane's unit goes from memory straight into its part of A, and `prepare`
// has laid out the activations to match.
#include "operands.cuh"

constexpr int WARPS = 8;

struct Batch {
    Matrix matrix;
    Output output;
    const Words* prepared;
    const float* factors;
    int tokens;
};

template <int TILES> struct Parts {
    Words of[WARPS][TILES][LANES];
};

// A tile is 8 pairs of rows by 8 tokens, and a block has `TALL` by `WIDE` of them. A step is four units
// of each row, and a warp loads `DEPTH` steps at a time.
template <class Format, int TALL, int WIDE, int DEPTH> struct Tiles {
    const Batch& job;
    int first_pair;
    int first_token;
    Cursor<Format> cursors[TALL][2];
    Unit units[DEPTH][TALL][2];
    float sums[TALL][WIDE][4];

    DEVICE int steps() const { return job.matrix.units_per_row / 4; }

    DEVICE void start() {
#pragma unroll
        for (int at = 0; at < 2 * TALL; at++) {
            const int row = first_pair + at / 2 * 8 + lane() / 4 + at % 2 * pairs_of(job.matrix.rows);
            cursors[at / 2][at % 2] = Cursor<Format>::at(job.matrix, row, 4 * warp() + lane() % 4);
        }
#pragma unroll
        for (int deep = 0; deep < DEPTH; deep++) load(deep);
    }

    DEVICE void load(int deep) {
#pragma unroll
        for (int at = 0; at < 2 * TALL; at++) {
            auto& cursor = cursors[at / 2][at % 2];
            units[deep][at / 2][at % 2] = cursor.load(deep * 4 * WARPS);
            if (deep == DEPTH - 1) cursor.advance(DEPTH * 4 * WARPS);
        }
    }

    // A step beyond the row adds zeros. With no branch, the next step's activations can be loaded early.
    DEVICE void multiply(const Unit (&rows)[TALL][2], int step) {
        const Words* own =
            job.prepared + (static_cast<u64>(first_token / 8) * steps() + step) * Format::PIECES * LANES + lane();
#pragma unroll
        for (int piece = 0; piece < Format::PIECES; piece++) {
            Words inputs[WIDE];
#pragma unroll
            for (int across = 0; across < WIDE; across++) {
                inputs[across] =
                    step < steps() ? load_words(own + (across * steps() * Format::PIECES + piece) * LANES) : Words{};
            }
#pragma unroll
            for (int down = 0; down < TALL; down++) {
                const Words first = Format::halves(rows[down][0], piece), second = Format::halves(rows[down][1], piece);
#pragma unroll
                for (int word = 0; word < 4; word += 2) {
                    const Words weights = {{first.at[word], second.at[word], first.at[word + 1], second.at[word + 1]}};
#pragma unroll
                    for (int across = 0; across < WIDE; across++) {
                        Format::mma(sums[down][across], weights, inputs[across].at[word], inputs[across].at[word + 1]);
                    }
                }
            }
        }
    }

    // Each of the first warps adds up one tile.
    DEVICE void finish() {
        static_assert(TALL * WIDE <= WARPS, "");
        auto& parts = shared_memory<Parts<TALL * WIDE>>();
#pragma unroll
        for (int tile = 0; tile < TALL * WIDE; tile++) {
            store_floats(&parts.of[warp()][tile][lane()], sums[tile / WIDE][tile % WIDE]);
        }
        __syncthreads();
        const int pair = first_pair + warp() / WIDE * 8 + lane() / 4;
        if (warp() >= TALL * WIDE || pair >= pairs_of(job.matrix.rows)) return;
        float total[4] = {};
#pragma unroll
        for (int other = 0; other < WARPS; other++) {
            const Floats part = load_floats(&parts.of[other][warp()][lane()]);
#pragma unroll
            for (int at = 0; at < 4; at++) total[at] += part.at[at];
        }
#pragma unroll
        for (int at = 0; at < 2; at++) {
            const int token = first_token + warp() % WIDE * 8 + lane() % 4 * 2 + at;
            if (token >= job.tokens) continue;
            const float factor = job.factors[token];
            apply_epilogue(job.output, job.matrix.rows, token, pair, total[at] * factor, total[at + 2] * factor);
        }
    }
};

template <class Format, int TALL, int WIDE, int DEPTH> DEVICE void batch(const Batch& job) {
    // Blocks that read the same rows follow each other, so all but the first find them cached.
    const int across = divide_up(job.tokens, 8 * WIDE), block = blockIdx.x;
    Tiles<Format, TALL, WIDE, DEPTH> tiles = {job, block / across * 8 * TALL, block % across * 8 * WIDE, {}, {}, {}};
    tiles.start();
    join_earlier_kernels();
#pragma unroll 1
    for (int first = warp(); first < tiles.steps(); first += DEPTH * WARPS) {
#pragma unroll
        for (int deep = 0; deep < DEPTH; deep++) {
            tiles.multiply(tiles.units[deep], first + deep * WARPS);
            tiles.load(deep);
        }
    }
    tiles.finish();
}

#define BATCH(name, Format)                                                                \
    KERNEL(batch_8_##name, WARPS* LANES, 2, Batch) { batch<Format, 1, 1, 4>(arguments); }  \
    KERNEL(batch_16_##name, WARPS* LANES, 2, Batch) { batch<Format, 1, 2, 4>(arguments); } \
    KERNEL(batch_32_##name, WARPS* LANES, 1, Batch) { batch<Format, 2, 4, 4>(arguments); }
FOR_EACH_FORMAT(BATCH)
