// A consumer's matrices in registers, tiles in shared memory, and the products between them.
#pragma once

#include "hopper/ptx.cuh"
#include "hopper/variant.cuh"

namespace varattn {

// A thread holds a part of two of its warpgroup's 64 rows.
constexpr int kLaneRows = 2;
VARATTN_INLINE int first_row_of_warp() { return threadIdx.x % kGroupThreads / kWarpSize * 16; }
VARATTN_INLINE int row_in_tile(int i) { return first_row_of_warp() + row_in_warp(i); }

// 64 rows of 16-bit floats, as the left side of a product.
template <int Width>
struct Operand {
  static constexpr int kPairs = Width / 8;  // that a lane holds of each row
  ptx::Pair x[Width / 4];

  VARATTN_INLINE ptx::Pair& pair(int i, int j) { return x[2 * j + i]; }

  // Columns 16 k to 16 k + 15.
  VARATTN_INLINE Chunk along_head(int k) const {
    return {x[4 * k], x[4 * k + 1], x[4 * k + 2], x[4 * k + 3]};
  }

  VARATTN_INLINE void pin() { VARATTN_UNROLLED(e, Width / 4) ptx::pin(x[e]); }
};

// 64 rows of floats, as the result of a product.
template <int Width>
struct Sums {
  static constexpr int kColumns = Width / 4;  // that a lane holds of each row
  float x[Width / 2];

  VARATTN_INLINE float& operator()(int i, int j) { return x[j / 2 * 4 + 2 * i + j % 2]; }

  VARATTN_INLINE void pin() { VARATTN_UNROLLED(e, Width / 2) ptx::pin(x[e]); }

  VARATTN_INLINE Operand<Width> rounded() const {
    Operand<Width> operand;
    VARATTN_UNROLLED(e, Width / 4) operand.x[e] = ptx::pack(x[2 * e], x[2 * e + 1]);
    return operand;
  }
};

// How to turn a row's sums into its result. A row that is not kept is zeros, even if it held NaN.
struct RowFinish {
  bool kept;
  float factor;
};

// A tile is cut into panels, each as wide as the swizzle that TMA writes and wgmma reads.
constexpr int kPanelColumns = kHeadSize % 64 ? 32 : 64, kPanels = kHeadSize / kPanelColumns;
constexpr int kPanelRowBytes = 2 * kPanelColumns, kHeadBytes = 2 * kHeadSize;

// `Height` heads in shared memory, one in each row.
template <int Height>
struct SharedTile {
  static constexpr int kBytes = Height * kHeadBytes, kPanelBytes = Height * kPanelRowBytes;
  Shared address;  // a multiple of 1,024

  // The tile that lies n tiles further on.
  VARATTN_INLINE SharedTile operator+(int n) const { return {address + n * kBytes}; }

  VARATTN_INLINE Shared panel(int n) const { return address + n * kPanelBytes; }

  // The tile's columns from this one on, which starts a panel.
  VARATTN_INLINE SharedTile from_column(int column) const {
    return {panel(column / kPanelColumns)};
  }

  // Columns 16 k to 16 k + 15, for a product that sums over the head.
  VARATTN_INLINE ptx::Descriptor along_head(int k) const {
    return descriptor(16 * k / kPanelColumns * kPanelBytes + 16 * k % kPanelColumns * 2);
  }

  // Rows 16 k to 16 k + 15, for a product that sums over the rows.
  VARATTN_INLINE ptx::Descriptor along_rows(int k) const {
    return descriptor(16 * k * kPanelRowBytes);
  }

  VARATTN_INLINE Operand<kHeadSize> to_registers() const {
    Operand<kHeadSize> operand;
    VARATTN_UNROLLED(k, kHeadSize / 16) {
      const Chunk c = chunk(k);
      ptx::Pair* to = operand.x + 4 * k;
      to[0] = c.x, to[1] = c.y, to[2] = c.z, to[3] = c.w;
    }
    return operand;
  }

  // This lane's share of columns 16 k to 16 k + 15.
  VARATTN_INLINE Chunk chunk(int k) const { return ptx::load_matrices(matrix_row(k)); }

  template <int Width>
  VARATTN_INLINE void write(Sums<Width>& sums, const RowFinish (&rows)[kLaneRows]) const {
    const auto pair = [&](int i, int j) {
      const float factor = rows[i].factor;
      const ptx::Pair scaled = ptx::pack(sums(i, j) * factor, sums(i, j + 1) * factor);
      return rows[i].kept ? scaled : 0;
    };
    VARATTN_UNROLLED(k, Width / 16) {
      const int j = 4 * k;
      ptx::store_matrices(matrix_row(k), {pair(0, j), pair(1, j), pair(0, j + 2), pair(1, j + 2)});
    }
  }

 private:
  // In units of 16 bytes, its fields are the start, the distance between panels and that between
  // groups of eight rows. Its top two bits name the swizzle. Adding to the low word alone saves
  // an instruction for each product.
  VARATTN_INLINE ptx::Descriptor descriptor(int offset) const {
    constexpr unsigned kSwizzle = kPanelRowBytes == 128 ? 1 : 2;
    constexpr ptx::Descriptor kHighWord = kSwizzle << 30 | 8 * kPanelRowBytes / 16;
    return kHighWord << 32 | (address / 16 + (offset / 16 + (kPanelBytes / 16 << 16)));
  }

  // The 16 bytes that this lane names to ldmatrix or stmatrix. The swizzle XORs the index of a
  // chunk in its row with the low bits of its offset / 128.
  VARATTN_INLINE Shared matrix_row(int k) const {
    constexpr int kChunks = kPanelRowBytes / 16;
    const unsigned row = (first_row_of_warp() + lane() % 16) * kPanelRowBytes;
    const unsigned first = row + (lane() / 16 ^ row / 128 % kChunks) * 16;
    return panel(2 * k / kChunks) + (first ^ 2 * k % kChunks * 16);
  }
};

using RowTile = SharedTile<kRows>;
using StepTile = SharedTile<kStep>;

// A consumer's rows as the left side of every step's product, wherever the variant keeps them.
VARATTN_INLINE auto resident(RowTile tile) {
  if constexpr (kInRegisters) return tile.to_registers();
  else return tile;
}

// Issues and commits sums = rows columns'. Each side has one head in each row.
template <class Left>
VARATTN_INLINE void issue_row_products(Sums<kStep>& sums, const Left& rows, StepTile columns) {
  VARATTN_UNROLLED(k, kHeadSize / 16) {
    ptx::Wgmma<kStep>::issue<false>(sums.x, rows.along_head(k), columns.along_head(k), k > 0);
  }
  ptx::wgmma_commit();
}

// Issues and commits sums += weights values.
template <int Width>
VARATTN_INLINE void issue_weighted_sum(Sums<Width>& sums, const Operand<kStep>& weights,
                                       StepTile values) {
  constexpr int kPart = Width < 128 ? Width : 128;  // the widest product that ptx.cuh has
  VARATTN_UNROLLED(k, kStep / 16) VARATTN_UNROLLED(part, Width / kPart) {
    const ptx::Descriptor right = values.from_column(part * kPart).along_rows(k);
    ptx::Wgmma<kPart>::template issue<true>(sums.x + part * kPart / 2, weights.along_head(k), right,
                                            true);
  }
  ptx::wgmma_commit();
}

// Comes before products are issued. It takes the matrices of theirs that other code has written.
template <class... Matrices>
VARATTN_INLINE void begin_products(Matrices&... matrices) {
  (matrices.pin(), ...);
  ptx::wgmma_fence();
}

// Waits for all but the latest `Running` commits. It takes the matrices that are then free.
template <int Running, class... Matrices>
VARATTN_INLINE void await_products(Matrices&... matrices) {
  ptx::wgmma_wait<Running>();
  (matrices.pin(), ...);
}

}  // namespace varattn
