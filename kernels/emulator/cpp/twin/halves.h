// Conversions of 16-bit floats, to the nearest even, without any processor's help.
#pragma once

#include <cmath>
#include <cstdint>

namespace emulator {

inline float float_of(uint32_t bits) { return __builtin_bit_cast(float, bits); }
inline uint32_t bits_of(float value) { return __builtin_bit_cast(uint32_t, value); }

inline float widen_bf16(uint16_t half) { return float_of(uint32_t{half} << 16); }

inline float widen_f16(uint16_t half) {
    const uint32_t sign = uint32_t{half & 0x8000u} << 16, rest = half & 0x7fffu;
    if (rest < 0x400) return float_of(sign | bits_of(static_cast<float>(rest) * 0x1p-24f));
    return float_of(sign | ((rest << 13) + (rest >= 0x7c00 ? 224u << 23 : 112u << 23)));
}

inline uint16_t narrow_bf16(float value) {
    const uint32_t bits = bits_of(value);
    return std::isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline uint16_t narrow_f16(float value) {
    const uint32_t sign = bits_of(value) >> 16 & 0x8000, rest = bits_of(value) & 0x7fffffff;
    if (rest > 0x7f800000) return 0x7fff;
    if (float_of(rest) >= 65520.0f) return sign | 0x7c00;
    // The last bit of a half counts 2^-24, which is what a denormal F16 is a multiple of.
    if (float_of(rest) < 0x1p-14f) return sign | (bits_of(float_of(rest) + 0.5f) - bits_of(0.5f));
    return sign | (rest - (112u << 23) + 0xfff + (rest >> 13 & 1)) >> 13;
}

}  // namespace emulator
