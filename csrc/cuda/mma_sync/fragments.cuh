// A warp's matrices in registers, a block's tiles in shared memory, and the products between them.
#pragma once

#include "mma_sync/ptx.cuh"

namespace varattn {

// A lane holds a part of kLaneRows rows, which it shares with the other three of its quad.
constexpr int kLaneRows = kWarpRows / 8;

// Rows of 16-bit elements in shared memory, in slabs that are 8 chunks wide. Neither a row nor a
// column of chunks meets a bank twice: either each row has one chunk of padding, or else chunk c
// of row r lies in place c ^ r % 8, which takes no room but more registers.
template <int Height, int Width, bool Padded>
struct SharedTile {
  static constexpr int kHeight = Height, kWidth = Width, kSlabs = (Width + 63) / 64;
  static constexpr int kRowBytes = kSlabs * 128 + Padded * 16, kBytes = Height * kRowBytes;
  Shared base;  // a multiple of 128
  int offset;   // a constant, which ends up inside the instructions

  // Chunk `chunk + right` of row `row + down`. The first of each depends on the lane, and the
  // second is a constant that shares no bit with it.
  VARATTN_INLINE Shared at(unsigned row, unsigned chunk, int down, int right) const {
    if (Padded) {
      return base + (row * kRowBytes + chunk * 16) + (offset + down * kRowBytes + right * 16);
    }
    const Shared mine = base + (row * 128 + (chunk ^ row % 8) * 16);
    return (mine ^ (down ^ right) % 8 * 16) + (offset + (right / 8 * Height + down) * 128);
  }
};

// The rows of one step. They are padded if two steps then leave half of a T4's 64 KB free.
constexpr bool kPadSteps = SharedTile<kStep, kHeadSize, true>::kBytes +
                           SharedTile<kStep, kValueSize, true>::kBytes < 16 * 1024;
template <int Width>
using StepTile = SharedTile<kStep, Width, kPadSteps>;

// The warp's rows in 16 bits, as the left side of a product. Past Width it holds zeros.
template <int Width>
struct Operand {
  static constexpr int kSquares = (Width + 15) / 16;
  Chunk squares[kWarpRows / 16][kSquares];

  // This lane's columns 2n and 2n + 1 of its row i.
  VARATTN_INLINE ptx::Pair& pair(int i, int n) {
    Chunk& square = squares[i / 2][n / 2];
    return n % 2 ? (i % 2 ? square.w : square.z) : (i % 2 ? square.y : square.x);
  }
};

// The warp's rows in float32.
template <int Width>
struct Sums {
  static constexpr int kColumns = Width / 4;  // of one row, in one lane
  float parts[kWarpRows / 16][Width / 8][4] = {};

  VARATTN_INLINE float& operator()(int i, int j) { return parts[i / 2][j / 2][i % 2 * 2 + j % 2]; }

  VARATTN_INLINE Operand<Width> rounded() {
    Operand<Width> result;
    VARATTN_UNROLLED(i, kLaneRows) VARATTN_UNROLLED(n, Width / 8) {
      result.pair(i, n) = ptx::pack((*this)(i, 2 * n), (*this)(i, 2 * n + 1));
    }
    return result;
  }

  // A row that is not live becomes 0, whatever it held.
  VARATTN_INLINE void finish_row(int i, bool live, float factor) {
    VARATTN_UNROLLED(j, kColumns) (*this)(i, j) = live ? (*this)(i, j) * factor : 0.0f;
  }
};

// a b', where b is the rows of one step.
template <int Width>
VARATTN_INLINE Sums<kStep> row_products(const Operand<Width>& a, StepTile<Width> b) {
  Sums<kStep> sums;
  const int row = lane() % 8 + lane() / 16 * 8, chunk = lane() / 8 % 2;
  VARATTN_UNROLLED(k, a.kSquares) VARATTN_UNROLLED(n, kStep / 16) {
    const Chunk square = ptx::load_matrices(b.at(row, chunk, 16 * n, 2 * k));
    VARATTN_UNROLLED(m, kWarpRows / 16) {
      ptx::multiply_add(sums.parts[m][2 * n], a.squares[m][k], square.x, square.y);
      ptx::multiply_add(sums.parts[m][2 * n + 1], a.squares[m][k], square.z, square.w);
    }
  }
  return sums;
}

// sums += weights b
template <int Width>
VARATTN_INLINE void add_weighted(Sums<Width>& sums, const Operand<kStep>& weights,
                                 StepTile<Width> b) {
  const int row = lane() % 16, chunk = lane() / 16;
  VARATTN_UNROLLED(k, kStep / 16) VARATTN_UNROLLED(n, (Width + 15) / 16) {
    const Chunk square = ptx::load_transposed_matrices(b.at(row, chunk, 16 * k, 2 * n));
    VARATTN_UNROLLED(m, kWarpRows / 16) {
      ptx::multiply_add(sums.parts[m][2 * n], weights.squares[m][k], square.x, square.y);
      if (2 * n + 1 == Width / 8) continue;
      ptx::multiply_add(sums.parts[m][2 * n + 1], weights.squares[m][k], square.z, square.w);
    }
  }
}

// The dot product of row i of two operands, in every lane of its quad.
template <int Width>
VARATTN_INLINE float row_dot(Operand<Width>& a, Operand<Width>& b, int i) {
  float sum = 0;
  VARATTN_UNROLLED(n, Width / 8) VARATTN_UNROLLED(half, 2) {
    sum += ptx::widen(a.pair(i, n) >> 16 * half) * ptx::widen(b.pair(i, n) >> 16 * half);
  }
  return quad_sum(sum);
}

}  // namespace varattn
