// Choosing tiles: a cost model over the problem's sizes and the card's. It needs no GPU.
#pragma once

#include <string>
#include <vector>

#include "cuda/common/estimates.hpp"
#include "cuda/sm80/shapes.hpp"

namespace moeq::cuda::sm80 {

struct Shape {
  int row_tiles = 0;  // Of a CTA.
  int ctas_per_sm = 0;
  // Whether CTAs stay for further items, whose first stages then hide behind the last ones.
  // Otherwise the GPU hands the items out, which balances them better.
  bool is_persistent = false;
};

struct Plan {
  int tile_tokens = 0;
  std::vector<Shape> shapes;  // One for each matrix of each kind of block.
  bool is_direct = false;     // In their place: see launch_layer.

  [[nodiscard]] std::string describe() const;
};

StageLayout stages_of(const Gpu& gpu, const MatrixLayout& matrix, Shape shape, int tile_tokens);

// Whether a kernel exists for the matrix, and the card holds so many CTAs of it.
bool fits(const Gpu& gpu, const MatrixLayout& matrix, Shape shape, int tile_tokens);

int64_t grid_ctas(const Gpu& gpu, Shape shape, int64_t most_items);

bool can_run_direct(const Problem& problem);

Plan choose_plan(const Problem& problem);

// See KernelFamily::other_schedules.
std::vector<Plan> other_plans(const Problem& problem);

}  // namespace moeq::cuda::sm80
