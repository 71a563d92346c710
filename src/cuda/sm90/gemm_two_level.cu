#include "cuda/sm90/gemm.cuh"

namespace moeq::cuda::sm90 {

void launch_two_level_gemm(const GemmLaunch& launch) { launch_gemm<TwoLevelDecoder>(launch); }

}  // namespace moeq::cuda::sm90
