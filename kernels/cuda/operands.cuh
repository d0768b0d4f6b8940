// What goes into a product and what comes out: the norm before it, and the bias, sum or SiLU after it.
#pragma once

#include "weights.cuh"

// Rows of activations and the norm's weights are filled out with zeros, as a matrix's rows are.
struct Input {
    const float* values;
    const float* norm;  // Null for none.
    int stride;
    int width;
    float epsilon;
};

enum Epilogue : int { STORE, ADD, GATE };

struct Output {
    float* values;
    const float* bias;  // Null for none.
    int stride;
    Epilogue epilogue;
};

// Four activations times the norm's weights. The norm's own scale is the same for a whole row, so it is
// applied to the products instead, by when `squares` has been summed.
DEVICE Floats load_weighted(const Input& input, int token, int at, float& squares) {
    Floats four = load_floats(input.values + static_cast<u64>(token) * input.stride + at);
    if (input.norm) {
        const Floats weights = load_floats(input.norm + at);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            squares += four.at[i] * four.at[i];
            four.at[i] *= weights.at[i];
        }
    }
    return four;
}

DEVICE float norm_scale(const Input& input, float squares) {
    return input.norm ? rsqrtf(squares / input.width + input.epsilon) : 1.0f;
}

// Rows are multiplied in pairs, one from each half of the matrix, so that a gate meets what it gates.
DEVICE int pairs_of(int rows) { return (rows + 1) / 2; }

DEVICE void apply_epilogue(const Output& output, int rows, int token, int pair, float first, float second) {
    float* values = output.values + static_cast<u64>(token) * output.stride;
    if (output.epilogue == GATE) {
        values[pair] = first / (1.0f + quick_exp2(-first * LOG2_E)) * second;
        return;
    }
    const bool has_more = output.epilogue == ADD || output.bias;
    const float* more = output.epilogue == ADD ? values : output.bias;
    const int other = pair + pairs_of(rows);
    const float before = has_more ? more[pair] : 0.0f, other_before = has_more && other < rows ? more[other] : 0.0f;
    values[pair] = first + before;
    if (other < rows) values[other] = second + other_before;
}
