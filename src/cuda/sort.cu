// The first kernel of a call: sorts the slots by expert, lists the token tiles, and quantizes x.
//
// Every block counts all the ids by itself, which is cheaper than a second kernel, and then places
// the slots of its own tokens. The last block has no tokens and writes the list. The order of an
// expert's rows is left to chance, which is harmless: no result depends on a row's position.
#include <algorithm>

#include "cuda/rows.cuh"

namespace moeq::cuda {
namespace {

struct Counts {
  int rows[kMaxExperts];
  int first_row[kMaxExperts];
  int first_tile[kMaxExperts];
  int placed[kMaxExperts];  // Starts as the rows that belong to earlier blocks.
};

template <class Id>
__device__ void count_ids(const Id* ids, int begin, int end, int experts, int* counts) {
  constexpr int kInFlight = 8;
  const int threads = static_cast<int>(blockDim.x);
  for (int first = begin + static_cast<int>(threadIdx.x); first < end;
       first += kInFlight * threads) {
    Id loaded[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int slot = first + (i * threads);
      loaded[i] = slot < end ? ids[slot] : -1;
    }
#pragma unroll
    for (const Id id : loaded) {
      if (id >= 0 && id < experts) atomicAdd(counts + id, 1);
    }
  }
}

__device__ void count_slots(const SortArgs& args, int begin, int end, int* counts) {
  const Batch& batch = args.batch;
  if (batch.ids == nullptr) {
    if (threadIdx.x == 0) counts[0] = end - begin;
  } else if (batch.id_type == DType::Int64) {
    count_ids(static_cast<const int64_t*>(batch.ids), begin, end, args.blocks.experts, counts);
  } else {
    count_ids(static_cast<const int*>(batch.ids), begin, end, args.blocks.experts, counts);
  }
}

__device__ int sum_of_lower_lanes(int value) {
  int sum = value;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int lower = __shfl_up_sync(kAllLanes, sum, distance);
    if (static_cast<int>(threadIdx.x % 32) >= distance) sum += lower;
  }
  return sum - value;
}

// By one warp: starts[e] becomes the sum of size(rows) over the experts before e.
template <class Size>
__device__ int scan_experts(const Counts& counts, int experts, int* starts, const Size& size) {
  const int per_lane = (experts + 31) / 32;
  const int begin = min(static_cast<int>(threadIdx.x % 32) * per_lane, experts);
  const int end = min(begin + per_lane, experts);
  int sum = 0;
  for (int e = begin; e < end; ++e) sum += size(counts.rows[e]);
  sum = sum_of_lower_lanes(sum);
  for (int e = begin; e < end; ++e) {
    starts[e] = sum;
    sum += size(counts.rows[e]);
  }
  return __shfl_sync(kAllLanes, sum, 31);
}

__device__ void list_tiles(const SortArgs& args, const Counts& counts, int expert) {
  const int64_t rows = counts.rows[expert];
  const auto granules =
      static_cast<int64_t>((counts.rows[expert] + kTileGranule - 1) / kTileGranule);
  const int tiles = (counts.rows[expert] + args.routing.tile_tokens - 1) / args.routing.tile_tokens;
  const auto row_of_tile = [&](int tile) {
    if (tile == 0) return 0;
    return static_cast<int>(tile == tiles ? rows : tile * granules / tiles * kTileGranule);
  };
  for (int first = 0; first < tiles; first += kMaxRunTiles) {
    const int run_tiles = min(kMaxRunTiles, tiles - first);
    const int begin = row_of_tile(first);
    TokenTile tile{.expert = static_cast<std::int16_t>(expert),
                   .kind = static_cast<std::int16_t>(args.blocks.kind(expert)),
                   .index_in_run = 0,
                   .run_tiles = static_cast<std::int16_t>(run_tiles),
                   .run_first_row = counts.first_row[expert] + begin,
                   .run_rows = row_of_tile(first + run_tiles) - begin};
    for (int i = 0; i < run_tiles; ++i, ++tile.index_in_run) {
      args.routing.tiles[counts.first_tile[expert] + first + i] = tile;
    }
  }
}

__device__ void sort_slots(const SortArgs& args, int first_slot, int end_slot) {
  __shared__ Counts counts;
  const int experts = args.blocks.experts;
  const int thread = static_cast<int>(threadIdx.x);
  const int threads = static_cast<int>(blockDim.x);
  const bool lists_tiles = blockIdx.x == gridDim.x - 1;
  const int my_expert =
      first_slot + thread < end_slot ? args.batch.expert_of(first_slot + thread, experts) : -1;

  for (int e = thread; e < experts; e += threads) counts.rows[e] = counts.placed[e] = 0;
  __syncthreads();
  count_slots(args, first_slot, static_cast<int>(args.batch.slots()), counts.rows);
  count_slots(args, 0, first_slot, counts.placed);
  __syncthreads();
  for (int e = thread; e < experts; e += threads) counts.rows[e] += counts.placed[e];
  __syncthreads();

  if (thread < 32) {
    scan_experts(counts, experts, counts.first_row,
                 [](int rows) { return (rows + kRowAlignment - 1) & -kRowAlignment; });
  } else if (thread < 64 && lists_tiles) {
    const int tile_tokens = args.routing.tile_tokens;
    const int tiles = scan_experts(counts, experts, counts.first_tile, [=](int rows) {
      return rows <= tile_tokens ? min(rows, 1) : (rows + tile_tokens - 1) / tile_tokens;
    });
    if (thread == 32) *args.routing.tile_count = tiles;
  }
  __syncthreads();

  if (lists_tiles) {
    for (int e = thread; e < experts; e += threads) list_tiles(args, counts, e);
  }
  for (int slot = first_slot + thread; slot < end_slot; slot += threads) {
    const int e = slot == first_slot + thread ? my_expert : args.batch.expert_of(slot, experts);
    args.routing.row_of_slot[slot] =
        e < 0 ? -1 : counts.first_row[e] + atomicAdd(counts.placed + e, 1);
  }
  __syncthreads();
}

template <bool kWide>
__global__ void __launch_bounds__(kMaxRowThreads)
    sort_kernel(const __grid_constant__ SortArgs args) {
  allow_next_kernel();
  const Batch& batch = args.batch;
  const Team team(args.format.columns);
  const int tokens = static_cast<int>(batch.tokens);
  const int per_block =
      (tokens + static_cast<int>(gridDim.x) - 2) / static_cast<int>(gridDim.x - 1);
  const int begin = min(static_cast<int>(blockIdx.x) * per_block, tokens);
  const int end = args.output.planes != nullptr ? min(begin + per_block, tokens) : begin;
  wait_for_previous_kernel();

  RawRow raw;
  const auto load = [&](int token) {
    if (token >= end) return;
    raw.load(team,
             static_cast<const std::uint16_t*>(batch.x) + (int64_t{token} * args.format.columns),
             args.format.columns);
  };
  load(begin + team.index);
  sort_slots(args, begin * batch.top_k, min(begin + per_block, tokens) * batch.top_k);

  const int lane = team.rank % 32;
  for (int first = begin, round = 0; first < end; first += team.count, ++round) {
    const int token = first + team.index;
    const auto rows_from = [&](int choice) {
      const bool exists = token < end && choice + lane < batch.top_k;
      return exists ? args.routing.row_of_slot[(token * batch.top_k) + choice + lane] : -1;
    };
    int rows = rows_from(0);
    float values[kValuesPerThread];
    raw.widen(values, batch.dtype);
    const float largest =
        largest_magnitude(values, team, args.format.scaling == ActivationScaling::PerGroup, round);
    const QuantizedRow<kWide> quantized(values, largest, args.format, 0.0F);
    load(token + team.count);
    for (int choice = 0; choice < batch.top_k; ++choice) {
      if (choice > 0 && choice % 32 == 0) rows = rows_from(choice);
      const int row = __shfl_sync(kAllLanes, rows, choice % 32);
      if (row >= 0) quantized.store(team, args.format, args.output, row);
    }
  }
}

}  // namespace

void launch_sort(const SortArgs& args, int sm_count, cudaStream_t stream) {
  const int team = team_threads(args.format.columns);
  const int64_t per_block = ceil_div(args.batch.tokens, sm_count - 1);
  // Enough threads for the block's tokens, and for all ids to be read in one or two goes.
  const int64_t wanted = std::max({per_block * team, args.batch.slots() / 4, int64_t{128}});
  const int64_t teams = std::min<int64_t>(ceil_div(wanted, team), kMaxRowThreads / team);
  const auto kernel =
      planes_per_tile(args.format.operand) == 2 ? sort_kernel<true> : sort_kernel<false>;
  launch_dependent(reinterpret_cast<const void*>(kernel), &args,
                   ceil_div(args.batch.tokens, per_block) + 1, static_cast<int>(teams * team), 0,
                   stream);
}

}  // namespace moeq::cuda
