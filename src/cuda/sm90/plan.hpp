// Choosing tiles: a cost model over the problem's sizes. It needs no GPU.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "cuda/common/estimates.hpp"
#include "cuda/sm90/direct_layout.hpp"

namespace moeq::cuda::sm90 {

// The most rows that a token tile may have.
inline constexpr std::array kTileTokens = {16, 32, 48, 64, 80, 96, 112, 128, 144, 160, 192};
static_assert(kTileTokens.back() <= kMaxTileTokens);

struct Plan {
  int tile_tokens = 0;
  std::vector<int> shapes;  // Into kShapes: one for each matrix of each kind of block.

  bool is_direct = false;                      // In their place: see launch_layer.
  std::uint32_t direct_delay_nanoseconds = 0;  // See DirectArgs.

  [[nodiscard]] std::string describe() const;
};

inline Operand operand_for(const MatrixLayout& matrix) { return operand_of(codec_of(matrix)); }

// Whether a kernel of this shape exists for the matrix, and can hold such tiles.
bool fits(const MatrixLayout& matrix, int shape, int tile_tokens);

bool can_run_direct(const Problem& problem);

// If a mixed direct kernel takes this matrix of every kind.
std::optional<MixedKinds> mixed_kinds(const LayerLayout& layout, std::size_t index);

int grid_ctas(const Problem& problem, const MatrixLayout& matrix, int shape, int tile_tokens);

// How much of each of its likely row tiles a CTA of gate/up should fetch while the sort runs.
int prefetch_bytes(const Problem& problem, const MatrixLayout& matrix, int shape, int ctas);

Plan choose_plan(const Problem& problem);

// See KernelFamily::other_schedules.
std::vector<Plan> other_plans(const Problem& problem);

}  // namespace moeq::cuda::sm90
