#pragma once

#include <cuda_runtime_api.h>

#include "layout/layout.hpp"
#include "quant/rounding_rule.hpp"

namespace moeq::cuda {

// Rotates and rounds consecutive rows of a float matrix into a block that starts as zeros.
struct RoundingArgs {
  const std::byte* floats = nullptr;  // From `first_row` on, which starts a band.
  DType dtype = DType::BFloat16;
  int first_row = 0;
  RoundingRule rule;
  MatrixLayout layout;
  int first_tile_row = 0;  // See TileRows.
  std::byte* block = nullptr;
  // Scratch for scales that rows share: a zero for each group of each such set of these rows.
  int* shared_largest = nullptr;
  int* failed = nullptr;  // Set to 1 if a weight or a scale is not finite.
};

void launch_rounding(const RoundingArgs& args, int rows, cudaStream_t stream);

}  // namespace moeq::cuda
