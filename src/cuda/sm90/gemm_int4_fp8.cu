#include "cuda/sm90/gemm.cuh"

namespace moeq::cuda::sm90 {

void launch_int4_fp8_gemm(const GemmLaunch& launch) { launch_gemm<Int4Fp8Decoder>(launch); }

}  // namespace moeq::cuda::sm90
