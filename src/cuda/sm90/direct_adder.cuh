// The warp of the direct kernel that copies the tiles, and adds up their sums in the order of the
// GEMM. So a token gives the same bits here as in a large batch.
#pragma once

#include <bit>

#include "cuda/common/biases.cuh"
#include "cuda/common/hidden.cuh"
#include "cuda/sm90/decoders.cuh"
#include "cuda/sm90/direct_ring.cuh"
#include "cuda/sm90/row_units.cuh"
#include "cuda/sm90/wgmma.cuh"

namespace moeq::cuda::sm90 {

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

// `column` is the output of the lane's first row, and `biases` the address of its pair's.
template <bool kIsGeneral>
__device__ __forceinline__ void store_pair(const DirectArgs& args, std::uint16_t* row, int column,
                                           float2 pair, uint32_t biases) {
  const Epilogue& epilogue = args.epilogue;
  if (args.output_factors == nullptr) {
    const float scale = __uint_as_float(load_shared_4(shared_start() + RowRoom::kRowScale));
    pair = {pair.x * scale, pair.y * scale};
  }
  if (kIsGeneral && epilogue.first_bias >= 0) {
    const float2 both = load_shared_floats(biases);
    pair = {__fadd_rn(pair.x, both.x), __fadd_rn(pair.y, both.y)};
  }
  if (args.matrix.gated) {
    pair.x = !kIsGeneral || epilogue.is_plain ? swiglu(pair.x, pair.y)
                                              : hidden_value(epilogue.function, pair.x, pair.y);
  } else if (kIsGeneral && epilogue.squares_relu) {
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

// While the first weights are on their way. Fetched with each row, they would hold up the copies.
__device__ __forceinline__ void copy_biases(const DirectArgs& args, const Share& share,
                                            const std::byte* block, uint32_t target) {
  constexpr int kAtOnce = 4;
  const int row_tiles = share.tiles / args.matrix.column_tiles;
#pragma unroll 1
  for (int first = 0; first < row_tiles; first += kAtOnce) {
    float found[2 * kAtOnce];
#pragma unroll
    for (int i = 0; i < 2 * kAtOnce; ++i) {
      found[i] =
          load_bias(args.epilogue, args.matrix.gated, block, share.first_row_tile + first + (i / 2),
                    static_cast<int>(threadIdx.x % 32), i % 2 != 0);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i < row_tiles)
        store_shared_8(target + (4 * kTileRows * (first + i)),
                       {__float_as_uint(found[2 * i]), __float_as_uint(found[(2 * i) + 1])});
    }
  }
}

// The upper of two levels. They arrive while the first row tile is multiplied.
__device__ __forceinline__ void copy_row_scales(const DirectArgs& args, const Share& share,
                                                const std::byte* block) {
  const int bytes = share.tiles / args.matrix.column_tiles * kRowScaleBytes;
  const std::byte* source =
      block + args.matrix.row_scales_offset + (int64_t{share.first_row_tile} * kRowScaleBytes);
#pragma unroll 1
  for (int first = 0; first < bytes; first += 16 * 32) {
    const int own = first + (16 * static_cast<int>(threadIdx.x % 32));
    start_copy_16_if(own < bytes, shared_start() + args.layout.row_scales_offset + own,
                     source + own);
  }
}

// A pair's place among the row scales follows from that among the biases, which are twice as large.
// There is no register for both.
__device__ __forceinline__ float2 times_row_scales(const DirectLayout& layout, float2 pair,
                                                   uint32_t biases) {
  finish_copies_16();
  __syncwarp();
  const uint32_t place = (biases - shared_start() - layout.room.end) / 2;
  const float2 scales =
      unpack_bf16(load_shared_4(shared_start() + layout.row_scales_offset + place));
  return {pair.x * scales.x, pair.y * scales.y};
}

template <class Decoder, bool kIsGeneral>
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
  uint32_t biases = shared_start() + args.layout.room.end + (8 * lane);
  if (kIsGeneral && args.epilogue.first_bias >= 0) copy_biases(args, share, block, biases);
  constexpr bool kHasTwoLevels = Decoder::kCodec == Codec::TwoLevel;
  if constexpr (kHasTwoLevels) copy_row_scales(args, share, block);
  int column = (share.first_row_tile * outputs) + lane;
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
    fence_async_proxy();
    refill();
    if (left_in_row > kTiles) {
#pragma unroll
      for (const uint4& result : results) total.add(result, matrix);
      left_in_row -= kTiles;
      continue;
    }
#pragma unroll
    for (int i = 0; i < kTiles * kGroups; ++i) {
      float2 pair = total.add(results[i], matrix);
      if ((i + 1) % kGroups != 0 || i / kGroups >= left || --left_in_row > 0) continue;
      if constexpr (kHasTwoLevels) pair = times_row_scales(args.layout, pair, biases);
      store_pair<kIsGeneral>(args, row, column, pair, biases);
      column += outputs;
      biases += 4 * kTileRows;
      left_in_row = matrix.column_tiles;
      total = {};
    }
  }
  if (args.output_factors != nullptr && share.first_row_tile == 0 && lane == 0) {
    args.output_factors[share.choice] =
        __uint_as_float(load_shared_4(shared_start() + RowRoom::kRowScale));
  }
}

}  // namespace moeq::cuda::sm90
