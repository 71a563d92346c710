// The integer kernel's sums for a single input, where memory is the limit. It is then cheaper to
// turn the input into the order of the tile, to read tiles in the order of their addresses, and to
// add across lanes at the end.
//
// `Lines` multiplies the cache line that a pair of rows has in a slab. It has Dot and:
//
//   Sums                     of a pair, spread over lanes
//   start_slab(input, slab)  slab 0 starts a tile
//   add(sums, line)          returns them with that line's products
//   rows(sums)               from those of kLanes pairs: the upper rows' sums, and the lower ones'
#pragma once

#include "cpu/integer_kernel.hpp"

namespace moeq::cpu {
namespace {

template <class Lines, int kStrips>
[[gnu::noinline, gnu::flatten]] void stream_side_by_side(std::span<const Strip, kStrips> strips) {
  using Dot = typename Lines::Dot;
  using Sums = typename Lines::Sums;
  constexpr int kAheadBytes = 3072 / kStrips;
  const MatrixLayout& matrix = strips[0].matrix;
  const auto* inputs = at_byte<IntegerInput<typename Dot::Code, 1>>(strips[0].inputs[0], 0);
  Lines lines(matrix);
  TileScales<typename Dot::Isa, 1> scales(matrix);
  Sums sums[kStrips][kTilePairs];

  for (int64_t column_tile = 0; column_tile < matrix.column_tiles; ++column_tile) {
    const auto& input = inputs[column_tile];
    const std::byte* tiles[kStrips];
    for (int i = 0; i < kStrips; ++i) tiles[i] = strips[i].tile(column_tile);

    unrolled<Dot::kBits / 2>([&](auto slab) {
      lines.start_slab(input.codes.data(), slab);
#pragma GCC unroll 2
      for (int pair = 0; pair < kTilePairs; ++pair) {
        unrolled<kStrips>([&](auto i) {
          const std::byte* line = tiles[i] + (slab * kSlabBytes) + (pair * kPairBytes);
          __builtin_prefetch(line + kAheadBytes);
          sums[i][pair] = lines.add(slab == 0 ? Sums{} : sums[i][pair], line);
        });
      }
    });

    for (int i = 0; i < kStrips; ++i) {
      for (int offset = matrix.scales_offset; offset < matrix.tile_bytes; offset += 64) {
        __builtin_prefetch(tiles[i] + offset + kAheadBytes);
      }
      scales.read(matrix, tiles[i]);
      scales.raise(matrix, strips[i].largest_scales);
      for (int pair = 0; pair < kTilePairs; pair += Dot::Isa::kLanes) {
        const auto [upper, lower] = lines.rows(&sums[i][pair]);
        add_to_total<Dot>(*strips[i].sums, pair, upper, scales, input);
        add_to_total<Dot>(*strips[i].sums, pair + kTilePairs, lower, scales, input);
      }
    }
  }
}

template <class Lines>
void stream(std::span<const Strip> strips) {
  if (strips.size() == 1) {
    stream_side_by_side<Lines, 1>(strips.first<1>());
  } else {
    stream_side_by_side<Lines, kStreams>(strips.first<kStreams>());
  }
}

}  // namespace
}  // namespace moeq::cpu
