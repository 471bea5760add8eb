// Moves rows between global memory, shared memory and registers, 16 bytes at a time.
#pragma once

#include "cache.h"
#include "mma_sync/fragments.cuh"

namespace varattn {

// One sequence's rows under one key head. Row r is its token r / Group, under head r % Group.
template <int Width, int Group, class Element = unsigned short>
struct Matrix {
  const Rows& rows;
  Element* first;

  VARATTN_INLINE Matrix(const Rows& rows, int token, int head)
      : rows(rows),
        first(static_cast<Element*>(rows.data) + token * rows.token_stride +
              head * rows.head_stride + part() * Width) {}

  // The launcher keeps strides under 2^32, so each 64-bit product is one instruction.
  VARATTN_INLINE Element* at(unsigned r, unsigned column) const {
    char* const bytes = reinterpret_cast<char*>(first + column);
    return reinterpret_cast<Element*>(bytes + span(r / Group, rows.token_stride) +
                                      span(r % Group, rows.head_stride));
  }

  VARATTN_INLINE void move_to(const Matrix& other) { first = other.first; }

 private:
  static VARATTN_INLINE unsigned long long span(unsigned count, unsigned stride) {
    return static_cast<unsigned long long>(2 * count) * stride * (sizeof(Element) / 2);
  }
};

// One sequence's keys, or its values, under one key head of a cache.
template <int Width>
struct CachedMatrix {
  const Params& p;
  const Rows& rows;
  const Offset& page_stride;
  int sequence, head;

  VARATTN_INLINE unsigned short* at(unsigned key, unsigned column) const {
    const PageSlot found = find_in_cache(p, sequence, key);
    const Matrix<Width, 1> page(rows, 0, head);
    return page.at(found.slot, column) + found.page * page_stride;
  }

  VARATTN_INLINE void move_to(const CachedMatrix&) {}  // a cache holds no forest
};

// What a pipeline's rows come from. The backward never has a cache.
#if VARATTN_CACHED
template <int Width, int Group>
using Source = CachedMatrix<Width>;
#else
template <int Width, int Group>
using Source = Matrix<Width, Group>;
#endif

// Shares a tile's chunks among Threads threads, eight to a row.
template <class Tile, int Threads>
struct Share {
  static constexpr int kChunks = Tile::kHeight / (Threads / 8) * Tile::kSlabs;
  static_assert(Tile::kHeight % (Threads / 8) == 0, "every thread takes as many rows");

  // This thread's nth chunk lies in row(n), starts at element slab(n) + column(), and has place(n).
  static VARATTN_INLINE int row(int n) { return thread() / 8 + down(n); }
  static VARATTN_INLINE int slab(int n) { return n % Tile::kSlabs * 64; }
  static VARATTN_INLINE int column() { return thread() % 8 * 8; }
  static VARATTN_INLINE Shared place(Tile tile, int n) {
    return tile.at(thread() / 8, thread() % 8, down(n), slab(n) / 8);
  }

  static VARATTN_INLINE bool inside(int n) {
    return slab(n) + 64 <= Tile::kWidth || slab(n) + column() < Tile::kWidth;
  }

  // The nth chunk's global address in row r. A chunk past the row's end is redirected to the first
  // chunk of its slab, so that the address is always valid.
  template <class AnyMatrix>
  static VARATTN_INLINE auto* address(const AnyMatrix& matrix, int r, int n) {
    return matrix.at(r, inside(n) ? column() : 0) + slab(n);
  }

 private:
  static VARATTN_INLINE unsigned thread() { return threadIdx.x % Threads; }
  static VARATTN_INLINE int down(int n) { return n / Tile::kSlabs * (Threads / 8); }
};

// The shared memory through which one warp reads and writes its own rows. In a block of two parts
// there is room for one slab, so the slabs go through in rounds.
template <int Width>
using StagingTile = SharedTile<kWarpRows, Width, false>;
constexpr int kWidest = kHeadSize > kValueSize ? kHeadSize : kValueSize;
constexpr int kStagingBytes = StagingTile<kParts == 1 ? kWidest : 64>::kBytes;
template <int Width>
constexpr int kRounds = kParts == 1 ? 1 : StagingTile<Width>::kSlabs;

VARATTN_INLINE bool is_in_round(int round, int column) {
  return kParts == 1 || column / 64 == round;
}

// A load of the warp's rows that has been issued and not yet waited for. Several can overlap.
template <int Width>
class PendingLoad {
  using Lanes = Share<StagingTile<Width>, kWarpSize>;
  Chunk chunks[Lanes::kChunks];

 public:
  template <int Group>
  VARATTN_INLINE PendingLoad(const Matrix<Width, Group>& matrix, int first, Range wanted) {
    VARATTN_UNROLLED(n, Lanes::kChunks) {
      const int row = first + Lanes::row(n);
      chunks[n] = ptx::load_global(Lanes::address(matrix, row, n),
                                   Lanes::inside(n) && wanted.holds(row));
    }
  }

  VARATTN_INLINE Operand<Width> to_registers(Shared staging) const {
    Operand<Width> rows;
    VARATTN_UNROLLED(round, kRounds<Width>) {
      const StagingTile<Width> tile = {staging, -round * kStagingBytes};
      VARATTN_UNROLLED(n, Lanes::kChunks) {
        if (is_in_round(round, Lanes::slab(n))) ptx::store_shared(Lanes::place(tile, n), chunks[n]);
      }
      __syncwarp();
      VARATTN_UNROLLED(m, kWarpRows / 16) VARATTN_UNROLLED(k, rows.kSquares) {
        if (!is_in_round(round, 16 * k)) continue;
        rows.squares[m][k] = ptx::load_matrices(tile.at(lane() % 16, lane() / 16, 16 * m, 2 * k));
      }
      __syncwarp();
    }
    return rows;
  }
};

// Rounds the warp's rows, which start at row `first`, and stores those before `end`.
template <int Width, int Group>
VARATTN_INLINE void store_rows(const Matrix<Width, Group>& matrix, int first, int end,
                                Sums<Width>& sums, Shared staging) {
  using Lanes = Share<StagingTile<Width>, kWarpSize>;
  Operand<Width> rows = sums.rounded();
  VARATTN_UNROLLED(round, kRounds<Width>) {
    const StagingTile<Width> tile = {staging, -round * kStagingBytes};
    VARATTN_UNROLLED(i, kLaneRows) VARATTN_UNROLLED(n, Width / 8) {
      if (!is_in_round(round, 8 * n)) continue;
      ptx::store_shared(tile.at(lane() / 4, 0, 8 * i, n) + lane() % 4 * 4, rows.pair(i, n));
    }
    __syncwarp();
    VARATTN_UNROLLED(n, Lanes::kChunks) {
      if (!is_in_round(round, Lanes::slab(n))) continue;
      const int row = first + Lanes::row(n);
      ptx::store_global(Lanes::address(matrix, row, n), ptx::load_shared(Lanes::place(tile, n)),
                        Lanes::inside(n) && row < end);
    }
    __syncwarp();
  }
}

// The same without rounding, for one split's float32 partial sums.
template <int Width>
VARATTN_INLINE void store_rows(const Matrix<Width, 1, float>& matrix, int first, int end,
                                Sums<Width>& sums) {
  VARATTN_UNROLLED(i, kLaneRows) {
    const int row = first + row_in_warp(i);
    if (row >= end) continue;
    VARATTN_UNROLLED(n, Width / 8) {
      float* const to = matrix.at(row, column_in_row(0)) + 8 * n;
      *reinterpret_cast<float2*>(to) = {sums(i, 2 * n), sums(i, 2 * n + 1)};
    }
  }
}

}  // namespace varattn
