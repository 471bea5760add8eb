// What the mma.sync and Hopper kernels share: 16-bit floats, and a warp's share of a matrix.
// NVRTC may have no headers, so 16-bit floats travel as bits.
#pragma once

#include "params.h"

#define VARATTN_UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)

#if VARATTN_BFLOAT && defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
#error "bfloat16 needs sm_80 or newer"
#endif

#if VARATTN_BFLOAT
#define VARATTN_HALF "bf16"
#else
#define VARATTN_HALF "f16"
#endif

namespace varattn {

constexpr bool kBfloat = VARATTN_BFLOAT;  // else float16
constexpr int kWarpSize = 32;
constexpr float kLog2E = 1.4426950408889634f, kLn2 = 0.6931471805599453f;

namespace ptx {

using Pair = unsigned;    // two 16-bit floats, the first in the low half
using Shared = unsigned;  // an address in shared memory

// 16 bytes: eight elements of a row, or a lane's share of a 16 x 16 matrix.
struct Chunk {
  Pair x, y, z, w;
};

constexpr unsigned kAllLanes = 0xFFFFFFFF;

VARATTN_INLINE float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

VARATTN_INLINE Pair pack(float first, float second) {
  Pair pair;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn." VARATTN_HALF "x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
#else
  asm("{ .reg .b16 low, high; cvt.rn.f16.f32 low, %1; cvt.rn.f16.f32 high, %2;"
      "  mov.b32 %0, {low, high}; }"
      : "=r"(pair)
      : "f"(first), "f"(second));
#endif
  return pair;
}

// The element in a pair's low half.
VARATTN_INLINE float widen(Pair pair) {
  if (kBfloat) return __uint_as_float(pair << 16);
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(static_cast<unsigned short>(pair)));
  return x;
}

// Four 8 x 8 matrices. Lanes 8i to 8i + 7 each give the address of one row of matrix i.
VARATTN_INLINE Chunk load_matrices(Shared row) {
  Chunk c;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(c.x), "=r"(c.y), "=r"(c.z), "=r"(c.w)
               : "r"(row)
               : "memory");
  return c;
}

VARATTN_INLINE Chunk load_shared(Shared from) {
  Chunk c;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(c.x), "=r"(c.y), "=r"(c.z), "=r"(c.w)
               : "r"(from)
               : "memory");
  return c;
}

VARATTN_INLINE void store_shared(Shared to, Chunk c) {
  asm volatile("st.shared.v4.b32 [%4], {%0, %1, %2, %3};"
               :
               : "r"(c.x), "r"(c.y), "r"(c.z), "r"(c.w), "r"(to)
               : "memory");
}

}  // namespace ptx

using ptx::Chunk;
using ptx::Shared;

VARATTN_INLINE float infinity() { return __uint_as_float(0x7F800000); }

VARATTN_INLINE int lane() { return threadIdx.x % kWarpSize; }

// The shuffle tells the compiler that a branch on this never splits a warp.
VARATTN_INLINE int warp() { return __shfl_sync(ptx::kAllLanes, threadIdx.x / kWarpSize, 0); }

// The four lanes of a quad share rows. A lane's element (i, j) lies in this row and column.
VARATTN_INLINE int row_in_warp(int i) { return 8 * i + lane() / 4; }
VARATTN_INLINE int column_in_row(int j) { return j / 2 * 8 + j % 2 + lane() % 4 * 2; }
VARATTN_INLINE bool leads_quad() { return lane() % 4 == 0; }

VARATTN_INLINE float quad_sum(float x) {
  x += __shfl_xor_sync(ptx::kAllLanes, x, 1);
  return x + __shfl_xor_sync(ptx::kAllLanes, x, 2);
}

VARATTN_INLINE float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(ptx::kAllLanes, x, 1));
  return fmaxf(x, __shfl_xor_sync(ptx::kAllLanes, x, 2));
}

}  // namespace varattn
