// The first kernel of a call: sorts the choices by expert, lists the token tiles, and quantizes x.
//
// Every CTA counts all the ids by itself, which is cheaper than a second kernel, and then places
// the choices of its own tokens. The last CTA has no tokens and writes the list. The order of an
// expert's rows is left to chance, which is harmless: no result depends on a row's position.
//
// With many tokens it moves 2.8 TB/s on an H200, where a plain fill writes 4.3. Rows in the order
// of their writing gain a tenth at most. Prefetching x, or warps that take turns at storing, gain
// nothing.
#include <algorithm>

#include "cuda/common/choices.cuh"
#include "cuda/common/rows.cuh"

namespace moeq::cuda {
namespace {

// The scan takes four experts to a lane.
constexpr int kExpertsAtOnce = 128;
static_assert(kMaxExperts % kExpertsAtOnce == 0);
constexpr int kCachedChoices = 1024;
constexpr int kMaxSortThreads = team_threads(kMaxSortColumns);

// Skipped choices are counted here, which spares a branch.
constexpr int kNoExpert = kMaxExperts;

struct alignas(16) Tables {
  int rows[kMaxExperts + 4];
  int placed[kMaxExperts + 4];  // Starts as the rows that belong to earlier CTAs.
  int first_row[kMaxExperts];
  int first_tile[kMaxExperts];
  int listed[2];                      // The tiles in each list of a mixed layer.
  int row_of_choice[kCachedChoices];  // Of the CTA's first choices, which saves a trip to memory.
};

// Id is unsigned, so that negative ids are too large.
template <class Id>
__device__ __forceinline__ void count_ids(const SortArgs& args, int first_choice, Tables& tables) {
  constexpr int kPerVector = 16 / sizeof(Id);
  constexpr int kInFlight = 4;
  const auto* ids = static_cast<const Id*>(args.batch.ids);
  const auto choices = static_cast<int>(args.batch.choices());
  const auto thread = static_cast<int>(threadIdx.x);
  const auto threads = static_cast<int>(blockDim.x);
  const auto count = [&](int choice, Id id) {
    const int expert = id < static_cast<Id>(args.blocks.experts) ? static_cast<int>(id) : kNoExpert;
    atomicAdd((choice < first_choice ? tables.placed : tables.rows) + expert, 1);
  };
  const bool takes_vectors = choices > threads && reinterpret_cast<std::uintptr_t>(ids) % 16 == 0;
  const int vectors = takes_vectors ? choices / kPerVector : 0;
#pragma unroll 1
  for (int first = thread; first < vectors; first += kInFlight * threads) {
    Id loaded[kInFlight][kPerVector];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const uint4 vector =
          reinterpret_cast<const uint4*>(ids)[min(first + (i * threads), vectors - 1)];
      memcpy(loaded[i], &vector, sizeof(vector));
    }
#pragma unroll
    for (int i = 0; i < kInFlight && first + (i * threads) < vectors; ++i) {
#pragma unroll
      for (int j = 0; j < kPerVector; ++j)
        count(((first + (i * threads)) * kPerVector) + j, loaded[i][j]);
    }
  }
#pragma unroll 1
  for (int choice = (vectors * kPerVector) + thread; choice < choices; choice += threads)
    count(choice, ids[choice]);
}

// By one warp: starts[e] becomes the sum of size(rows) over the experts before e.
template <class Size>
__device__ __forceinline__ int scan_experts(const Tables& tables, int experts, int* starts,
                                            const Size& size) {
  const auto lane = static_cast<int>(threadIdx.x % 32);
  int total = 0;
#pragma unroll 1
  for (int first = 4 * lane; first - (4 * lane) < experts; first += kExpertsAtOnce) {
    const int4 later = *reinterpret_cast<const int4*>(tables.rows + first);
    const int4 earlier = *reinterpret_cast<const int4*>(tables.placed + first);
    const int one = size(later.x + earlier.x);
    const int two = one + size(later.y + earlier.y);
    const int three = two + size(later.z + earlier.z);
    const int four = three + size(later.w + earlier.w);
    int sum = four;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const int lower = __shfl_up_sync(kAllLanes, sum, distance);
      if (lane >= distance) sum += lower;
    }
    const int start = total + sum - four;
    *reinterpret_cast<int4*>(starts + first) = {start, start + one, start + two, start + three};
    total += __shfl_sync(kAllLanes, sum, 31);
  }
  return total;
}

__device__ __forceinline__ int tiles_for(const Routing& routing, int rows) {
  return rows <= routing.tile_tokens ? min(rows, 1)
                                     : (rows + routing.tile_tokens - 1) / routing.tile_tokens;
}

__device__ __forceinline__ void list_tiles(const SortArgs& args, Tables& tables, int expert,
                                           ExpertAddress address) {
  const int rows = tables.rows[expert] + tables.placed[expert];
  const int tiles = tiles_for(args.routing, rows);
  TokenTile* list = args.routing.tiles + tables.first_tile[expert];
  if (args.rare_tiles != nullptr) {
    const bool is_rare = address.kind != args.commonest_kind;
    list = (is_rare ? args.rare_tiles : args.routing.tiles) +
           atomicAdd(tables.listed + (is_rare ? 1 : 0), tiles);
  }
#pragma unroll 1
  for (int first = 0, begin = 0; first < tiles; first += kMaxRunTiles) {
    const int run_tiles = min(kMaxRunTiles, tiles - first);
    int end = rows;
    if (first + run_tiles < tiles) {
      const int64_t granules = (rows + kTileGranule - 1) / kTileGranule;
      end = static_cast<int>((first + run_tiles) * granules / tiles * kTileGranule);
    }
    TokenTile tile{.block_offset = address.offset,
                   .run_first_row = tables.first_row[expert] + begin,
                   .run_rows = static_cast<uint32_t>(end - begin),
                   .run_tiles = static_cast<uint32_t>(run_tiles),
                   .index_in_run = 0,
                   .kind = static_cast<uint32_t>(address.kind)};
#pragma unroll 1
    for (int i = 0; i < run_tiles; ++i, ++tile.index_in_run) list[first + i] = tile;
    begin = end;
  }
}

// The tables start as zeros.
__device__ __forceinline__ void sort_choices(const SortArgs& args, Tables& tables, int first_choice,
                                             int end_choice) {
  const int experts = args.blocks.experts;
  const int thread = static_cast<int>(threadIdx.x);
  const int threads = static_cast<int>(blockDim.x);
  const bool lists_tiles = blockIdx.x == gridDim.x - 1;
  // It is on its way while the ids are counted.
  ExpertAddress address{};
  if (lists_tiles) address = args.blocks.addresses[min(thread, experts - 1)];

  if (args.batch.id_type == DType::Int64) {
    count_ids<std::uint64_t>(args, first_choice, tables);
  } else {
    count_ids<uint32_t>(args, first_choice, tables);
  }
  __syncthreads();

  if (thread < 32) {
    scan_experts(tables, experts, tables.first_row,
                 [](int rows) { return (rows + kRowAlignment - 1) & -kRowAlignment; });
  } else if (thread < 64 && lists_tiles) {
    const int tiles = scan_experts(tables, experts, tables.first_tile,
                                   [&](int rows) { return tiles_for(args.routing, rows); });
    if (thread == 32) *args.routing.tile_count = tiles;
    if (thread < 34) tables.listed[thread % 2] = 0;
  }
  __syncthreads();

  if (lists_tiles) {
#pragma unroll 1
    for (int e = thread; e < experts; e += threads) {
      if (e != thread) address = args.blocks.addresses[e];
      list_tiles(args, tables, e, address);
    }
#pragma unroll 1
    for (int gemm = thread; gemm < args.gemms; gemm += threads) args.claimed_items[gemm] = 0;
    if (args.rare_tiles == nullptr) return;
    __syncthreads();
    if (thread < 2) args.routing.tile_count[thread] = tables.listed[thread];
    return;
  }
#pragma unroll 1
  for (int choice = first_choice + thread; choice < end_choice; choice += threads) {
    const int expert = args.batch.expert_of(choice, experts);
    const int row =
        expert < 0 ? -1 : tables.first_row[expert] + atomicAdd(tables.placed + expert, 1);
    args.routing.row_of_choice[choice] = row;
    if (choice - first_choice < kCachedChoices) tables.row_of_choice[choice - first_choice] = row;
  }
  __syncthreads();
}

template <bool kWide, bool kRotates>
__global__ void __launch_bounds__(kMaxSortThreads, 1)
    sort_kernel(const __grid_constant__ SortArgs args) {
  __shared__ Tables tables;
  allow_next_kernel();

  const Batch& batch = args.batch;
  const Team team(args.format.columns);

  const int tokens = static_cast<int>(batch.tokens);
  const int per_cta = (tokens + static_cast<int>(gridDim.x) - 2) / static_cast<int>(gridDim.x - 1);
  const int begin = min(static_cast<int>(blockIdx.x) * per_cta, tokens);
  const int end = args.output.planes != nullptr ? min(begin + per_cta, tokens) : begin;
  const int first_choice = begin * batch.top_k;
#pragma unroll 1
  for (uint32_t e = threadIdx.x; e < round_up(args.blocks.experts, kExpertsAtOnce);
       e += blockDim.x) {
    tables.rows[e] = tables.placed[e] = 0;
  }
  if (blockIdx.x == gridDim.x - 1) prefetch_addresses(args.blocks, static_cast<int>(threadIdx.x));
  __syncthreads();
  wait_for_previous_kernel();

  RawRow raw;
  const auto load = [&](int token) {
    if (token >= end) return;
    raw.load(team,
             static_cast<const std::uint16_t*>(batch.x) + (int64_t{token} * args.format.columns),
             args.format.columns);
  };
  load(begin + team.index);
  sort_choices(args, tables, first_choice, min(begin + per_cta, tokens) * batch.top_k);

  const int lane = team.rank % 32;
#pragma unroll 1
  for (int token = begin + team.index, round = 0; token < end; token += team.count, ++round) {
    float values[kValuesPerThread];
    if constexpr (kRotates) {
      rotate(TensorRotation(), raw, values, args.format.hadamard_block);
    } else {
      widen_pairs(raw.pairs, values, batch.dtype);
    }
    load(token + team.count);
    const float largest = largest_magnitude(
        values, team, args.format.scaling == ActivationScaling::PerGroup, 1 + team.index, round);
    const QuantizedRow<kWide> quantized(values, largest, args.format, 0.0F, true);
    const RowTarget<kWide> target(team, args.format, args.output);
#pragma unroll 1
    for (int first = 0; first < batch.top_k; first += 32) {
      const int choice = (token * batch.top_k) + first + lane;
      int rows = -1;
      if (first + lane < batch.top_k) {
        rows = choice - first_choice < kCachedChoices ? tables.row_of_choice[choice - first_choice]
                                                      : args.routing.row_of_choice[choice];
      }
#pragma unroll 4
      for (int i = 0; i < min(32, batch.top_k - first); ++i) {
        const int row = __shfl_sync(kAllLanes, rows, i);
        if (row >= 0) quantized.store(target, row);
      }
    }
  }
}

}  // namespace

void launch_sort(const SortArgs& args, int sm_count, cudaStream_t stream) {
  const int team = team_threads(args.format.columns);
  const int64_t per_cta = ceil_div(args.batch.tokens, sm_count - 1);
  // Enough threads for the CTA's tokens, and for all ids to be read in one go. No more, or
  // the neighbouring kernels would find no room beside this one.
  const int64_t wanted = std::max({per_cta * team, args.batch.choices() / 8, int64_t{128}});
  const int64_t teams = std::min<int64_t>(ceil_div(wanted, team), kMaxSortThreads / team);
  const bool is_wide = planes_per_tile(args.format.operand) == 2;
  auto* kernel = is_wide ? sort_kernel<true, false> : sort_kernel<false, false>;
  if (args.format.hadamard_block > 1)
    kernel = is_wide ? sort_kernel<true, true> : sort_kernel<false, true>;
  launch_dependent(reinterpret_cast<const void*>(kernel), &args,
                   ceil_div(args.batch.tokens, per_cta) + 1, static_cast<int>(teams * team), 0,
                   stream);
}

}  // namespace moeq::cuda
