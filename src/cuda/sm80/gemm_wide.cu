#include "cuda/sm80/gemm.cuh"

namespace moeq::cuda::sm80 {

template void launch_gemm<Width::Wide>(const MatrixLayout&, const GemmArgs&, const Grid&);

}  // namespace moeq::cuda::sm80
