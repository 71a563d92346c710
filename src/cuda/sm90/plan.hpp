// Choosing tiles: a cost model over the problem's sizes. It needs no GPU.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "cuda/common/kernel_family.hpp"
#include "cuda/common/token_tiles.hpp"
#include "cuda/sm90/direct_layout.hpp"

namespace moeq::cuda::sm90 {

// The most rows that a token tile may have.
inline constexpr std::array kTileTokens = {16, 32, 48, 64, 80, 96, 112, 128, 160, 192};
static_assert(kTileTokens.back() <= kMaxTileTokens);

inline constexpr int64_t kMaxDirectChoices = 128;

struct Plan {
  int tile_tokens = 0;
  std::vector<int> shapes;  // Into kShapes: one for each matrix of each kind of block.

  // Takes the direct kernel in their place, unless x is fp32, fp16 and rotated, or not aligned to
  // 16 bytes.
  bool is_direct = false;
  std::uint32_t direct_delay_nanoseconds = 0;  // See DirectArgs.

  [[nodiscard]] std::string describe() const;
};

// Whether a kernel of this shape exists for the matrix, and can hold such tiles.
bool fits(const MatrixLayout& matrix, int shape, int tile_tokens);

// How many are expected to get a token, if routing is uniform.
double active_experts(const Problem& problem);

bool can_run_direct(const Problem& problem);

// If a mixed direct kernel takes this matrix of every kind.
std::optional<MixedKinds> mixed_kinds(const LayerLayout& layout, std::size_t index);

// No routing makes more token tiles.
int64_t max_token_tiles(int64_t choices, int experts, int tile_tokens);

int grid_ctas(const Problem& problem, const MatrixLayout& matrix, int shape, int tile_tokens);

// How much of each of its likely row tiles a CTA of gate/up should fetch while the sort runs.
int prefetch_bytes(const Problem& problem, const MatrixLayout& matrix, int shape, int ctas);

Plan choose_plan(const Problem& problem);

// Every plan that gives all matrices one shape, for tests and tuning.
std::vector<Plan> uniform_plans(const LayerLayout& layout);

}  // namespace moeq::cuda::sm90
