// The vector layer: the compiler's own vector types, at the width of the instruction set in force.
// Everything here and above it lives in the namespace VARATTN_ISA, which the build sets.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#include "../mask.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace varattn::VARATTN_ISA {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));

constexpr float kInfinity = __builtin_inff();
constexpr float kLowest = -3.4028234e38f;
constexpr float kLog2E = 1.44269504f, kLn2 = 0.693147181f;

template <class V = Vec>
VARATTN_INLINE V load(const void* from) {
  V x;
  std::memcpy(&x, from, sizeof x);
  return x;
}

template <class V>
VARATTN_INLINE void store(void* to, V x) {
  std::memcpy(to, &x, sizeof x);
}

VARATTN_INLINE Vec splat(float x) { return x - Vec{}; }

// a * b + c. The build forbids other contractions, so the two passes round a logit alike.
VARATTN_INLINE Vec fma(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// Gives b when either is NaN.
VARATTN_INLINE Vec max(Vec a, Vec b) {
#if defined(__AVX512F__)
  return _mm512_maskz_max_ps(0xFFFF, a, b);
#elif defined(__AVX2__)
  return _mm256_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}

VARATTN_INLINE Vec abs(Vec x) { return Vec(Bits(x) & 0x7FFFFFFFu); }

// Lanes of a and b in turn, from their lower halves (Half = 0) or upper ones.
template <int Half, int... I>
VARATTN_INLINE Vec interleave(Vec a, Vec b, std::integer_sequence<int, I...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (Half * kLanes / 2 + I / 2 + I % 2 * kLanes)...);
#else
  return __builtin_shuffle(a, b, Ints{(Half * kLanes / 2 + I / 2 + I % 2 * kLanes)...});
#endif
}

// Interleaving row i with row i + n/2, log2(n) times over, transposes an n x n square.
VARATTN_INLINE void transpose(Vec (&rows)[kLanes]) {
  constexpr auto lanes = std::make_integer_sequence<int, kLanes>{};
#pragma GCC unroll 4
  for (int step = 1; step < kLanes; step *= 2) {
    Vec next[kLanes];
#pragma GCC unroll 8
    for (int i = 0; i < kLanes / 2; ++i) {
      next[2 * i] = interleave<0>(rows[i], rows[i + kLanes / 2], lanes);
      next[2 * i + 1] = interleave<1>(rows[i], rows[i + kLanes / 2], lanes);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) rows[i] = next[i];
  }
}

VARATTN_INLINE float sum_of_lanes(Vec x) {
  constexpr auto lanes = std::make_integer_sequence<int, kLanes>{};
#pragma GCC unroll 4
  for (int step = 1; step < kLanes; step *= 2) {
    x = interleave<0>(x, x, lanes) + interleave<1>(x, x, lanes);
  }
  return x[0];
}

// Lane i gets `sum_of_lanes` of vector i, to the bit.
VARATTN_INLINE Vec sums_of_lanes(const float* vectors) {
  constexpr auto lanes = std::make_integer_sequence<int, kLanes>{};
  Vec x[kLanes];
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) x[i] = load(vectors + i * kLanes);
#pragma GCC unroll 4
  for (int half = kLanes / 2; half > 0; half /= 2) {
#pragma GCC unroll 8
    for (int i = 0; i < half; ++i) {
      x[i] = interleave<0>(x[i], x[i + half], lanes) + interleave<1>(x[i], x[i + half], lanes);
    }
  }
  return x[0];
}

// Every lane gets the greatest.
VARATTN_INLINE Vec max_of_lanes(Vec x) {
  constexpr auto lanes = std::make_integer_sequence<int, kLanes>{};
#pragma GCC unroll 4
  for (int step = 1; step < kLanes; step *= 2) {
    x = max(interleave<0>(x, x, lanes), interleave<1>(x, x, lanes));
  }
  return x;
}

VARATTN_INLINE Ints lane_numbers() {
  Ints numbers = {};
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) numbers[i] = i;
  return numbers;
}

// 2^x = power * (1 + excess), for x up to 127. It is 0 below -126.5, and NaN stays NaN.
struct Exp2Parts {
  Vec power, excess;
};

VARATTN_INLINE Exp2Parts exp2_parts(Vec x) {
  constexpr float kRounder = 0x1.8p23f + 127;  // adding it leaves round(x) + 127 in the low bits
  x = max(splat(-127), x);
  const Vec rounded = x + kRounder;
  const Vec f = x - (rounded - kRounder);
  // A minimax fit of (2^f - 1) / f on [-1/2, 1/2], good to 8e-9.
  Vec fit = fma(f, splat(1.54697346e-4f), splat(1.33908669e-3f));
  fit = fma(f, fit, splat(9.61803077e-3f));
  fit = fma(f, fit, splat(5.55035711e-2f));
  fit = fma(f, fit, splat(0.240226511f));
  fit = fma(f, fit, splat(0.693147188f));
  return {Vec(Bits(rounded) << 23), f * fit};
}

VARATTN_INLINE Vec exp2(Vec x) {
  const auto [power, excess] = exp2_parts(x);
  return fma(power, excess, power);
}

// tanh |x| = -e / (e + 2) with e = expm1(-2 |x|), which keeps its relative accuracy near 0.
VARATTN_INLINE Vec tanh(Vec x) {
  const auto [power, excess] = exp2_parts(abs(x) * (-2 * kLog2E));
  const Vec e = fma(power, excess, power - 1);
  return Vec(Bits(abs(e / (e + 2))) | (Bits(x) & 0x80000000u));
}

// GCC 12 would widen each half of the vector by itself.
VARATTN_INLINE Vec from_bfloat16(Halves x) {
#if defined(__AVX512F__)
  return Vec(Bits(_mm512_maskz_cvtepu16_epi32(0xFFFF, __m256i(x))) << 16);
#elif defined(__AVX2__)
  return Vec(Bits(_mm256_cvtepu16_epi32(__m128i(x))) << 16);
#else
  return Vec(__builtin_convertvector(x, Bits) << 16);
#endif
}

// In the high half of each lane. Rounds to nearest, ties to even.
VARATTN_INLINE Bits rounded_to_bfloat16(Vec x) {
  const Bits bits = Bits(x);
  return x == x ? bits + 0x7FFFu + (bits >> 16 & 1u) : Bits{} + 0x7FC00000u;
}

VARATTN_INLINE Halves to_bfloat16(Vec x) {
  return __builtin_convertvector(rounded_to_bfloat16(x) >> 16, Halves);
}

VARATTN_INLINE Vec from_float16(Halves x) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xFFFF, __m256i(x));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(__m128i(x));
#elif defined(__aarch64__)
  return vcvt_f32_f16(float16x4_t(x));
#else
  const Bits bits = __builtin_convertvector(x, Bits), size = bits & 0x7FFFu;
  const Bits subnormal = Bits(__builtin_convertvector(Ints(size), Vec) * 0x1p-24f);
  const Bits normal = (size << 13) + (112u << 23);  // the exponent's bias goes from 15 to 127
  const Bits wide = size < 0x400u ? subnormal : size < 0x7C00u ? normal : normal + (112u << 23);
  return Vec(wide | (bits & 0x8000u) << 16);
#endif
}

// Rounds to nearest, ties to even.
VARATTN_INLINE Halves to_float16(Vec x) {
#if defined(__AVX512F__)
  return Halves(_mm512_maskz_cvtps_ph(0xFFFF, x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  return Halves(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__aarch64__)
  return Halves(vcvt_f16_f32(x));
#else
  const Vec size = abs(x);
  const Bits bits = Bits(size);
  const Bits subnormal = Bits(size + 0.5f) - Bits(splat(0.5f));  // 0.5's last place is 2^-24
  const Bits normal = (bits - (112u << 23) + 0xFFFu + (bits >> 13 & 1u)) >> 13;
  const Bits special = x == x ? Bits{} + 0x7C00u : Bits{} + 0x7E00u;
  const Bits narrow = size < 0x1p-14f ? subnormal : size < 0x1p16f ? normal : special;
  return __builtin_convertvector(narrow | (Bits(x) >> 16 & 0x8000u), Halves);
#endif
}

}  // namespace varattn::VARATTN_ISA
