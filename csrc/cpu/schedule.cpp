// Cuts a pack into tasks, heaviest first, and clears the rows that no task will write.
#include "schedule.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <thread>
#include <vector>

#include "decode_schedule.h"
#include "pages.h"
#include "threads.h"

namespace varattn {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// Large tasks pack each key block fewer times; small ones keep every thread busy. The choice rests
// on shapes alone, so reordering a pack changes no sum.
int rows_per_task(const Params& p, int threads) {
  const Offset rows = Offset(p.queries.tokens) * p.group * p.kv_heads;
  int size = p.head_size + p.value_size > 256 ? 512 : 1024;
  while (size > kPanel && rows / size < 8 * Offset(threads)) size /= 2;
  return size;
}

// Some rows of one sequence. It makes one task for each key head.
struct Chunk {
  int sequence;
  Range rows, blocks;
  int earlier;  // how many chunks of its tree come before it
};

// A root and its descendants. Outside a forest it is one sequence.
struct Tree {
  Range sequences;
  Offset scores;
};

std::vector<Tree> trees_heaviest_first(const Params& p) {
  std::vector<Tree> trees;
  std::vector<Offset> keys_on_path(p.sequences);
  for (int b = 0; b < p.sequences; ++b) {
    const int parent = parent_of(p, b);
    if (parent < 0) trees.push_back({{b, b}, 0});
    keys_on_path[b] = own_band(p, b).keys + (parent < 0 ? 0 : keys_on_path[parent]);
    trees.back().scores += tokens_of(p.queries, b).size() * keys_on_path[b];
    ++trees.back().sequences.end;
  }
  std::sort(trees.begin(), trees.end(), [](Tree a, Tree b) { return a.scores > b.scores; });
  return trees;
}

// A tree's chunks stay together, last rows first: the order in which they add to dK and dV.
std::vector<Chunk> cut_into_chunks(const Params& p, int size, bool backward) {
  std::vector<Chunk> chunks;
  for (const Tree& tree : trees_heaviest_first(p)) {
    int earlier = 0;
    for (int b = tree.sequences.end - 1; b >= tree.sequences.begin; --b) {
      const Band band = is_forest(p) ? Link::own(b).band(p) : own_band(p, b);
      if (!backward && decodes(p, band)) continue;
      for (int end = band.queries * p.group; end > 0;) {
        const Range rows{(end - 1) / size * size, end};
        chunks.push_back({b, rows, blocks_of(band, rows), earlier++});
        end = rows.begin;
      }
    }
  }
  return chunks;
}

// The most links on any path to a root; 0 outside a forest.
int longest_path(const Params& p) {
  if (!is_forest(p)) return 0;
  std::vector<int> links(p.sequences + 1);  // by sequence, from -1 on
  for (int b = 0; b < p.sequences; ++b) links[b + 1] = links[parent_of(p, b) + 1] + 1;
  return *std::max_element(links.begin(), links.end());
}

// What a thread takes at a time: one chunk under some key heads.
struct Claim {
  size_t chunk;
  Range kv_heads;
};

// A token's heads lie together in memory. So one thread takes all the heads of a tree that is
// one chunk, as long as that is a small share of the work left for each thread.
std::vector<Claim> cut_into_claims(const Params& p, const std::vector<Chunk>& chunks, int threads) {
  const auto work = [](const Chunk& x) { return Offset(x.rows.size()) * (x.blocks.size() + 1); };
  Offset left = 0;
  for (const Chunk& chunk : chunks) left += work(chunk);

  std::vector<Claim> claims;
  for (size_t at = 0; at < chunks.size(); left -= work(chunks[at++])) {
    const Chunk& chunk = chunks[at];
    const bool whole = !chunk.earlier && (at + 1 == chunks.size() || !chunks[at + 1].earlier);
    const int heads = whole && work(chunk) <= left / 4 / threads ? p.kv_heads : 1;
    for (int h = 0; h < p.kv_heads; h += heads) claims.push_back({at, {h, h + heads}});
  }
  return claims;
}

// `path` has room for `longest_path` links.
Task make_task(const Params& p, const std::vector<Chunk>& chunks, size_t at, int kv_head,
               std::atomic<int>* progress, Link* path, Interrupt& interrupt) {
  const size_t index = at * p.kv_heads + kv_head;
  const Chunk& chunk = chunks[at];
  const bool follows = at > 0 && chunks[at - 1].sequence == chunk.sequence;
  const bool leads = at + 1 < chunks.size() && chunks[at + 1].sequence == chunk.sequence;
  int links = 0;
  if (is_forest(p)) {
    Link link = Link::own(chunk.sequence);
    do path[links++] = link;
    while (link.next_ancestor(p));
  }
  return {chunk.sequence,
          kv_head,
          chunk.rows,
          chunk.blocks,
          follows ? chunks[at - 1].blocks.begin : chunk.blocks.end,
          leads ? chunks[at + 1].blocks.end : 0,
          follows ? progress + index - p.kv_heads : nullptr,
          progress + index,
          &interrupt,
          links ? path : nullptr,
          links,
          chunk.earlier};
}

int element_bytes(const Params& p) { return p.dtype == Dtype::float32 ? 4 : 2; }

void clear_tokens(const Params& p, const Rows& tensor, Offset elements_a_token, Range tokens) {
  const Offset bytes = elements_a_token * element_bytes(p);
  std::memset(static_cast<char*>(tensor.data) + tokens.begin * bytes, 0, tokens.size() * bytes);
}

// Fills some tokens of a (heads, tokens, width) array.
void fill_stat(const Params& p, float* stat, Offset heads, Offset width, Range tokens, float x) {
  for (Offset head = 0; head < heads; ++head) {
    std::fill_n(stat + (head * p.queries.tokens + tokens.begin) * width, tokens.size() * width, x);
  }
}

// Calls `clear` on each run of tokens outside every `written(b)`.
template <class Written, class Clear>
void for_each_gap(const Params& p, const Side& side, Written written, Clear clear) {
  int done = 0;
  for (int b = 0; b < p.sequences; ++b) {
    const Range tokens = written(b);
    if (tokens.empty()) continue;
    if (tokens.begin > done) clear(Range{done, tokens.begin});
    done = std::max(done, tokens.end);
  }
  if (side.tokens > done) clear(Range{done, side.tokens});
}

void clear_unused(const Params& p, bool backward) {
  const Offset heads = Offset(p.kv_heads) * p.group;
  const auto queries = [&](int b) { return tokens_of(p.queries, b); };
  if (!backward) {
    return for_each_gap(p, p.queries, queries, [&](Range gap) {
      clear_tokens(p, p.out, heads * p.value_size, gap);
      fill_stat(p, p.lse, heads, 1, gap, -kInfinity);
      fill_stat(p, p.row_max, p.kv_heads, p.group, gap, 0);
      fill_stat(p, p.log_sum, p.kv_heads, p.group, gap, kInfinity);
    });
  }
  for_each_gap(p, p.queries, queries, [&](Range gap) {
    clear_tokens(p, p.dq, heads * p.head_size, gap);
    fill_stat(p, p.delta, p.kv_heads, p.group, gap, 0);
  });
  if (is_forest(p)) return;  // its dK and dV start as zeros
  // The last query sees the last key, so only a sequence's first blocks can go unseen.
  const auto seen_keys = [&](int b) {
    const Band band = band_of(p, b);
    if (band.queries == 0) return Range{0, 0};
    const Range keys = tokens_of(p.keys, b);
    const int first_block = blocks_of(band, {0, band.queries * p.group}).begin;
    return Range{keys.begin + first_block * kKeyBlock, keys.end};
  };
  for_each_gap(p, p.keys, seen_keys, [&](Range gap) {
    clear_tokens(p, p.dk, Offset(p.kv_heads) * p.head_size, gap);
    clear_tokens(p, p.dv, Offset(p.kv_heads) * p.value_size, gap);
  });
}

void prepare_results(const Params& p, bool backward) {
  const auto prepare = [&](const Rows& result, const Side& side) {
    prefer_huge_pages(result.data, side.tokens * result.token_stride * element_bytes(p));
  };
  prepare(backward ? p.dq : p.out, p.queries);
  if (backward) prepare(p.dk, p.keys), prepare(p.dv, p.keys);
}

// Points at a copy, which no other Python thread can change between two readings.
template <class T>
std::vector<T> pin(const T*& values, int count) {
  if (!values || !count) return {};
  std::vector<T> copy(values, values + count);
  values = copy.data();
  return copy;
}

}  // namespace

bool Interrupt::poll() {
  if (stopped_.load(std::memory_order_relaxed)) return true;
  if (!wanted_ || std::this_thread::get_id() != caller_ || Clock::now() < next_call_) return false;
  std::fenv_t kernels_mode;
  std::fegetenv(&kernels_mode);
  std::fesetenv(&callers_mode_);
  const bool stop = wanted_();
  std::fesetenv(&kernels_mode);
  stopped_.store(stop, std::memory_order_relaxed);
  next_call_ = Clock::now() + kPeriod;
  return stop;
}

bool interrupted(const Task& task) { return task.interrupt->poll(); }

bool wait_for_turn(const Task& task, int block) {
  while (task.progress_before->load(std::memory_order_acquire) <= block) {
    if (interrupted(task)) return false;
    std::this_thread::yield();
  }
  return true;
}

// A task's progress says that it and all before it are past that key. A task that has ended says
// nothing of later keys, so for those the task before it is asked.
bool wait_for_turn_in_tree(const Params& p, const Task& task, int key, int& ahead) {
  while (ahead <= task.earlier) {
    const int progress = task.progress[-Offset(ahead) * p.kv_heads].load(std::memory_order_acquire);
    const bool ended = progress < 0;
    if ((ended ? ~progress : progress) > key) break;
    if (ended) ++ahead;
    else if (interrupted(task)) return false;
    else std::this_thread::yield();
  }
  return true;
}

Offset scratch_bytes(const Kernel& kernel, const Params& p, bool backward, int threads) {
  return kernel.scratch_floats(p, rows_per_task(p, threads), backward) * threads * sizeof(float);
}

void run(const Kernel& kernel, const Params& given, bool backward, int threads, float* scratch,
         Interrupt& interrupt) {
  Params p = given;
  const std::vector<int> copies[] = {
      pin(p.queries.cu, p.sequences + 1), pin(p.queries.used, p.sequences),
      pin(p.keys.cu, p.sequences + 1), pin(p.keys.used, p.sequences),
      pin(p.parents, p.sequences)};
  const std::vector<unsigned char> flags = pin(p.bidirectional, p.sequences);
  const int size = rows_per_task(p, threads);
  const Offset floats_a_thread = kernel.scratch_floats(p, size, backward);
  const std::vector<Chunk> chunks = cut_into_chunks(p, size, backward);
  const std::vector<Claim> claims = cut_into_claims(p, chunks, threads);
  DecodeSchedule decoding(p, backward, threads);
  const size_t jobs = claims.size() + decoding.size();
  std::vector<std::atomic<int>> progress(chunks.size() * p.kv_heads);
  const Offset links = longest_path(p);
  std::vector<Link> paths(links * threads);
  prepare_results(p, backward);

  // Tasks are claimed in order, so the one that a task waits for is already running or done.
  std::atomic<size_t> next{0}, finished{0};
  on_threads(int(std::clamp<size_t>(jobs, 1, threads)), [&](int thread) {
    const FlushDenormals flush;
    float* const own_scratch = scratch + thread * floats_a_thread;
    if (thread == 0) clear_unused(p, backward);
    for (size_t i; (i = next.fetch_add(1, std::memory_order_relaxed)) < jobs;) {
      if (interrupt.poll()) return;
      if (i >= claims.size()) {
        decoding.run(kernel, p, i - claims.size(), own_scratch);
      } else {
        for (int head = claims[i].kv_heads.begin; head < claims[i].kv_heads.end; ++head) {
          const Task task = make_task(p, chunks, claims[i].chunk, head, progress.data(),
                                      paths.data() + thread * links, interrupt);
          (backward ? kernel.backward : kernel.forward)(p, task, own_scratch);
        }
      }
      finished.fetch_add(1, std::memory_order_relaxed);
    }
    // Only the caller's thread can learn of an interrupt, so it stays until the others are done.
    while (thread == 0 && finished < jobs && !interrupt.poll()) std::this_thread::yield();
  });
}

}  // namespace varattn
