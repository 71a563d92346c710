// How the direct kernel divides a matrix among CTAs, and a CTA's shared memory.
#pragma once

#include <algorithm>

#include "cuda/common/estimates.hpp"
#include "cuda/common/row_room.hpp"
#include "cuda/sm90/kernel_shapes.hpp"

namespace moeq::cuda::sm90 {

// A mixed kernel is built for each of the first, as the codec of a layer's smallest experts. It
// also takes one kind of each of the others, which is what a budget or an ignored expert adds.
inline constexpr std::array kUsualCodecs = {Codec::Int4Fp8,  Codec::Int4Int8, Codec::TwoLevel,
                                            Codec::Int4Half, Codec::Int8Int8, Codec::Fp8Block};
inline constexpr std::array kWideCodecs = {Codec::Int8Int8, Codec::BFloat, Codec::Half};

struct MixedKinds {
  int usual = 0;
  std::array<int, kWideCodecs.size()> wide{};  // -1 for a codec that no kind has.
};

// A token's last choices are taken to be the layer's shared experts. If those are wider than the
// rest, each gets the CTAs of several choices, or they would end long after the others.
struct SharedChoices {
  static SharedChoices of(const Problem& problem) {
    return {std::min(problem.layout.shared_experts(), problem.top_k),
            shared_weight_ratio(problem.layout)};
  }

  // How many usual choices a token's are worth.
  [[nodiscard]] constexpr int units(int top_k) const { return top_k + (count * (ratio - 1)); }

  int count = 0;
  int ratio = 1;
};

inline int choices_worth(const Problem& problem) {
  return static_cast<int>(problem.tokens) * SharedChoices::of(problem).units(problem.top_k);
}

// The adding warp has no registers for the sums of shorter groups, unless their scales are in the
// decoded weights.
inline bool has_direct_kernel(const MatrixLayout& matrix) {
  const Codec codec = codec_of(matrix);
  return codec == Codec::Nvfp4Half || codec == Codec::TwoLevel ||
         matrix.groups_per_tile <= sums_per_tile(codec);
}

// The warpgroups that quantize: as many as leave registers for two CTAs on an SM.
constexpr int direct_warpgroups(Codec codec) {
  return planes_per_tile(operand_of(codec)) == 1 ? 4 : 3;
}

// Those of them that multiply. Where there is nothing to decode two keep up, and make for more and
// smaller stages.
constexpr int direct_multipliers(Codec codec) {
  const bool copies = codec == Codec::Int8Int8 || codec == Codec::Fp8Fp8 ||
                      codec == Codec::Fp8Block || codec == Codec::Half || codec == Codec::BFloat;
  return copies ? 2 : direct_warpgroups(codec);
}

// Each choice has its own CTAs, which share the row tiles evenly. A CTA's tiles lie back to back,
// and a stage holds the next one for each multiplying warpgroup, with room for their sums.
//
//   | "input ready" | the rest of the RowRoom | biases | row scales | stages |
//
//   stage: | full, empty | sums of each tile | tiles |
struct DirectLayout {
  static constexpr int kSums = 128;
  static constexpr int kSumBytes = 16 * kTilePairs;

  static constexpr int tiles_offset(Codec codec) {
    return kSums + (direct_multipliers(codec) * sums_per_tile(codec) * kSumBytes);
  }

  static DirectLayout of(const MatrixLayout& matrix, bool has_biases, int choices, int sm_count) {
    const Codec codec = codec_of(matrix);
    DirectLayout layout;
    // The fewest CTAs with the least share. CTAs with less would only slow the others down.
    const int64_t share = ceil_div(matrix.row_tiles, std::max(sm_count / choices, 1));
    layout.ctas_per_choice = static_cast<int>(ceil_div(matrix.row_tiles, share));
    const int busy = choices * layout.ctas_per_choice;
    if (2 * busy <= sm_count) {
      // The next kernel has SMs of its own, and these few need deep rings.
      layout.ctas = busy;
      layout.total_bytes = shared_bytes_per_cta(1);
    } else {
      // A CTA of gate/up and one of down share an SM. Gate/up takes more than half of it, so
      // that two of its CTAs never land on the same one.
      layout.ctas = std::max(busy, sm_count);
      layout.total_bytes = shared_bytes_per_cta(2) + (matrix.ends_in_function ? 2048 : -2048);
    }
    layout.room = RowRoom::of(matrix, operand_of(codec), matrix.scheme.reordered);
    layout.row_scales_offset =
        layout.room.end + static_cast<int>(has_biases ? 4 * kTileRows * share : 0);
    layout.ring_offset = layout.row_scales_offset +
                         static_cast<int>(codec == Codec::TwoLevel ? kRowScaleBytes * share : 0);
    layout.stage_bytes = tiles_offset(codec) + (direct_multipliers(codec) * matrix.tile_bytes);
    layout.stages = (layout.total_bytes - layout.ring_offset) / layout.stage_bytes;
    return layout;
  }

  int ctas = 0;  // With spare ones, which have no choice.
  int ctas_per_choice = 0;
  RowRoom room;
  int row_scales_offset = 0;
  int ring_offset = 0;
  int stage_bytes = 0;
  int stages = 0;
  int total_bytes = 0;
};

}  // namespace moeq::cuda::sm90
