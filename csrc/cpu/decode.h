// Decoding: a few rows against one split of their keys, and the merge of the splits.
//
// It is bound by memory, so it reads each key in place, once, and packs nothing. Where the other
// passes hold many rows in a vector, here a vector holds a piece of one head.
#pragma once

#include "forward.h"

namespace varattn::VARATTN_ISA {

constexpr int kDecodeBlock = 32;  // keys between two updates of the softmax
constexpr int kDecodeStrip = 4;   // rows that share each load of a key

struct DecodeScratch {
  float* q;         // (kDecodeHeads, rows, pitch)
  float *k, *v;     // (kDecodeBlock, pitch), used only for heads that end inside a vector
  float* products;  // (kDecodeStrip, kDecodeBlock) vectors, whose lanes add up to q.k
  float* weights;   // (kDecodeStrip, kDecodeBlock)

  DecodeScratch(Arena& arena, const Params& p)
      : q(arena.take(lesser(kDecodeHeads, p.kv_heads) * p.decode_rows * pitch_for(p.head_size))),
        k(arena.take(kDecodeBlock * pitch_for(p.head_size))),
        v(arena.take(kDecodeBlock * pitch_for(p.value_size))),
        products(arena.take(kDecodeStrip * kDecodeBlock * kLanes)),
        weights(arena.take(kDecodeStrip * kDecodeBlock)) {}
};

// Where a block's keys, or its values, lie under one head.
struct BlockRows {
  const char* const* of_first_head;
  Offset head_bytes;
  VARATTN_INLINE const char* operator[](int j) const { return of_first_head[j] + head_bytes; }
};

// One block of keys under one head, and the one to fetch meanwhile.
struct Step {
  Range keys;
  BlockRows k, v, next_k, next_v;
};

template <Dtype kDtype>
constexpr int kVectorBytes = kLanes * (kDtype == Dtype::float32 ? 4 : 2);

// Asks for the cache line that vector n of a row starts, if it starts one.
template <Dtype kDtype>
VARATTN_INLINE void fetch_vector(const char* row, int n) {
  const int at = n * kVectorBytes<kDtype>;
  if (at % 64 == 0) __builtin_prefetch(row + at, 0, 2);
}

template <Dtype kDtype, int kRows>
VARATTN_INLINE void multiply_keys(const Step& step, const float* q, int size, float* products) {
  constexpr int kKeys = kRegisters / 8;
  const int pitch = pitch_for(size), vectors = vectors_for(size);
  for (int first = 0; first < kDecodeBlock; first += kKeys) {
    Vec sum[kRows][kKeys] = {};
    for (int n = 0; n < vectors; ++n) {
#pragma GCC unroll 4
      for (int j = 0; j < kKeys; ++j) {
        fetch_vector<kDtype>(step.next_k[first + j], n);
        const Vec key = widen(kDtype, step.k[first + j] + n * kVectorBytes<kDtype>);
#pragma GCC unroll 4
        for (int r = 0; r < kRows; ++r) {
          sum[r][j] = fma(load(q + r * pitch + n * kLanes), key, sum[r][j]);
        }
      }
    }
#pragma GCC unroll 4
    for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
      for (int j = 0; j < kKeys; ++j) {
        store(products + (r * kDecodeBlock + first + j) * kLanes, sum[r][j]);
      }
    }
  }
}

// out = rescale * out + weights V, in kVectors of the columns from vector `first` on.
template <Dtype kDtype, int kRows, int kVectors>
VARATTN_INLINE void add_values(const Step& step, const float* weights, const Vec* rescale,
                               float* out, int pitch, int first) {
  Vec sum[kRows][kVectors] = {};
  for (int j = 0; j < step.keys.size(); ++j) {
#pragma GCC unroll 4
    for (int n = 0; n < kVectors; ++n) {
      fetch_vector<kDtype>(step.next_v[j], first + n);
      const Vec value = widen(kDtype, step.v[j] + (first + n) * kVectorBytes<kDtype>);
#pragma GCC unroll 4
      for (int r = 0; r < kRows; ++r) {
        sum[r][n] = fma(splat(weights[r * kDecodeBlock + j]), value, sum[r][n]);
      }
    }
  }
#pragma GCC unroll 4
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
    for (int n = 0; n < kVectors; ++n) {
      float* const at = out + r * pitch + (first + n) * kLanes;
      store(at, fma(load(at), rescale[r], sum[r][n]));
    }
  }
}

class Decoder {
 public:
  Decoder(const Params& params, const DecodeTask& given, const DecodeScratch& scratch)
      : p(params), task(given), s(scratch), band(own_band(p, task.sequence)) {}

  void run() const {
    const Tensor q(p.q, p.dtype, p.head_size);
    const int first_token = tokens_of(p.queries, task.sequence).begin;
    for (int h = task.kv_heads.begin; h < task.kv_heads.end; ++h) {
      for (int r = 0; r < rows; ++r) {
        q.read(first_token + r / p.group, h * p.group + r % p.group, q_of(h, r));
        fill(partial_of(h, r), partial_floats(p) / kLanes, 0);
        store(partial_of(h, r) + kPartialMax, splat(kLowest));
      }
    }

    const Offset bytes = p.dtype == Dtype::float32 ? 4 : 2;
    const Offset k_bytes = p.k.head_stride * bytes, v_bytes = p.v.head_stride * bytes;
    Addresses both[2], *now = both, *next = both + 1;
    find(task.keys.begin, *now);
    for (int first = task.keys.begin; first < task.keys.end; first += kDecodeBlock) {
      const Range keys{first, lesser(first + kDecodeBlock, task.keys.end)};
      find(keys.end, *next);
      for (int h = task.kv_heads.begin; h < task.kv_heads.end; ++h) {
        const bool last = h + 1 == task.kv_heads.end;
        const Addresses& later = last ? *next : *now;
        const int later_head = last ? task.kv_heads.begin : h + 1;
        take(h, {keys,
                 {now->k, h * k_bytes},
                 {now->v, h * v_bytes},
                 {later.k, later_head * k_bytes},
                 {later.v, later_head * v_bytes}});
      }
      std::swap(now, next);
    }
  }

 private:
  struct Addresses {
    const char *k[kDecodeBlock], *v[kDecodeBlock];
  };

  const Params& p;
  const DecodeTask& task;
  const DecodeScratch& s;
  const Band band;
  const int rows = band.queries * p.group;

  float* q_of(int head, int row) const {
    return s.q + ((head - task.kv_heads.begin) * rows + row) * pitch_for(p.head_size);
  }

  float* partial_of(int head, int row) const {
    return task.partials + Offset((head - task.kv_heads.begin) * rows + row) * partial_floats(p);
  }

  // Past the split's end it gives the last key again, which the mask hides.
  void find(int first, Addresses& found) const {
    const KeysAndValues source(p, task.sequence);
    for (int j = 0; j < kDecodeBlock; ++j) {
      const PageSlot at = source.find(lesser(first + j, task.keys.end - 1));
      found.k[j] = source.keys(at).address(at.slot, 0);
      found.v[j] = source.values(at).address(at.slot, 0);
    }
  }

  void take(int head, Step step) const {
    if (p.head_size % kLanes || p.value_size % kLanes) {
      Addresses packed;
      step.k = step.next_k = pack(step.k, p.head_size, s.k, packed.k);
      step.v = step.next_v = pack(step.v, p.value_size, s.v, packed.v);
      return take<Dtype::float32>(head, step);
    }
    if (p.dtype == Dtype::float32) return take<Dtype::float32>(head, step);
    if (p.dtype == Dtype::float16) return take<Dtype::float16>(head, step);
    take<Dtype::bfloat16>(head, step);
  }

  BlockRows pack(BlockRows from, int size, float* to, const char** addresses) const {
    for (int j = 0; j < kDecodeBlock; ++j, to += pitch_for(size)) {
      Tensor({const_cast<char*>(from[j]), 0, 0}, p.dtype, size).read(0, 0, to);
      addresses[j] = reinterpret_cast<const char*>(to);
    }
    return {addresses, 0};
  }

  template <Dtype kDtype>
  void take(int head, const Step& step) const {
    static constexpr void (Decoder::*strips[kDecodeStrip])(int, int, const Step&) const = {
        &Decoder::take_strip<kDtype, 1>, &Decoder::take_strip<kDtype, 2>,
        &Decoder::take_strip<kDtype, 3>, &Decoder::take_strip<kDtype, 4>};
    for (int r = 0; r < rows; r += kDecodeStrip) {
      (this->*strips[lesser(kDecodeStrip, rows - r) - 1])(head, r, step);
    }
  }

  template <Dtype kDtype, int kRows>
  void take_strip(int head, int first_row, const Step& step) const {
    multiply_keys<kDtype, kRows>(step, q_of(head, first_row), p.head_size, s.products);
    Vec rescale[kRows];
    for (int r = 0; r < kRows; ++r) rescale[r] = update_row(head, first_row + r, r, step.keys);

    float* const out = partial_of(head, first_row) + kPartialOut;
    const int vectors = vectors_for(p.value_size), pitch = partial_floats(p);
    int n = 0;
    for (; n + kWidth <= vectors; n += kWidth) {
      add_values<kDtype, kRows, kWidth>(step, s.weights, rescale, out, pitch, n);
    }
    for (; n < vectors; ++n) add_values<kDtype, kRows, 1>(step, s.weights, rescale, out, pitch, n);
  }

  // Turns the products of the strip's nth row into weights, and updates its maximum and its sum.
  // Gives the factor for what the row has summed so far.
  Vec update_row(int head, int row, int nth, Range keys) const {
    constexpr int kVectors = kDecodeBlock / kLanes;
    const int query = row / p.group, query_head = head * p.group + row % p.group;
    const Range seen = overlap(band.keys_of_query(query), keys);
    float* const partial = partial_of(head, row);
    const Vec old_max = load(partial + kPartialMax);
    Vec logits[kVectors], row_max = old_max;
    for (int n = 0; n < kVectors; ++n) {
      const Ints key = lane_numbers() + (keys.begin + n * kLanes);
      Vec x = sums_of_lanes(s.products + (nth * kDecodeBlock + n * kLanes) * kLanes);
      if (p.softcap > 0) x = tanh(x * (p.scale / p.softcap)) * (p.softcap / p.scale);
      if (p.slopes) {
        const Vec slope = splat(p.slopes[task.sequence * p.slopes_stride + query_head]);
        x = fma(-slope, abs(__builtin_convertvector(band.position(query) - key, Vec)), x);
      }
      logits[n] = (key >= seen.begin) & (key < seen.end) ? x : splat(-kInfinity);
      row_max = max(logits[n], row_max);
    }
    row_max = max_of_lanes(row_max);

    const float to_log2 = p.scale * kLog2E;
    const Vec rescale = exp2((old_max - row_max) * to_log2);
    Vec row_sum = load(partial + kPartialSum) * rescale;
    for (int n = 0; n < kVectors; ++n) {
      const Vec weight = exp2((logits[n] - row_max) * to_log2);
      store(s.weights + nth * kDecodeBlock + n * kLanes, weight);
      row_sum += weight;
    }
    store(partial + kPartialMax, row_max);
    store(partial + kPartialSum, row_sum);
    return rescale;
  }
};

inline void decode(const Params& p, const DecodeTask& task, float* scratch) {
  Arena arena(scratch);
  const DecodeScratch s(arena, p);
  Decoder(p, task, s).run();
}

// `task` is a sequence's first split. The others' partial results follow its own.
inline void merge(const Params& p, const DecodeTask& task, int splits, float* out) {
  const Range queries = tokens_of(p.queries, task.sequence);
  const int rows = queries.size() * p.group, vectors = vectors_for(p.value_size);
  const Offset split_floats = Offset(task.kv_heads.size()) * rows * partial_floats(p);
  const float to_log2 = p.scale * kLog2E;
  const float* first = task.partials;
  for (int h = task.kv_heads.begin; h < task.kv_heads.end; ++h) {
    for (int r = 0; r < rows; ++r, first += partial_floats(p)) {
      const int head = h * p.group + r % p.group;
      const Vec sink = splat(p.sinks ? p.sinks[head] : -kInfinity);
      Vec row_max = max(splat(kLowest), sink);
      for (int i = 0; i < splits; ++i) {
        row_max = max(load(first + i * split_floats + kPartialMax), row_max);
      }
      float row_sum = exp2((sink - row_max) * to_log2)[0];
      fill(out, vectors, 0);
      for (int i = 0; i < splits; ++i) {
        const float* const partial = first + i * split_floats;
        const Vec weight = exp2((load(partial + kPartialMax) - row_max) * to_log2);
        row_sum += sum_of_lanes(load(partial + kPartialSum)) * weight[0];
        for (int d = 0; d < p.value_size; d += kLanes) {
          store(out + d, fma(load(partial + kPartialOut + d), weight, load(out + d)));
        }
      }
      const Offset stat = (Offset(h) * p.queries.tokens + queries.begin) * p.group + r;
      write_row(p, queries.begin + r / p.group, head, stat, out, row_max[0], row_sum);
    }
  }
}

}  // namespace varattn::VARATTN_ISA
