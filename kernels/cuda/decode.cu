// The product of a matrix with one token, from its norm to its epilogue, in 32-bit floats.
//
// What matters most is the rate at which weights arrive. Two blocks stay on each multiprocessor. Each of their
// warps goes through pairs of rows, and always has the next 4 KiB on their way while it works on the last.
#include "operands.cuh"

constexpr int WARPS = 8;
constexpr int DEPTH = 4;

struct Decode {
    Matrix matrix;
    Input input;
    Output output;
};

struct Stretch {
    Unit of[DEPTH][2];
};

template <class Format> DEVICE Stretch load_stretch(const Matrix& matrix, int pair, int start) {
    const int pairs = pairs_of(matrix.rows), row = pair < pairs ? pair : matrix.rows;
    Stretch stretch;
#pragma unroll
    for (int which = 0; which < 2; which++) {
        const auto cursor = Cursor<Format>::at(matrix, row + which * pairs, start + lane());
#pragma unroll
        for (int deep = 0; deep < DEPTH; deep++) stretch.of[deep][which] = cursor.load(deep * LANES);
    }
    return stretch;
}

// Activations lie in fours, by their place within a unit and then by unit, so that lanes read neighbours.
// The spare four in each line keeps writers out of each other's banks.
DEVICE Words* staged(const Matrix& matrix, int unit, int four) {
    return dynamic_shared_memory() + four * (matrix.units_per_row + 1) + unit;
}

template <class Format> DEVICE float stage_input(const Decode& job) {
    constexpr int FOURS = 2 * Format::PIECES;
    float squares = 0.0f;
#pragma unroll 4
    for (int at = thread(); at < job.input.stride / 4; at += WARPS * LANES) {
        store_floats(staged(job.matrix, at / FOURS, at % FOURS), load_weighted(job.input, 0, 4 * at, squares).at);
    }
    return norm_scale(job.input, across_block<WARPS>(squares, Sum()));
}

template <class Format>
DEVICE void accumulate(const Matrix& matrix, const Unit (&units)[2], int number, float (&sums)[2]) {
    float levels[2] = {};
#pragma unroll
    for (int four = 0; four < 2 * Format::PIECES; four++) {
        const Floats inputs = load_floats(staged(matrix, number, four));
#pragma unroll
        for (int at = 0; at < 4; at++) {
            levels[0] += Format::level(units[0], four / 2, four % 2 * 4 + at) * inputs.at[at];
            levels[1] += Format::level(units[1], four / 2, four % 2 * 4 + at) * inputs.at[at];
        }
    }
    sums[0] += levels[0] * Format::scale(units[0]);
    sums[1] += levels[1] * Format::scale(units[1]);
}

template <class Format> DEVICE void decode(const Decode& job) {
    const Matrix& matrix = job.matrix;
    // Neighbouring pairs go to different blocks, so a last round that is not full is spread over all.
    const int first = warp() * gridDim.x + blockIdx.x, warps = WARPS * gridDim.x;
    Stretch next = load_stretch<Format>(matrix, first, 0);
    join_earlier_kernels();
    const float scale = stage_input<Format>(job);

    for (int pair = first; pair < pairs_of(matrix.rows); pair += warps) {
        float sums[2] = {};
        for (int start = 0; start < matrix.units_per_row; start += DEPTH * LANES) {
            const Stretch stretch = next;
            const bool is_last = start + DEPTH * LANES >= matrix.units_per_row;
            next = load_stretch<Format>(matrix, is_last ? pair + warps : pair, is_last ? 0 : start + DEPTH * LANES);
#pragma unroll
            for (int deep = 0; deep < DEPTH; deep++) {
                const int number = start + deep * LANES + lane();
                if (number < matrix.units_per_row) accumulate<Format>(matrix, stretch.of[deep], number, sums);
            }
        }
        sums[0] = across_lanes(sums[0], Sum());
        sums[1] = across_lanes(sums[1], Sum());
        if (lane() == 0) apply_epilogue(job.output, matrix.rows, 0, pair, sums[0] * scale, sums[1] * scale);
    }
}

#define DECODE(name, Format) \
    KERNEL(decode_##name, WARPS* LANES, 2, Decode) { decode<Format>(arguments); }
FOR_EACH_FORMAT(DECODE)
