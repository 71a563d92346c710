#pragma once

#include <array>

#include "cuda/common/operand.hpp"
#include "layout/layer_layout.hpp"

namespace moeq::cuda {

inline constexpr int64_t kWorkspaceAlignment = 256;
inline constexpr int64_t kMaxChoices = int64_t{1} << 24;
inline constexpr int64_t kMaxDirectChoices = 128;

// The scratch memory of one call, as byte offsets. Nothing in it outlives the call or has to be
// initialized, so one workspace serves every layer on a stream.
struct Workspace {
  Workspace(const LayerLayout& layout, int64_t choices, DType dtype, OperandOf operand_of);

  int rows = 0;  // Choices, and the padding between experts.
  int hidden_pitch = 0;
  int output_pitch = 0;

  int64_t tile_counts = 0;
  int64_t claimed_items = 0;
  int64_t tiles = 0;       // Of the commonest kind of expert.
  int64_t rare_tiles = 0;  // Of all others.
  int64_t row_of_choice = 0;
  int64_t output_factors = 0;
  int64_t scales = 0;
  int64_t planes = 0;
  int64_t planes_bytes = 0;
  // The hidden values; or gate and up, where they are not fused.
  std::array<int64_t, 2> hidden{};
  int64_t direct_hidden = 0;  // Not under the output: the direct kernel reads it while it writes.
  int64_t output = 0;
  int64_t bytes = 0;
};

}  // namespace moeq::cuda
