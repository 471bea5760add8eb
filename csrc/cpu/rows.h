// Moves rows between the caller's tensors and float32 scratch space.
#pragma once

#include "prefetch.h"
#include "task.h"
#include "vec.h"

namespace varattn::VARATTN_ISA {

// Copying a row asks for a later one, which the Prefetcher may have had no time to fetch.
constexpr int kRowsAhead = 6;
constexpr int kPanelPitch = kPanel + 16;  // see pitch_for

VARATTN_INLINE int vectors_for(int floats) { return (floats + kLanes - 1) / kLanes; }

// Floats between packed rows: whole vectors, and not a power of two that would crowd cache sets.
VARATTN_INLINE int pitch_for(int size) {
  const int padded = vectors_for(size) * kLanes;
  return padded % 128 ? padded : padded + 16;
}

VARATTN_INLINE void fill(float* to, int vectors, float value) {
  for (int i = 0; i < vectors; ++i) store(to + i * kLanes, splat(value));
}

// Of two packed rows.
VARATTN_INLINE float dot_of_rows(const float* a, const float* b, int size) {
  Vec products = {};
  for (int d = 0; d < size; d += kLanes) products = fma(load(a + d), load(b + d), products);
  return sum_of_lanes(products);
}

// A vector of the caller's elements.
VARATTN_INLINE Vec widen(Dtype dtype, const char* from) {
  if (dtype == Dtype::float32) return load(from);
  const Halves x = load<Halves>(from);
  return dtype == Dtype::float16 ? from_float16(x) : from_bfloat16(x);
}

// One of the caller's tensors. In scratch space its rows are padded with zeros to whole vectors.
class Tensor {
 public:
  Tensor(const Rows& rows, Dtype dtype, int size)
      : rows_(rows), dtype_(dtype), size_(size), bytes_(dtype == Dtype::float32 ? 4 : 2) {}

  VARATTN_INLINE void read(Offset token, Offset head, float* to) const {
    const char* from = address(token, head);
    const int whole = size_ / kLanes * kLanes;
    for (int i = 0; i < whole; i += kLanes) store(to + i, widen(dtype_, from + i * bytes_));
    if (whole == size_) return;
    char tail[sizeof(Vec)] = {};
    std::memcpy(tail, from + whole * bytes_, (size_ - whole) * bytes_);
    store(to + whole, widen(dtype_, tail));
  }

  VARATTN_INLINE void write(Offset token, Offset head, const float* from, float factor) const {
    char* to = address(token, head);
    const int whole = size_ / kLanes * kLanes;
    for (int i = 0; i < whole; i += kLanes) narrow(to + i * bytes_, load(from + i) * factor);
    if (whole == size_) return;
    char tail[sizeof(Vec)];
    narrow(tail, load(from + whole) * factor);
    std::memcpy(to + whole * bytes_, tail, (size_ - whole) * bytes_);
  }

  VARATTN_INLINE void prefetch(Offset token, Offset head) const {
    const char* row = address(token, head);
    for (int i = 0; i < size_ * bytes_; i += 64) __builtin_prefetch(row + i);
  }

  // `count` rows from this token's `head + member` on, `group` to a token.
  VARATTN_INLINE Stream stream(Offset token, Offset head, int member, int group, int count) const {
    return {address(token, head), rows_.token_stride * bytes_, rows_.head_stride * bytes_,
            group, member, size_ * bytes_, count};
  }

  VARATTN_INLINE Tensor moved_by(Offset elements) const {
    Tensor moved = *this;
    moved.rows_.data = static_cast<char*>(rows_.data) + elements * bytes_;
    return moved;
  }

  VARATTN_INLINE char* address(Offset token, Offset head) const {
    return static_cast<char*>(rows_.data) +
           (token * rows_.token_stride + head * rows_.head_stride) * bytes_;
  }

 private:
  VARATTN_INLINE void narrow(char* to, Vec x) const {
    if (dtype_ == Dtype::float32) return store(to, x);
    store(to, dtype_ == Dtype::float16 ? to_float16(x) : to_bfloat16(x));
  }

  Rows rows_;
  Dtype dtype_;
  int size_, bytes_;
};

// One sequence's keys and values. A pack counts as a cache of one page.
class KeysAndValues {
 public:
  KeysAndValues(const Params& p, int sequence)
      : p_(p),
        sequence_(sequence),
        start_(boundary(p.keys, sequence)),
        k_(p.k, p.dtype, p.head_size),
        v_(p.v, p.dtype, p.value_size) {}

  VARATTN_INLINE PageSlot find(int key) const {
    return p_.cache.table ? find_in_cache(p_, sequence_, key) : PageSlot{0, start_ + key};
  }

  // The page that holds a key. Its tokens are the slots.
  VARATTN_INLINE Tensor keys(PageSlot at) const {
    return k_.moved_by(at.page * p_.cache.k_page_stride);
  }
  VARATTN_INLINE Tensor values(PageSlot at) const {
    return v_.moved_by(at.page * p_.cache.v_page_stride);
  }

 private:
  const Params& p_;
  const int sequence_, start_;
  const Tensor k_, v_;
};

// The floats that `rows`, a whole number of panels, take as (size, kPanelPitch) panels.
VARATTN_INLINE int panel_floats(int rows, int size) {
  return rows / kPanel * kPanelPitch * vectors_for(size) * kLanes;
}

// Turns `count` packed rows into the columns of a panel. Spare lanes become 0.
inline void transpose_rows(const float* rows, int count, int size, float* panel) {
  const int pitch = pitch_for(size);
  for (int first = 0; first < count; first += kLanes) {
    for (int d = 0; d < size; d += kLanes) {
      Vec square[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        square[i] = first + i < count ? load(rows + (first + i) * pitch + d) : Vec{};
      }
      transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) store(panel + (d + i) * kPanelPitch + first, square[i]);
    }
  }
}

// Hands out pieces of a thread's scratch space. With no base it only counts.
class Arena {
 public:
  explicit Arena(float* base) : base_(base) {}

  template <class T = float>
  T* take(Offset count) {
    static_assert(sizeof(T) == sizeof(float));
    float* piece = base_ ? base_ + used_ : nullptr;
    used_ += (count + 15) / 16 * 16;  // keeps each piece on a cache line
    return reinterpret_cast<T*>(piece);
  }

  Offset used() const { return used_; }

 private:
  float* base_;
  Offset used_ = 0;
};

}  // namespace varattn::VARATTN_ISA
