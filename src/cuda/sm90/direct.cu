// The matrix product for a few tokens, where the latency of the sort and the rotation would
// outweigh the work. A CTA serves one choice: it reads the choice's id and streams that expert's
// weights, and while those are on their way it quantizes the choice's input by itself.
//
// The warpgroups take the CTA's tiles in turn. One more warp copies the tiles, and adds up their
// sums in the order of the GEMM, so a token gives the same bits here as in a large batch.
#include <bit>

#include "core/error.hpp"
#include "cuda/common/choices.cuh"
#include "cuda/common/hidden.cuh"
#include "cuda/sm90/biases.cuh"
#include "cuda/sm90/direct_row.cuh"
#include "cuda/sm90/row_units.cuh"
#include "cuda/sm90/tile_reader.cuh"
#include "cuda/sm90/wgmma.cuh"

namespace moeq::cuda::sm90 {
namespace {

struct DirectRing {
  __device__ explicit DirectRing(const DirectLayout& layout)
      : first(shared_start() + layout.ring_offset),
        end(first + (layout.stages * layout.stage_bytes)),
        stage(first) {}

  __device__ __forceinline__ void advance(const DirectLayout& layout) {
    stage += layout.stage_bytes;
    if (stage == end) {
      stage = first;
      parity ^= 1;
    }
  }

  [[nodiscard]] __device__ uint32_t full() const { return stage; }
  [[nodiscard]] __device__ uint32_t empty() const { return stage + 8; }
  [[nodiscard]] __device__ uint32_t sums(int index) const {
    return stage + DirectLayout::kSums + (index * DirectLayout::kSumBytes);
  }

  uint32_t first;
  uint32_t end;
  uint32_t stage;
  uint32_t parity = 0;
};

// The CTA's choice and tiles.
struct Share {
  __device__ explicit Share(const DirectArgs& args) {
    const auto ctas = static_cast<uint32_t>(args.layout.ctas_per_choice);
    const uint32_t part = blockIdx.x % ctas;
    choice = static_cast<int>(blockIdx.x / ctas);
    first_row_tile = static_cast<int>(part * args.matrix.row_tiles / ctas);
    const auto end = static_cast<int>((part + 1) * args.matrix.row_tiles / ctas);
    tiles = (end - first_row_tile) * args.matrix.column_tiles;
  }

  int choice;
  int first_row_tile;
  int tiles;
};

// Leaves each pair of rows' sums and scales in the stage. Past the CTA's last tile it multiplies
// whatever the stage holds, which is cheaper than asking.
template <class Decoder>
class Multiplier {
  static constexpr int kCount = direct_multipliers(Decoder::kCodec);
  static constexpr int kGroups = sums_per_tile(Decoder::kCodec);
  static constexpr int kChunksPerTile = 2 * kGroups * Decoder::kWgmmas;
  using Types = Product<Decoder, 8>;

 public:
  __device__ __forceinline__ Multiplier(const DirectArgs& args, int warpgroup)
      : args_(args),
        reader_(args.matrix,
                DirectLayout::tiles_offset(Decoder::kCodec) + (warpgroup * args.matrix.tile_bytes)),
        result_((warpgroup * kGroups * DirectLayout::kSumBytes) + (threadIdx.x % 128 / 4 * 16)),
        column_tile_(__shfl_sync(kAllLanes, warpgroup % args.matrix.column_tiles, 0)),
        stride_(__shfl_sync(kAllLanes, kCount % args.matrix.column_tiles, 0)) {}

  __device__ __forceinline__ void run(int tiles) {
    DirectRing ring(args_.layout);
#pragma unroll 1
    do {
      barrier_wait(ring.full(), ring.parity);
      multiply(ring);
      release_to_copies(ring.empty());
      ring.advance(args_.layout);
      column_tile_ += stride_;
      if (column_tile_ >= args_.matrix.column_tiles) column_tile_ -= args_.matrix.column_tiles;
      tiles -= kCount;
    } while (__any_sync(kAllLanes, tiles > 0));
  }

 private:
  __device__ __forceinline__ void multiply(const DirectRing& ring) const {
    typename Decoder::Fragment fragments[2];
    typename Types::Sum sums[kGroups][Types::kRegisters];
    float2 scales[kGroups];
    if constexpr (kGroups == 1) {
      reader_.decode(fragments[0], ring.stage);
      start(sums[0], fragments[0], 0);
      scales[0] = scales_of_tile(ring.stage);
    } else {
      const GroupedTile<Decoder> tile = reader_.read_groups(ring.stage);
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        // There are registers for two groups' weights.
        if (group >= 2) wgmma_wait<1>();
        tile.decode(fragments[group % 2], group);
        start(sums[group], fragments[group % 2], group);
        scales[group] = tile.scales[group];
      }
    }
    wgmma_wait();
#pragma unroll
    for (auto& of_group : sums) pin(of_group);
    if (threadIdx.x % 4 != 0) return;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      store_shared_16(ring.sums(group) + result_,
                      {std::bit_cast<uint32_t>(sums[group][0]), __float_as_uint(scales[group].x),
                       std::bit_cast<uint32_t>(sums[group][Types::kRegisters / 2]),
                       __float_as_uint(scales[group].y)});
    }
  }

  __device__ __forceinline__ void start(typename Types::Sum (&sums)[Types::kRegisters],
                                        typename Decoder::Fragment& fragment, int group) const {
    pin(fragment);
    wgmma_fence();
    const uint32_t row = (shared_start() + args_.layout.row_offset) / 16;
    const auto token = [&](int i) {
      return single_token_descriptor(row + (column_tile_ * kChunksPerTile) +
                                     (2 * ((group * Decoder::kWgmmas) + i)));
    };
    Types::Instruction::template run<Decoder::kOperand, false>(sums, fragment, token(0));
#pragma unroll
    for (int i = 1; i < Decoder::kWgmmas; ++i) {
      Types::Instruction::template run<Decoder::kOperand, true>(sums, fragment + (4 * i), token(i));
    }
    wgmma_commit();
  }

  [[nodiscard]] __device__ __forceinline__ float2 scales_of_tile(uint32_t stage) const {
    const float2 scales =
        Decoder::kHasRowScales ? reader_.row_scales(stage) : reader_.scales(stage);
    if constexpr (Decoder::kCodec != Codec::Fp8Block) return scales;
    const float of_group = __uint_as_float(
        load_shared_4(shared_start() + DirectLayout::kGroupScales + (4 * column_tile_)));
    return {scales.x * of_group, scales.y * of_group};
  }

  const DirectArgs& args_;
  TileReader<Decoder> reader_;
  uint32_t result_;
  int column_tile_;
  int stride_;
};

// One pair of rows, summed over the tiles of a row tile.
template <class Decoder>
struct PairTotal {
  using Sum = typename Product<Decoder, 8>::Sum;
  using Total = typename Product<Decoder, 8>::Total;

  // Returns the scaled totals so far.
  __device__ __forceinline__ float2 add(uint4 result, const MatrixTiles& /*matrix*/) {
    const float2 scales = {__uint_as_float(result.y), __uint_as_float(result.w)};
    if constexpr (!Decoder::kHasRowScales) {
      low = fmaf(static_cast<float>(std::bit_cast<Sum>(result.x)), scales.x, low);
      high = fmaf(static_cast<float>(std::bit_cast<Sum>(result.z)), scales.y, high);
      return {low, high};
    } else {
      low += std::bit_cast<Sum>(result.x);
      high += std::bit_cast<Sum>(result.z);
      return {static_cast<float>(low) * scales.x, static_cast<float>(high) * scales.y};
    }
  }

  Total low = 0;
  Total high = 0;
};

template <>
struct PairTotal<Int4Fp8Decoder> {
  __device__ __forceinline__ float2 add(uint4 result, const MatrixTiles& matrix) {
    const uint32_t scales =
        units.express({__uint_as_float(result.y), __uint_as_float(result.w)}, matrix.scale_limit,
                      [&](uint32_t ratios) { both = multiply_fp16(both, ratios); });
    both = fma_fp16(__byte_perm(result.x, result.z, 0x5410), scales, both);
    const float2 totals = unpack_fp16(both);
    return {totals.x * units.units().x, totals.y * units.units().y};
  }

  RowUnits units;
  uint32_t both = 0;
};

// `column` is the output of the lane's first row.
__device__ __forceinline__ void store_pair(const DirectArgs& args, std::uint16_t* row, int column,
                                           float2 pair, float2 biases) {
  const Epilogue& epilogue = args.epilogue;
  if (args.output_factors == nullptr) {
    const float scale = __uint_as_float(load_shared_4(shared_start() + DirectLayout::kRowScale));
    pair = {pair.x * scale, pair.y * scale};
  }
  if (epilogue.first_bias >= 0) pair = {__fadd_rn(pair.x, biases.x), __fadd_rn(pair.y, biases.y)};
  if (epilogue.is_swiglu) {
    pair.x = swiglu(pair.x, pair.y);
  } else if (args.matrix.gated) {
    pair.x = hidden_value(epilogue.function, pair.x, pair.y);
  } else if (epilogue.squares_relu) {
    pair = {squared_relu(pair.x), squared_relu(pair.y)};
  }
  const uint32_t bits =
      args.output.dtype == DType::Float16 ? pack_fp16(pair.x, pair.y) : pack_bf16(pair.x, pair.y);
  const std::uint64_t policy = store_policy(args.output.stays_in_cache);
  store_global_if(column < args.output.columns, row + column, static_cast<std::uint16_t>(bits),
                  policy);
  store_global_if(!args.matrix.gated && column + kTilePairs < args.output.columns,
                  row + column + kTilePairs, static_cast<std::uint16_t>(bits >> 16), policy);
}

template <class Decoder>
__device__ __forceinline__ void copy_and_add(const DirectArgs& args, const Share& share,
                                             const std::byte* block) {
  constexpr int kTiles = direct_multipliers(Decoder::kCodec);
  constexpr int kGroups = sums_per_tile(Decoder::kCodec);
  const MatrixTiles& matrix = args.matrix;
  const std::byte* source =
      block + matrix.offset +
      (int64_t{share.first_row_tile} * matrix.column_tiles * matrix.tile_bytes);
  const std::uint64_t policy = load_policy(args.batch.tokens == 1);
  int uncopied = share.tiles * matrix.tile_bytes;
  DirectRing ring(args.layout);
  const auto refill = [&] {
    const int bytes = min(uncopied, kTiles * matrix.tile_bytes);
    if (bytes > 0 && is_elected()) {
      barrier_arrive_expecting(ring.full(), bytes);
      bulk_copy(ring.sums(kTiles * kGroups), source, bytes, ring.full(), policy);
    }
    source += bytes;
    uncopied -= bytes;
    ring.advance(args.layout);
  };
#pragma unroll 1
  while (ring.parity == 0) refill();
  ring.parity = 0;

  const auto lane = static_cast<int>(threadIdx.x % 32);
  const int outputs = matrix.gated ? kTilePairs : kTileRows;
  auto* row =
      static_cast<std::uint16_t*>(args.output.data) + (int64_t{share.choice} * args.output.pitch);
  int row_tile = share.first_row_tile;
  const auto load_biases = [&]() -> float2 {
    if (args.epilogue.first_bias < 0) return {};
    return {load_bias(args.epilogue, matrix.gated, block, row_tile, lane, false),
            load_bias(args.epilogue, matrix.gated, block, row_tile, lane, true)};
  };
  float2 biases = load_biases();
  int left_in_row = matrix.column_tiles;
  PairTotal<Decoder> total;
#pragma unroll 1
  for (int left = share.tiles; left > 0; left -= kTiles) {
    barrier_wait(ring.empty(), ring.parity);
    uint4 results[kTiles * kGroups];
#pragma unroll
    for (int i = 0; i < kTiles * kGroups; ++i)
      results[i] = load_shared_16(ring.sums(i) + (16 * lane));
    __syncwarp();
    refill();
    if (left_in_row > kTiles) {
#pragma unroll
      for (const uint4& result : results) total.add(result, matrix);
      left_in_row -= kTiles;
      continue;
    }
#pragma unroll
    for (int i = 0; i < kTiles * kGroups; ++i) {
      const float2 pair = total.add(results[i], matrix);
      if ((i + 1) % kGroups != 0 || i / kGroups >= left || --left_in_row > 0) continue;
      store_pair(args, row, (row_tile * outputs) + lane, pair, biases);
      ++row_tile;
      biases = load_biases();
      left_in_row = matrix.column_tiles;
      total = {};
    }
  }
  if (args.output_factors != nullptr && share.first_row_tile == 0 && lane == 0) {
    args.output_factors[share.choice] =
        __uint_as_float(load_shared_4(shared_start() + DirectLayout::kRowScale));
  }
}

struct Found {
  int expert;
  int64_t offset;
};

// By one warp. The first 128 addresses are loaded together with the id, which saves a trip to the
// cache before the first weights can be asked for.
__device__ __forceinline__ Found find_expert(const DirectArgs& args, int choice) {
  const AddressTable& table = args.blocks;
  if (table.addresses == nullptr) return {0, 0};
  const int id = early_expert_of(args.batch, choice, table.experts);
  const auto load = [&](int i) {
    const int each = (32 * i) + static_cast<int>(threadIdx.x % 32);
    return __ldcg(&table.addresses[min(each, table.experts - 1)].offset);
  };
  // As an array, the compiler would index them in local memory.
  const int64_t first = load(0);
  const int64_t second = load(1);
  const int64_t third = load(2);
  const int64_t fourth = load(3);
  const int expert = __shfl_sync(kAllLanes, id, 0);
  const bool is_even = (expert & 32) == 0;
  int64_t offset = is_even ? first : second;
  if ((expert & 64) != 0) offset = is_even ? third : fourth;
  if (expert >= 128) offset = early_address_of(table, expert).offset;
  return {expert, __shfl_sync(kAllLanes, offset, expert & 31)};
}

template <class Decoder, int kWarpgroups = direct_warpgroups(Decoder::kCodec)>
__global__ void __launch_bounds__((128 * kWarpgroups) + 32, 2)
    direct_kernel(const __grid_constant__ DirectArgs args) {
  const uint32_t start = nanoseconds();
  const bool waits_first = args.hidden == nullptr;
  const Share share(args);
  if (share.choice >= args.batch.choices()) {
    // A spare CTA only holds its SM until the next kernel's CTAs have been placed, which would
    // otherwise get two to that SM.
    start_kernel(waits_first);
    wait_for_previous_kernel();
    __nanosleep(1500);
    return;
  }
  const uint32_t input_ready = shared_start();
  if (static_cast<int>(threadIdx.x) < args.layout.stages) {
    DirectRing ring(args.layout);
    ring.stage += threadIdx.x * args.layout.stage_bytes;
    barrier_init(ring.full(), 1);
    barrier_init(ring.empty(), 128 * direct_multipliers(Decoder::kCodec));
    if (threadIdx.x == 0) barrier_init(input_ready, 1);
    fence_async_proxy();
  }
  __syncthreads();

  const int warpgroup = __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x / 128), 0);
  const uint32_t shared_expert = shared_start() + DirectLayout::kExpert;
  const uint32_t first_stage = DirectRing(args.layout).full();
  if (warpgroup == kWarpgroups) {
    prefetch_addresses(args.blocks, static_cast<int>(threadIdx.x % 32));
    start_kernel(waits_first);
    // The others learn it with the first stage. They would wait for a load of their own.
    const auto [expert, offset] = find_expert(args, share.choice);
    if (is_elected()) {
      store_shared_4(shared_expert, expert);
      if (expert < 0) barrier_arrive(first_stage);
    }
    while (!waits_first && nanoseconds() - start < args.delay_nanoseconds &&
           !barrier_is_done(input_ready, 0)) {
      __nanosleep(64);
    }
    if (__any_sync(kAllLanes, expert >= 0))
      copy_and_add<Decoder>(args, share, args.blocks.base + offset);
    return;
  }

  Multiplier<Decoder> multiplier(args, warpgroup);
  const DirectRow<Decoder::kCodec, 128 * kWarpgroups> row(args, share.choice);
  start_kernel(waits_first);
  wait_for_previous_kernel();
  if (threadIdx.x == (128 * kWarpgroups) - 1) barrier_arrive(input_ready);
  row.quantize();
  if (warpgroup >= direct_multipliers(Decoder::kCodec)) return;
  barrier_wait(first_stage, 0);
  const auto expert = static_cast<int>(load_shared_4(shared_expert));
  if (__any_sync(kAllLanes, expert >= 0)) multiplier.run(share.tiles);
}

template <class Decoder>
void launch(const DirectArgs& args, cudaStream_t stream) {
  launch_dependent(reinterpret_cast<const void*>(direct_kernel<Decoder>), &args, args.layout.ctas,
                   (128 * direct_warpgroups(Decoder::kCodec)) + 32, args.layout.total_bytes,
                   stream);
}

}  // namespace

void launch_direct(const DirectArgs& args, Codec codec, cudaStream_t stream) {
  switch (codec) {
    case Codec::Int4Fp8: return launch<Int4Fp8Decoder>(args, stream);
    case Codec::Int4Int8: return launch<Int4Int8Decoder>(args, stream);
    case Codec::Int8Int8: return launch<Int8Decoder>(args, stream);
    case Codec::Fp8Fp8: return launch<Fp8Decoder<Codec::Fp8Fp8>>(args, stream);
    case Codec::Fp8Block: return launch<Fp8Decoder<Codec::Fp8Block>>(args, stream);
    case Codec::Int4Half: return launch<Int4HalfDecoder<Codec::Int4Half, 128>>(args, stream);
    case Codec::Int4Half64: return launch<Int4HalfDecoder<Codec::Int4Half64, 64>>(args, stream);
    case Codec::Int4Half32: return launch<Int4HalfDecoder<Codec::Int4Half32, 32>>(args, stream);
    case Codec::Mxfp4Half: return launch<Mxfp4Decoder>(args, stream);
    case Codec::Nvfp4Half: return launch<Nvfp4Decoder>(args, stream);
    case Codec::Int4Half16:
    case Codec::Int8Half:
    case Codec::Fp8Half:
    case Codec::Half:
    case Codec::BFloat: fail("no direct kernel was built for this weight type");
  }
}

}  // namespace moeq::cuda::sm90
