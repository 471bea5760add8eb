// Makes the work lists: block 0 that of the query tiles, and block 1 that of the key tiles.
//
// It is a counting sort of runs, which are a few tiles in a row from one sequence. The runs with
// the most work come first, so that the blocks end together. A run stays whole, so that its tiles
// find the tokens that they all read in L2.
#include "hopper/work_list.cuh"
#include "warp.cuh"

using namespace varattn;

struct ListArguments {
  Params p;
  struct {
    WorkList* list;
    int tile_tokens, run_tiles;
  } axes[2];
};

constexpr int kThreads = 512;
constexpr int kBuckets = 256, kIdleBucket = kBuckets - 1;

// Eight buckets for each power of two, by the leading bits of a float. More work gives a lower one.
VARATTN_INLINE int bucket_of(int columns) {
  return kIdleBucket - 1 - (__float_as_int(greater(columns, 1)) - __float_as_int(1.0f) >> 20);
}

VARATTN_INLINE int columns_of(const Tiling& tiling, const Tile& tile) {
  int columns = 0;
  for (Spans spans(tiling, tile); !spans.now.tokens.empty(); spans.advance()) {
    // Bad boundaries could make the spans overlap, and their sum overflow.
    columns = lesser(columns + spans.now.tokens.size(), tiling.other().tokens);
  }
  return columns;
}

// Adds each run's length to its bucket's total, and calls place(entry, the total before it).
template <class Place>
VARATTN_INLINE void count_runs(Tiling tiling, int run_tiles, int* totals, Place place) {
  const int numbers = tiling.numbers();
  for (int first = warp() * kWarpSize; first < numbers; first += kThreads) {
    const bool listed = first + lane() < numbers;
    const int number = lesser(first + lane(), numbers - 1), b = tiling.find_sequence(number);
    const Tile tile = tiling.tile(number, b);
    // Every lane follows exactly one leader, so each number is placed once, whatever cu holds.
    const bool leads = lane() == 0 || !listed || tile.nth < 0 || tile.nth % run_tiles == 0;
    const unsigned leaders = __ballot_sync(ptx::kAllLanes, leads);
    const unsigned up_to_me = ptx::kAllLanes >> (kWarpSize - 1 - lane());
    const int leader = kWarpSize - 1 - __clz(leaders & up_to_me);
    const int next_leader = __clz(__brev(leaders & ~up_to_me));

    int before = 0;
    if (leads && listed) {
      const int bucket = tile.nth < 0 ? kIdleBucket : bucket_of(columns_of(tiling, tile));
      before = atomicAdd(totals + bucket, next_leader - leader);
    }
    before = __shfl_sync(ptx::kAllLanes, before, leader) + lane() - leader;
    if (listed) place(WorkList::Entry{number, b}, before);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    varattn_hopper_work_lists(const __grid_constant__ ListArguments arguments) {
  __shared__ int sizes[kBuckets], starts[kBuckets];
  const auto [list, tile_tokens, run_tiles] = arguments.axes[blockIdx.y];
  const Tiling tiling = {arguments.p, Axis(blockIdx.y), tile_tokens};
  const int bucket = threadIdx.x;

  if (bucket < kBuckets) sizes[bucket] = 0;
  __syncthreads();
  count_runs(tiling, run_tiles, sizes, [](WorkList::Entry, int) {});
  __syncthreads();
  if (bucket < kBuckets) {
    int start = 0;
    for (int earlier = 0; earlier < bucket; ++earlier) start += sizes[earlier];
    starts[bucket] = start;
    if (bucket == kIdleBucket) *list = {0, start};
  }
  __syncthreads();
  WorkList::Entry* entries = list->entries();
  count_runs(tiling, run_tiles, starts, [&](WorkList::Entry entry, int at) {
    if (at < tiling.numbers()) entries[at] = entry;  // false only if cu is edited meanwhile
  });
}
