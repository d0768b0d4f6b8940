// Matrices as they lie on the device, and the four formats that kernels read.
//
// Rows follow each other, filled out with zeros to a multiple of 128 weights. A *unit* is 16 bytes of
// a row, and a *piece* is eight of its weights. A quantised matrix keeps its blocks' scales apart from
// their levels, so that units stay aligned.
#pragma once

#include "common.cuh"

constexpr int PIECE = 8;

struct Matrix {
    const Words* units;
    const u16* scales;
    int rows;
    int units_per_row;
};

struct Unit {
    Words bits;
    u16 scale;
};

struct Halves {
    static constexpr int PIECES = 1;
    static constexpr bool HAS_SCALES = false;

    static DEVICE float scale(const Unit&) { return 1.0f; }
    static DEVICE Words halves(const Unit& unit, int) { return unit.bits; }
};

struct F16 : Halves {
    static DEVICE float level(const Unit& unit, int, int at) {
        return from_f16(static_cast<u16>(unit.bits.at[at / 2] >> (at % 2 * 16)));
    }
    static DEVICE void mma(float (&c)[4], Words a, u32 b0, u32 b1) { mma_f16(c, a, b0, b1); }
};

struct BF16 : Halves {
    static DEVICE float level(const Unit& unit, int, int at) {
        const u32 pair = unit.bits.at[at / 2];
        return __uint_as_float(at % 2 ? pair & 0xffff0000 : pair << 16);
    }
    static DEVICE void mma(float (&c)[4], Words a, u32 b0, u32 b1) { mma_bf16(c, a, b0, b1); }
};

// Converting integers is slow. So a level is put into the low bits of 2^23 as a float, or of 2^10 as
// a half, where the last bit counts one, and that power is taken off again.
template <int BITS> struct Quantised {
    static constexpr int PIECES = 16 / BITS;
    static constexpr bool HAS_SCALES = true;
    static constexpr u32 ZERO = 1 << (BITS - 1);

    // Four levels, unsigned. Of Q4_0's 32, the first half are in the low bits of its bytes.
    static DEVICE u32 bytes(const Unit& unit, int piece, int word) {
        const u32 bits = unit.bits.at[piece % 2 * 2 + word];
        return BITS == 8 ? bits ^ 0x80808080 : (bits >> (piece / 2 * 4)) & 0x0f0f0f0f;
    }

    static DEVICE float scale(const Unit& unit) { return from_f16(unit.scale); }

    static DEVICE float level(const Unit& unit, int piece, int at) {
        // The instruction has room for one constant, which must be the selector. `blockIdx.z` is zero.
        const u32 raised = __byte_perm(bytes(unit, piece, at / 4), 0x4b000000 + blockIdx.z, 0x7440 + at % 4);
        return __uint_as_float(raised) - (8388608.0f + ZERO);
    }

    static DEVICE Words halves(const Unit& unit, int piece) {
        Words words;
#pragma unroll
        for (int at = 0; at < 4; at++) {
            const u32 raised = __byte_perm(bytes(unit, piece, at / 2), 0x64, at % 2 ? 0x4342 : 0x4140);
            words.at[at] = shift_and_scale_f16(raised, (0x6400 + ZERO) * 0x10001, unit.scale * 0x10001u);
        }
        return words;
    }

    static DEVICE void mma(float (&c)[4], Words a, u32 b0, u32 b1) { mma_f16(c, a, b0, b1); }
};

using Q8_0 = Quantised<8>;
using Q4_0 = Quantised<4>;

// A place in a row. Loads at fixed distances from it need no arithmetic of their own.
template <class Format> struct Cursor {
    const Words* units;
    const u16* scales;
    int left;

    static DEVICE Cursor at(const Matrix& matrix, int row, int unit) {
        const u64 number = static_cast<u64>(row) * matrix.units_per_row + unit;
        return {matrix.units + number, matrix.scales + number * Format::PIECES / 4,
                row < matrix.rows ? matrix.units_per_row - unit : 0};
    }

    // `ahead` is even. Beyond the row, or the matrix, there are weights of zero.
    DEVICE Unit load(int ahead) const {
        Unit unit = {};
        if (ahead < left) {
            unit.bits = load_weights(units + ahead);
            if (Format::HAS_SCALES) unit.scale = load_scale(scales + ahead * Format::PIECES / 4);
        }
        return unit;
    }

    DEVICE void advance(int ahead) { *this = {units + ahead, scales + ahead * Format::PIECES / 4, left - ahead}; }
};

#define FOR_EACH_FORMAT(define) define(f16, F16) define(bf16, BF16) define(q8_0, Q8_0) define(q4_0, Q4_0)
