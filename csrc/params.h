// One attention call as plain data. varattn/backends/call.py gives the meaning of each field, and
// varattn/backends/params.py has the same layout.
#pragma once

#ifdef __CUDACC__
#define VARATTN_INLINE __device__ __forceinline__
#else
// Always inlined: an out-of-line copy could come from a file built for a wider instruction set.
#define VARATTN_INLINE inline __attribute__((always_inline))
#endif

namespace varattn {

using Offset = long long;

constexpr int kUnbounded = 0x7FFFFFFF;

enum class Dtype : int { float32 = 0, float16 = 1, bfloat16 = 2 };

// A (tokens, heads, size) tensor whose last dimension is dense. Strides are in elements.
struct Rows {
  void* data;
  Offset token_stride, head_stride;
};

// The queries' or the keys' share of the call.
struct Side {
  const int* cu;    // (sequences + 1)
  const int* used;  // (sequences), or null
  int tokens;
};

// With a block table, k and v are (pages, page_size, heads, size), and `keys.tokens` is the most
// keys that one sequence can have. See cache.h.
struct Cache {
  const int* table;  // (sequences, columns), or null for a pack
  const int* slots;  // (sequences, keys.tokens), or null
  int columns, page_size, pages;
  Offset k_page_stride, v_page_stride;
};

struct Params {
  Dtype dtype;
  int sequences, kv_heads, group, head_size, value_size;
  Side queries, keys;
  int left, right;  // the window; a side may be kUnbounded
  float scale, softcap;
  const float* slopes;  // (sequences, heads) over the scale, or null
  Offset slopes_stride;
  const float* sinks;  // (heads) over the scale, or null
  const unsigned long long* seed;  // or null
  unsigned drop_below;  // 0 without dropout
  float kept_scale;     // 1 / (1 - dropout_p)

  Rows q, k, v, out;
  float* lse;      // (heads, tokens)
  float* row_max;  // (kv_heads, tokens, group), as are log_sum and delta
  float* log_sum;

  // Backward only.
  Rows dout, dq, dk, dv;
  Rows dk_sum, dv_sum;  // float32 partial sums, laid out as each backend needs
  const float* dlse;    // (heads, tokens), or null
  float* delta;

  // Either of these makes the pack a forest. See forest.h.
  const int* parents;                  // (sequences), or null
  const unsigned char* bidirectional;  // (sequences), or null

  Cache cache;
  int decode_rows, most_splits;  // see splits.h
  Rows partials;                 // a GPU's float32 results for each split

  unsigned long long* late_error;  // a GPU's word in the host's memory; see cuda/bad_indices.cuh
};

}  // namespace varattn
