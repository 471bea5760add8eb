// Moves rows between global memory, shared memory and registers, 16 bytes at a time.
#pragma once

#include "fragments.cuh"
#include "mask.h"

namespace varattn {

// One sequence's rows under one key head. Row r is its token r / Group, under head r % Group.
template <int Width, int Group, class Element = unsigned short>
struct Matrix {
  const Rows& rows;
  Element* first;

  VARATTN_INLINE Matrix(const Rows& rows, int token, int head)
      : rows(rows),
        first(static_cast<Element*>(rows.data) + token * rows.token_stride +
              head * rows.head_stride) {}

  // The launcher keeps strides under 2^32, so each 64-bit product is one instruction.
  VARATTN_INLINE Element* at(unsigned r, unsigned column) const {
    char* const bytes = reinterpret_cast<char*>(first + column);
    return reinterpret_cast<Element*>(bytes + span(r / Group, rows.token_stride) +
                                      span(r % Group, rows.head_stride));
  }

 private:
  static VARATTN_INLINE unsigned long long span(unsigned count, unsigned stride) {
    return static_cast<unsigned long long>(2 * count) * stride * (sizeof(Element) / 2);
  }
};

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

  // Its address, if it is in row r. A chunk past the row's end gets that of the slab's first.
  template <class AnyMatrix>
  static VARATTN_INLINE auto* address(const AnyMatrix& matrix, int r, int n) {
    return matrix.at(r, inside(n) ? column() : 0) + slab(n);
  }

 private:
  static VARATTN_INLINE unsigned thread() { return threadIdx.x % Threads; }
  static VARATTN_INLINE int down(int n) { return n / Tile::kSlabs * (Threads / 8); }
};

// The shared memory through which one warp reads and writes its own lines.
template <int Width>
using Porch = SharedTile<kWarpLines, Width, false>;
constexpr int kWidest = kHeadSize > kValueSize ? kHeadSize : kValueSize;
constexpr int kPorchBytes = Porch<kWidest>::kBytes;

// The warp's lines of a matrix, on their way in. Several can be under way at once.
template <int Width>
class Arriving {
  using Lanes = Share<Porch<Width>, kWarpSize>;
  Chunk chunks[Lanes::kChunks];

 public:
  template <int Group>
  VARATTN_INLINE Arriving(const Matrix<Width, Group>& matrix, int first, Range wanted) {
    VARATTN_UNROLLED(n, Lanes::kChunks) {
      const int row = first + Lanes::row(n);
      chunks[n] = ptx::load_global(Lanes::address(matrix, row, n),
                                   Lanes::inside(n) && wanted.holds(row));
    }
  }

  VARATTN_INLINE Operand<Width> through(Shared porch) const {
    const Porch<Width> tile = {porch, 0};
    VARATTN_UNROLLED(n, Lanes::kChunks) ptx::store_shared(Lanes::place(tile, n), chunks[n]);
    __syncwarp();
    Operand<Width> lines;
    VARATTN_UNROLLED(m, kWarpLines / 16) VARATTN_UNROLLED(k, lines.kSquares) {
      lines.squares[m][k] = ptx::load_matrices(tile.at(lane() % 16, lane() / 16, 16 * m, 2 * k));
    }
    __syncwarp();
    return lines;
  }
};

// Rounds the warp's lines, which start at row `first`, and stores those before `end`.
template <int Width, int Group>
VARATTN_INLINE void store_lines(const Matrix<Width, Group>& matrix, int first, int end,
                                Sums<Width>& sums, Shared porch) {
  const Porch<Width> tile = {porch, 0};
  Operand<Width> lines = sums.rounded();
  VARATTN_UNROLLED(i, kLaneLines) VARATTN_UNROLLED(n, Width / 8) {
    ptx::store_shared(tile.at(lane() / 4, 0, 8 * i, n) + lane() % 4 * 4, lines.pair(i, n));
  }
  __syncwarp();
  using Lanes = Share<Porch<Width>, kWarpSize>;
  VARATTN_UNROLLED(n, Lanes::kChunks) {
    const int row = first + Lanes::row(n);
    ptx::store_global(Lanes::address(matrix, row, n), ptx::load_shared(Lanes::place(tile, n)),
                      Lanes::inside(n) && row < end);
  }
  __syncwarp();
}

// The same without rounding, for a part of a sum.
template <int Width>
VARATTN_INLINE void store_lines(const Matrix<Width, 1, float>& matrix, int first, int end,
                                Sums<Width>& sums) {
  VARATTN_UNROLLED(i, kLaneLines) {
    const int line = first + line_in_warp(i);
    if (line >= end) continue;
    VARATTN_UNROLLED(n, Width / 8) {
      float* const to = matrix.at(line, cell_in_line(0)) + 8 * n;
      *reinterpret_cast<float2*>(to) = {sums(i, 2 * n), sums(i, 2 * n + 1)};
    }
  }
}

}  // namespace varattn
