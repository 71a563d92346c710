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
};

struct Plan {
  int tile_tokens = 0;
  std::vector<Shape> shapes;                 // One for each matrix of each kind of block.
  bool is_direct = false;                    // In their place: see launch_layer.
  std::vector<DirectLayout> direct_layouts;  // Likewise for each matrix, if it is direct.

  [[nodiscard]] std::string describe() const;
};

// The shared memory that a CTA asks for, even if it needs less. CTAs that start while the previous
// kernel runs would otherwise crowd onto the SMs that have room first.
int room_of_cta(const Gpu& gpu, int ctas_per_sm);

StageLayout stages_of(const Gpu& gpu, const MatrixLayout& matrix, Shape shape, int tile_tokens);
DirectLayout direct_layout(const Problem& problem, const MatrixLayout& matrix);

// Whether a kernel exists for the matrix, and the card holds so many CTAs of it.
bool fits(const Gpu& gpu, const MatrixLayout& matrix, Shape shape, int tile_tokens);

bool can_run_direct(const Problem& problem);

Plan choose_plan(const Problem& problem);

// See KernelFamily::other_schedules.
std::vector<Plan> other_plans(const Problem& problem);

}  // namespace moeq::cuda::sm80
