// Hopper's inline PTX: mbarriers, named barriers, TMA and wgmma.
#pragma once

#include "warp.cuh"

#if defined(__CUDA_ARCH__) && !defined(__CUDA_ARCH_FEAT_SM90_ALL)
#error "these kernels need the target sm_90a"
#endif

namespace varattn::ptx {

// True in one lane. ptxas then knows that it need not loop over lanes to issue a TMA copy.
VARATTN_INLINE bool elect_one() {
  int elected;
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.b32 %0, 1, 0, one; }"
               : "=r"(elected));
  return elected;
}

template <int Registers>
VARATTN_INLINE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" : : "n"(Registers));
}

template <int Registers>
VARATTN_INLINE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" : : "n"(Registers));
}

// A named barrier opens when `threads` have come to it, by either function.
VARATTN_INLINE void named_barrier_wait(int name, int threads) {
  asm volatile("bar.sync %0, %1;" : : "r"(name), "r"(threads) : "memory");
}

VARATTN_INLINE void named_barrier_arrive(int name, int threads) {
  asm volatile("bar.arrive %0, %1;" : : "r"(name), "r"(threads) : "memory");
}

// An mbarrier. A phase ends when its arrivals and its expected bytes have all come.
struct Barrier {
  Shared address;

  VARATTN_INLINE void init(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" : : "r"(address), "r"(arrivals));
  }

  VARATTN_INLINE void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" : : "r"(address) : "memory");
  }

  VARATTN_INLINE void arrive_and_expect(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 :
                 : "r"(address), "r"(bytes)
                 : "memory");
  }

  // Keeps the phase open until this thread's `copy_float`s have landed. It is not an arrival.
  VARATTN_INLINE void expect_copies() const {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" : : "r"(address) : "memory");
  }

  // A whole warp waits until the latest phase to have ended has this parity. A new barrier passes
  // parity 1. The branch is marked uniform, or ptxas would keep a ring's addresses out of the
  // uniform registers, from which wgmma takes its descriptors.
  VARATTN_INLINE void wait(unsigned parity) const {
    asm volatile("{ .reg .pred ended;"
                 "  again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;"
                 "  @!ended bra.uni again; }"
                 :
                 : "r"(address), "r"(parity)
                 : "memory");
  }
};

// Shows this thread's ordinary stores in shared memory to TMA and wgmma.
VARATTN_INLINE void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" : : : "memory");
}

// If `wanted` is false, it copies a zero and does not touch the address.
VARATTN_INLINE void copy_float(Shared to, const float* from, bool wanted) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;"
               :
               : "r"(to), "l"(from), "r"(wanted ? 4 : 0)
               : "memory");
}

VARATTN_INLINE void wait_for_copies() { asm volatile("cp.async.wait_all;" : : : "memory"); }

// The driver's CUtensorMap.
struct alignas(64) TensorMap {
  unsigned long long opaque[16];
};

struct Coordinates {
  int x[5];
};

VARATTN_INLINE void tma_load(Shared to, const TensorMap& map, Coordinates at, Barrier barrier) {
  asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%2, %3, %4, %5, %6}], [%7];"
               :
               : "r"(to), "l"(&map), "r"(at.x[0]), "r"(at.x[1]), "r"(at.x[2]), "r"(at.x[3]),
                 "r"(at.x[4]), "r"(barrier.address)
               : "memory");
}

VARATTN_INLINE void tma_store(const TensorMap& map, Coordinates at, Shared from) {
  asm volatile("cp.async.bulk.tensor.5d.global.shared::cta.bulk_group"
               " [%0, {%1, %2, %3, %4, %5}], [%6];"
               :
               : "l"(&map), "r"(at.x[0]), "r"(at.x[1]), "r"(at.x[2]), "r"(at.x[3]), "r"(at.x[4]),
                 "r"(from)
               : "memory");
}

// Waits until this thread's TMA stores have read their shared memory.
VARATTN_INLINE void wait_for_store_reads() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" : : : "memory");
}

VARATTN_INLINE float load_float(Shared from) {
  float x;
  asm volatile("ld.shared.f32 %0, [%1];" : "=f"(x) : "r"(from) : "memory");
  return x;
}

struct TwoFloats {
  float x[2];
};

VARATTN_INLINE TwoFloats load_two_floats(Shared from) {
  TwoFloats two;
  asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];"
               : "=f"(two.x[0]), "=f"(two.x[1])
               : "r"(from)
               : "memory");
  return two;
}

// The inverse of `load_matrices`.
VARATTN_INLINE void store_matrices(Shared row, Chunk c) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%4], {%0, %1, %2, %3};"
               :
               : "r"(c.x), "r"(c.y), "r"(c.z), "r"(c.w), "r"(row)
               : "memory");
}

// Products are issued between a fence and a commit, and run while the warpgroup goes on.
VARATTN_INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" : : : "memory"); }

VARATTN_INLINE void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" : : : "memory");
}

// Waits for all but the latest `Running` commits.
template <int Running>
VARATTN_INLINE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" : : "n"(Running) : "memory");
}

// The compiler takes a wgmma to be done when it is issued. These keep it from moving a register's
// other uses past this point, and so in between the issue and the wait.
VARATTN_INLINE void pin(float& x) { asm volatile("" : "+f"(x) : : "memory"); }
VARATTN_INLINE void pin(Pair& x) { asm volatile("" : "+r"(x) : : "memory"); }

using Descriptor = unsigned long long;  // of a matrix in shared memory

// d (64 x N) = a (64 x 16) b (16 x N), plus d if `add`. A thread holds N / 2 elements of d.
// Shared memory holds a row of b's transpose together, or with `RowMajorB` a row of b.
template <int N>
struct Wgmma;

#define VARATTN_SUMS_8(i)                                                            \
  "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), \
      "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define VARATTN_SUMS_32 VARATTN_SUMS_8(0), VARATTN_SUMS_8(8)
#define VARATTN_SUMS_64 VARATTN_SUMS_32, VARATTN_SUMS_8(16), VARATTN_SUMS_8(24)
#define VARATTN_SUMS_96 VARATTN_SUMS_64, VARATTN_SUMS_8(32), VARATTN_SUMS_8(40)
#define VARATTN_SUMS_128 VARATTN_SUMS_96, VARATTN_SUMS_8(48), VARATTN_SUMS_8(56)
#define VARATTN_LIST_32 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define VARATTN_LIST_64 \
  VARATTN_LIST_32 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define VARATTN_LIST_96 \
  VARATTN_LIST_64 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define VARATTN_LIST_128 \
  VARATTN_LIST_96 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"

#define VARATTN_WGMMA_TEXT(N, ADD, OPERANDS)                                             \
  "{ .reg .pred add; setp.ne.b32 add, " ADD ", 0; wgmma.mma_async.sync.aligned.m64n" #N \
  "k16.f32." VARATTN_HALF "." VARATTN_HALF " {" VARATTN_LIST_##N "}, " OPERANDS "; }"

// The arguments after N are the numbers that the operands after d have in the asm statement.
#define VARATTN_WGMMA(N, ADD, ROW_MAJOR, B, A, A_Y, A_Z, A_W)                                 \
  template <>                                                                                 \
  struct Wgmma<N> {                                                                           \
    template <bool RowMajorB>                                                                 \
    static VARATTN_INLINE void issue(float* d, Chunk a, Descriptor b, bool add) {             \
      asm volatile(VARATTN_WGMMA_TEXT(                                                        \
                       N, ADD, "{" A "," A_Y "," A_Z "," A_W "}, " B ", add, 1, 1, " ROW_MAJOR) \
                   : VARATTN_SUMS_##N                                                         \
                   : "r"(int(add)), "n"(int(RowMajorB)), "l"(b), "r"(a.x), "r"(a.y), "r"(a.z), \
                     "r"(a.w));                                                               \
    }                                                                                         \
    template <bool RowMajorB>                                                                 \
    static VARATTN_INLINE void issue(float* d, Descriptor a, Descriptor b, bool add) {        \
      asm volatile(VARATTN_WGMMA_TEXT(N, ADD, A ", " B ", add, 1, 1, 0, " ROW_MAJOR)          \
                   : VARATTN_SUMS_##N                                                         \
                   : "r"(int(add)), "n"(int(RowMajorB)), "l"(b), "l"(a));                     \
    }                                                                                         \
  }

VARATTN_WGMMA(32, "%16", "%17", "%18", "%19", "%20", "%21", "%22");
VARATTN_WGMMA(64, "%32", "%33", "%34", "%35", "%36", "%37", "%38");
VARATTN_WGMMA(96, "%48", "%49", "%50", "%51", "%52", "%53", "%54");
VARATTN_WGMMA(128, "%64", "%65", "%66", "%67", "%68", "%69", "%70");

}  // namespace varattn::ptx
