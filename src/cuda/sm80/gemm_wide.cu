#include "cuda/sm80/gemm.cuh"

namespace moeq::cuda::sm80 {

void launch_wide_gemm(const MatrixLayout& matrix, const GemmArgs& args, const Grid& grid) {
  launch_gemm<true>(matrix, args, grid);
}

}  // namespace moeq::cuda::sm80
