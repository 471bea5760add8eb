// The inline PTX of the mma.sync kernels, with what differs between Turing and later chips.
#pragma once

#include "mma_sync/variant.cuh"

namespace varattn::ptx {

// Returns x through a shuffle, which the compiler cannot hoist out of a loop. Values derived from
// it are then recomputed where they are needed, and hold no registers for the rest of the loop.
VARATTN_INLINE int pinned(int x) { return __shfl_sync(kAllLanes, x, 0); }

// c (16 x 8) += a (16 x 16) b (16 x 8), by the whole warp.
VARATTN_INLINE void multiply_add(float (&c)[4], Chunk a, Pair b_top, Pair b_bottom) {
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k16.row.col.f32." VARATTN_HALF "." VARATTN_HALF ".f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b_top), "r"(b_bottom));
#else
  VARATTN_UNROLLED(right, 2) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"
        " {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(right ? a.z : a.x), "r"(right ? a.w : a.y), "r"(right ? b_bottom : b_top));
  }
#endif
}

VARATTN_INLINE Chunk load_transposed_matrices(Shared row) {
  Chunk c;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(c.x), "=r"(c.y), "=r"(c.z), "=r"(c.w)
               : "r"(row)
               : "memory");
  return c;
}

// If `wanted` is false, it returns zeros and does not touch the address.
VARATTN_INLINE Chunk load_global(const void* from, bool wanted) {
  Chunk c = {};
  asm volatile("{ .reg .pred wanted; setp.ne.u32 wanted, %5, 0;"
               "  @wanted ld.global.nc.v4.b32 {%0, %1, %2, %3}, [%4]; }"
               : "+r"(c.x), "+r"(c.y), "+r"(c.z), "+r"(c.w)
               : "l"(from), "r"(int(wanted)));
  return c;
}

VARATTN_INLINE void store_global(void* to, Chunk c, bool wanted) {
  asm volatile("{ .reg .pred wanted; setp.ne.u32 wanted, %5, 0;"
               "  @wanted st.global.v4.b32 [%4], {%0, %1, %2, %3}; }"
               :
               : "r"(c.x), "r"(c.y), "r"(c.z), "r"(c.w), "l"(to), "r"(int(wanted))
               : "memory");
}

VARATTN_INLINE void store_shared(Shared to, Pair pair) {
  asm volatile("st.shared.b32 [%0], %1;" : : "r"(to), "r"(pair) : "memory");
}

// Waits until two warps have come with this name, which is 1 to 15.
VARATTN_INLINE void meet_in_pairs(int name) {
  asm volatile("bar.sync %0, 64;" : : "r"(name) : "memory");
}

// A chunk on its way to shared memory. It is there after `finish` and then `wait_for_copies`.
#if __CUDA_ARCH__ >= 800
struct Copy {
  VARATTN_INLINE void start(Shared to, const void* from) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" : : "r"(to), "l"(from) : "memory");
  }
  VARATTN_INLINE void finish(Shared) const {}
};

VARATTN_INLINE void wait_for_copies() { asm volatile("cp.async.wait_all;" : : : "memory"); }
#else
struct Copy {
  Chunk held;  // Turing has no asynchronous copy, but a load stalls nothing until it is used
  VARATTN_INLINE void start(Shared, const void* from) {
    asm volatile("ld.global.nc.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(held.x), "=r"(held.y), "=r"(held.z), "=r"(held.w)
                 : "l"(from));
  }
  VARATTN_INLINE void finish(Shared to) const { store_shared(to, held); }
};

VARATTN_INLINE void wait_for_copies() {}
#endif

}  // namespace varattn::ptx
