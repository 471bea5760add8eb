// The register-blocked micro-kernel behind all seven products:
//   C[m, :] = sum over k of A[m, k] B[k, :].
#pragma once

#include "pairs.h"
#include "prefetch.h"
#include "task.h"

namespace varattn::VARATTN_ISA {

constexpr int kStrip = 6;                         // rows of C held in registers
constexpr int kWidth = kRegisters == 32 ? 4 : 2;  // vectors of each row

struct Product {
  float* c;
  int c_pitch;
  const float* a;  // read one element at a time, so it may be transposed
  int a_m_stride, a_k_stride;
  const float* b;
  int b_pitch;
  bool paired;                    // A and B hold pairs along k: see pairs.h
  bool add = false;               // add to C instead of replacing it,
  const float* rescale = nullptr;  // first multiplying C's row m by rescale[m], if given
};

template <int M, int N, bool kPaired>
void multiply_tile(const Product& p, int m0, int n0, Range depth) {
  const Offset a_m = p.a_m_stride, a_k = p.a_k_stride, b_pitch = p.b_pitch, c_pitch = p.c_pitch;
  const float* a = p.a + m0 * a_m + depth.begin * a_k;
  const float* b = p.b + depth.begin * b_pitch + n0 * kLanes;
  float* c = p.c + m0 * c_pitch + n0 * kLanes;
#pragma GCC unroll 6
  for (int m = 0; m < M; ++m) __builtin_prefetch(c + m * c_pitch);

  Vec sum[M][N] = {};
  if (depth.empty()) __builtin_unreachable();
#pragma GCC unroll 4
  for (int k = depth.size(); k > 0; --k) {
    Vec row[N];
#pragma GCC unroll 4
    for (int n = 0; n < N; ++n) row[n] = load(b + n * kLanes);
#pragma GCC unroll 6
    for (int m = 0; m < M; ++m) {
      const Vec factor = Vec(Bits{} + load<uint32_t>(a + m * a_m));
#pragma GCC unroll 4
      for (int n = 0; n < N; ++n) {
        sum[m][n] = (kPaired ? fma_of_pairs : fma)(factor, row[n], sum[m][n]);
      }
    }
    a += a_k;
    b += b_pitch;
  }

  if (p.add) {
#pragma GCC unroll 6
    for (int m = 0; m < M; ++m) {
      const Vec rescale = splat(p.rescale ? p.rescale[m0 + m] : 1.0f);
#pragma GCC unroll 4
      for (int n = 0; n < N; ++n) {
        sum[m][n] = fma(load(c + m * c_pitch + n * kLanes), rescale, sum[m][n]);
      }
    }
  }
#pragma GCC unroll 6
  for (int m = 0; m < M; ++m) {
#pragma GCC unroll 4
    for (int n = 0; n < N; ++n) store(c + m * c_pitch + n * kLanes, sum[m][n]);
  }
}

template <int... I>
VARATTN_INLINE auto tile_of_shape(bool paired, int rows, int vectors,
                                  std::integer_sequence<int, I...>) {
  static constexpr void (*tiles[][sizeof...(I)])(const Product&, int, int, Range) = {
      {multiply_tile<I / kWidth + 1, I % kWidth + 1, false>...},
      {multiply_tile<I / kWidth + 1, I % kWidth + 1, kMayPair>...}};
  return tiles[paired][(rows - 1) * kWidth + vectors - 1];
}

// The part of a strip's work that the mask leaves.
struct Extent {
  Range depth, vectors;
};

// Computes C's `rows`, a strip at a time. `extent_of(strip)` trims each, so the work follows the
// mask's diagonal in steps of a few rows. A strip with nothing to do is left as it is.
// All strips pass over one narrow piece of B before the next, which keeps it in the nearest cache.
template <class ExtentOf>
VARATTN_INLINE void multiply(const Product& product, Range rows, Prefetcher& prefetcher,
                             ExtentOf extent_of) {
  constexpr auto shapes = std::make_integer_sequence<int, kStrip * kWidth>{};
  Extent extents[(kKeyBlock + kPanel) / kStrip];
  int strips = 0, width = 0;
  for (int m = rows.begin; m < rows.end; m += kStrip, ++strips) {
    extents[strips] = extent_of(Range{m, lesser(m + kStrip, rows.end)});
    width = greater(width, extents[strips].vectors.end);
  }
  for (int n = 0; n < width; n += kWidth) {
    for (int i = 0, m = rows.begin; i < strips; ++i, m += kStrip) {
      const Range depth = extents[i].depth, vectors = overlap(extents[i].vectors, {n, n + kWidth});
      if (depth.empty() || vectors.empty()) continue;
      prefetcher.step();
      const int height = lesser(kStrip, rows.end - m);
      const auto tile = tile_of_shape(product.paired, height, vectors.size(), shapes);
      tile(product, m, vectors.begin, product.paired ? pairs_of(depth) : depth);
    }
  }
}

}  // namespace varattn::VARATTN_ISA
