// The rings of stages in shared memory, through which the warps of a block pass tiles and notes.
#pragma once

#include "hopper/schedule.cuh"
#include "hopper/tiles.cuh"

namespace varattn {

constexpr int kSharedBytes = 227 * 1024;  // all that a block may have

VARATTN_INLINE Shared shared_memory() {
  extern __shared__ __align__(1024) char memory[];
  return __cvta_generic_to_shared(memory);
}

// One use of one stage. The loader claims and fills it, and the consumers wait for it and then
// release it. An item's stage then holds its results, and the storer frees it when they are sent.
struct Stage {
  static constexpr int kNotesOffset = 32, kHeaderBytes = 64;  // three barriers, and then the notes
  Shared tiles, header;
  unsigned parity;  // of the number of times that the stage was used before

  VARATTN_INLINE ptx::Barrier filled() const { return {header}; }
  VARATTN_INLINE ptx::Barrier released() const { return {header + 8}; }
  VARATTN_INLINE ptx::Barrier freed() const { return {header + 16}; }
  VARATTN_INLINE Shared statistics() const { return header + kHeaderBytes; }

  // The loader's lanes write notes and copy statistics, and then call this. One of them goes on to
  // `load`, which starts TMA loads of this many bytes.
  template <class Load>
  VARATTN_INLINE void fill(int bytes, Load load) const {
    __syncwarp();
    if (ptx::elect_one()) filled().arrive_and_expect(bytes), load();
  }

  VARATTN_INLINE void wait() const { filled().wait(parity); }

  // ptxas moves a wait for a product above the arithmetic that is meant to hide the product, unless
  // a branch lies between. Waiting again for a stage that is still held is such a branch.
  template <class Matrix>
  VARATTN_INLINE void finish_arithmetic_on(Matrix& matrix) const {
    matrix.pin();
    wait();
  }

  VARATTN_INLINE void release() const {
    __syncwarp();
    if (lane() == 0) released().arrive();
  }

  VARATTN_INLINE void write(const ItemNote& note) const {
    if (lane() != 0) return;
    write_words(0, note.kv_head, note.first, note.end, note.live_end);
    write_words(1, note.seeing.begin, note.seeing.end, note.has_steps, 0);
  }

  VARATTN_INLINE void write(const StepNote& note) const {
    if (lane() >= kConsumers) return;
    write_words(lane(), note.flags, note.live, note.other_live, note.right);
  }

  VARATTN_INLINE ItemNote item_note() const {
    const Chunk a = read_words(0), b = read_words(1);
    return {int(a.x), int(a.y), int(a.z), int(a.w), {int(b.x), int(b.y)}, int(b.z)};
  }

  VARATTN_INLINE StepNote step_note(int consumer) const {
    const Chunk words = read_words(consumer);
    return {int(words.x), int(words.y), int(words.z), int(words.w)};
  }

 private:
  VARATTN_INLINE void write_words(int n, unsigned x, unsigned y, unsigned z, unsigned w) const {
    ptx::store_shared(header + kNotesOffset + 16 * n, Chunk{x, y, z, w});
  }
  VARATTN_INLINE Chunk read_words(int n) const {
    return ptx::load_shared(header + kNotesOffset + 16 * n);
  }
};

// Each warp has its own copy, and all of them visit the stages in the same order.
template <int Stages, int FirstTile, int TileBytes, int FirstHeader, int HeaderBytes>
class Ring {
  int index = 0;
  unsigned parity = 0;

 public:
  static constexpr int kStages = Stages;

  static VARATTN_INLINE Stage stage(int n, unsigned parity = 0) {
    const Shared base = shared_memory();
    return {base + FirstTile + n * TileBytes, base + FirstHeader + n * HeaderBytes, parity};
  }

  VARATTN_INLINE Stage next() {
    const Stage now = stage(index, parity);
    if (++index == Stages) index = 0, parity ^= 1;
    return now;
  }

  // For the consumers: the next stage, once it is filled.
  VARATTN_INLINE Stage take() {
    const Stage now = next();
    now.wait();
    return now;
  }

  // For the loader: the next stage of the steps' ring, once the consumers have released it.
  VARATTN_INLINE Stage claim() {
    const Stage now = next();
    now.released().wait(now.parity ^ 1);
    return now;
  }
};

// Shared memory holds the items' tiles, the steps' tiles, and then the stages' headers. The
// arguments are the bytes in one stage. The steps get all the room that the items leave.
template <int ItemTiles, int ItemStatistics, int StepTiles, int StepStatistics>
struct Rings {
  static constexpr int kItemHeader = Stage::kHeaderBytes + ItemStatistics;
  static constexpr int kStepHeader = Stage::kHeaderBytes + StepStatistics;
  static constexpr int kStepStages =
      (kSharedBytes - kItemStages * (ItemTiles + kItemHeader)) / (StepTiles + kStepHeader);
  static constexpr int kHeaders = kItemStages * ItemTiles + kStepStages * StepTiles;
  static_assert(kStepStages >= 2, "a consumer holds two stages at once");

  using Items = Ring<kItemStages, 0, ItemTiles, kHeaders, kItemHeader>;
  using Steps = Ring<kStepStages, kItemStages * ItemTiles, StepTiles,
                     kHeaders + kItemStages * kItemHeader, kStepHeader>;
};

}  // namespace varattn
