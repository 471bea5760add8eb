// Brings the next step's rows into shared memory while this step's are used.
#pragma once

#include "mma_sync/partner.cuh"
#include "mma_sync/transfers.cuh"

namespace varattn {

// One matrix's rows, a step at a time, into byte `At` of a stage.
template <int Width, int Group, int At>
class Stream {
  using Threads = Share<StepTile<Width>, kThreads>;
  Source<Width, Group> rows;
  ptx::Copy copies[Threads::kChunks];

 public:
  static constexpr int kEnd = At + StepTile<Width>::kBytes;
  static VARATTN_INLINE StepTile<Width> in(Shared stage) { return {stage, At}; }

  VARATTN_INLINE Stream(Source<Width, Group> rows) : rows(rows) {}

  VARATTN_INLINE void move_to(Source<Width, Group> other) { rows.move_to(other); }

  // Rows past the end load the last row again. The mask hides them, so no load needs a predicate.
  VARATTN_INLINE void start(Shared stage, Range wanted) {
    VARATTN_UNROLLED(n, Threads::kChunks) {
      const int row = lesser(wanted.begin + Threads::row(n), wanted.end - 1);
      copies[n].start(Threads::place(in(stage), n), Threads::address(rows, row, n));
    }
  }

  VARATTN_INLINE void finish(Shared stage) const {
    VARATTN_UNROLLED(n, Threads::kChunks) copies[n].finish(Threads::place(in(stage), n));
  }
};

// Two matrices and two stages: one is read while the other fills, with one barrier a step.
template <int Group, int StatsBytes = 0>
class Pipeline {
  using A = Stream<kHeadSize, Group, 0>;
  using B = Stream<kValueSize, Group, A::kEnd>;
  static constexpr int kStageBytes =
      B::kEnd + StatsBytes > kWarps * kStagingBytes ? B::kEnd + StatsBytes : kWarps * kStagingBytes;
  static_assert(kStageBytes % 128 == 0, "a tile starts at bank 0");

  A a_stream;
  B b_stream;
  Range ahead;         // the rows from the filling stage's first on
  Shared both, ready;  // the sum of the stages' addresses, and the one that is read

  VARATTN_INLINE Shared filling() const { return both - ready; }

  VARATTN_INLINE void fetch() {
    if (ahead.empty()) return;
    a_stream.start(filling(), ahead);
    b_stream.start(filling(), ahead);
  }

 public:
  VARATTN_INLINE Pipeline(Source<kHeadSize, Group> a, Source<kValueSize, Group> b, Range rows)
      : a_stream(a), b_stream(b), ahead(rows) {
    __shared__ __align__(128) char stages[kParts * 2 * kStageBytes];
    ready = __cvta_generic_to_shared(stages) + part() * 2 * kStageBytes;
    both = 2 * ready + kStageBytes;
    fetch();
  }

  // Goes on with other rows of the same tensors, after the last step of those before.
  VARATTN_INLINE void restart(Source<kHeadSize, Group> a, Source<kValueSize, Group> b, Range rows) {
    a_stream.move_to(a), b_stream.move_to(b), ahead = rows;
    fetch();
  }

  // Makes the filling stage the one that is read. The barrier frees the other for the next step.
  VARATTN_INLINE void advance() {
    a_stream.finish(filling());
    b_stream.finish(filling());
    ptx::wait_for_copies();
    __syncthreads();
    ready = filling(), ahead.begin += kStep;
    fetch();
  }

  VARATTN_INLINE auto a() const { return A::in(ready); }
  VARATTN_INLINE auto b() const { return B::in(ready); }

  // Each stage has StatsBytes for the caller's per-row statistics.
  VARATTN_INLINE Shared stats() const { return ready + B::kEnd; }
  VARATTN_INLINE Shared next_stats() const { return filling() + B::kEnd; }

  // A warp's own shared memory, for moving its rows between global memory and registers. It borrows
  // the stage that is idle: one before the first step, and the other after the last.
  VARATTN_INLINE Shared staging_buffer() const { return ready + warp_in_part() * kStagingBytes; }
  VARATTN_INLINE Shared final_staging_buffer() const {
    return filling() + warp_in_part() * kStagingBytes;
  }
};

}  // namespace varattn
