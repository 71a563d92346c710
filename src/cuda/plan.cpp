#include "cuda/plan.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/error.hpp"

namespace moeq::cuda {

std::string Plan::describe() const {
  std::string text = concat(tile_tokens, " tokens");
  for (const int index : shapes) text += concat(" s", index);
  return text;
}

bool fits(const MatrixLayout& matrix, int shape, int tile_tokens) {
  return has_kernel(matrix.codec, shape) && tile_tokens <= kShapes[shape].max_tokens &&
         StageLayout::of(kShapes[shape], matrix, tile_tokens).stages >= 2 &&
         (is_power_of_two(tile_tokens) || matrix.codec == Codec::Int4Fp8);
}

int64_t max_token_tiles(int64_t slots, int experts, int tile_tokens) {
  const int64_t active = std::min<int64_t>(slots, experts);
  return active + ((slots - active) / tile_tokens);
}

int grid_blocks(const Problem& problem, const MatrixLayout& matrix, int shape, int tile_tokens) {
  const int64_t items =
      max_token_tiles(problem.tokens * problem.top_k, problem.layout.experts(), tile_tokens) *
      ceil_div(matrix.row_tiles, kShapes[shape].row_tiles());
  return static_cast<int>(
      std::min(items, int64_t{problem.gpu.sm_count} * kShapes[shape].blocks_per_sm));
}

Plan choose_plan(const Problem& problem) { return uniform_plans(problem.layout).back(); }

std::vector<Plan> uniform_plans(const LayerLayout& layout) {
  std::vector<Plan> plans;
  for (const int tile_tokens : kTileTokens) {
    for (int shape = 0; shape < std::ssize(kShapes); ++shape) {
      Plan plan{.tile_tokens = tile_tokens};
      bool all_fit = true;
      for (const BlockLayout& kind : layout.kinds()) {
        for (const MatrixLayout& matrix : kind.matrices) {
          all_fit = all_fit && fits(matrix, shape, tile_tokens);
          plan.shapes.push_back(shape);
        }
      }
      if (all_fit) plans.push_back(std::move(plan));
    }
  }
  return plans;
}

}  // namespace moeq::cuda
