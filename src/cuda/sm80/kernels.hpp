// The arguments and launchers of this family's kernels. They check nothing and choose nothing.
#pragma once

#include "cuda/common/product.hpp"
#include "cuda/sm80/shapes.hpp"

namespace moeq::cuda::sm80 {

struct GemmArgs : SortedProduct {
  StageLayout stage;
  int64_t plane_bytes = 0;
  int rows_at_once = 0;  // Of a plane, with 16 bytes for each thread.
  std::uint32_t items_per_tile = 0;
  bool has_aligned_fours = false;  // Whether any four outputs of a token can leave in one store.
};

struct DirectArgs : DirectProduct {
  int kind = 0;
  DirectLayout layout;
};

struct Grid {
  int64_t ctas = 0;
  int threads = 0;
  int shared_bytes = 0;
  cudaStream_t stream = nullptr;
};

// Each width has a file, so that they compile side by side.
template <Width kWidth>
void launch_gemm(const MatrixLayout& matrix, const GemmArgs& args, const Grid& grid);

void launch_direct_kernel(const MatrixLayout& matrix, const DirectArgs& args, const Grid& grid);

}  // namespace moeq::cuda::sm80
