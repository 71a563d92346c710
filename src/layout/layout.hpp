// Where everything lies in a packed matrix and in an expert's block.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "core/expert_function.hpp"
#include "core/scheme.hpp"
#include "layout/tile.hpp"

namespace moeq {

inline constexpr int64_t kBlockAlignment = 512;
inline constexpr int64_t kMaxColumns = 32768;  // One CTA holds a row in its registers.
inline constexpr int64_t kMaxRows = int64_t{1} << 20;
inline constexpr int kMaxExperts = 2048;
inline constexpr int kMaxSlotsOfAllRanks = 65536;

//   | tiles, by row tile and then by input | row scales | static input scale | input order |
//
// Edges are padded with zero codes and zero scales. The last three parts exist only if the scheme
// has them: bf16 numbers in the order of a tile's scales, one float in 16 bytes, and one int32 per
// input.
struct MatrixLayout {
  bool operator==(const MatrixLayout&) const = default;

  [[nodiscard]] constexpr int outputs_per_tile() const { return gated ? kTilePairs : kTileRows; }
  [[nodiscard]] constexpr int64_t tile_offset(int64_t row_tile, int64_t column_tile) const {
    return offset + (((row_tile * column_tiles) + column_tile) * tile_bytes);
  }
  [[nodiscard]] constexpr int64_t row_scales_offset(int64_t row_tile) const {
    return tile_offset(row_tiles, 0) + (row_tile * kRowScaleBytes);
  }

  Scheme scheme;
  int64_t rows = 0;  // Outputs. If gated, each has a gate row and an up row.
  int64_t columns = 0;
  bool gated = false;
  bool ends_in_function = false;  // If its outputs alone make the hidden values.
  bool ends_in_swiglu = false;    // If that function is SwiGLU.

  int64_t row_tiles = 0;
  int64_t column_tiles = 0;

  // Within a tile. A scale that covers more than a tile's row is repeated in each.
  NibbleEncoding nibbles = NibbleEncoding::PlusEight;
  int groups_per_tile = 0;
  DType stored_scale_type = DType::BFloat16;  // fp16 is widened to fp32, unless it is narrow.
  int scales_offset = 0;
  int zero_points_offset = 0;
  int tensor_scales_offset = 0;  // 0 if there are none.
  int tile_bytes = 0;

  // From the start of the block.
  int64_t offset = 0;
  int64_t input_scale_offset = 0;
  int64_t input_order_offset = 0;
  int64_t end = 0;
};

// What a version of the format decides: the layout of a matrix that starts at its block's first
// byte.
using LayOut = MatrixLayout (*)(const Scheme& scheme, int64_t rows, int64_t columns, bool gated);

// By the version that is written.
MatrixLayout lay_out_newest(const Scheme& scheme, int64_t rows, int64_t columns, bool gated);

enum Projection : std::uint8_t { kGate, kUp, kDown };
inline constexpr std::array kProjections = {kGate, kUp, kDown};

// One relocatable block. It is an expert (gate, if it has one, and up, fused or not; then down) or
// a dense matrix. An expert with biases starts with them, in fp32: gate's, up's and down's.
struct BlockLayout {
  // `fused` needs gate and up to have one scheme, and to treat their input alike.
  static BlockLayout expert(const std::array<Scheme, 3>& schemes, int64_t hidden,
                            int64_t intermediate, bool fused, const ExpertFunction& function = {},
                            LayOut lay_out = lay_out_newest);
  static BlockLayout dense(const Scheme& scheme, int64_t rows, int64_t columns,
                           LayOut lay_out = lay_out_newest);
  bool operator==(const BlockLayout&) const = default;

  [[nodiscard]] bool is_dense() const { return matrices.size() == 1; }
  [[nodiscard]] bool is_fused() const { return matrices.front().gated; }
  [[nodiscard]] const MatrixLayout& last() const { return matrices.back(); }
  [[nodiscard]] int64_t first_bias(Projection projection) const {
    return projection * last().columns;
  }
  [[nodiscard]] int64_t biases() const {
    return function.has_biases ? first_bias(kDown) + last().rows : 0;
  }
  // Without a gate, up stands for it.
  [[nodiscard]] const MatrixLayout& matrix_of(Projection projection) const;

  std::vector<MatrixLayout> matrices;
  int64_t bytes = 0;
  ExpertFunction function{};
};

}  // namespace moeq
