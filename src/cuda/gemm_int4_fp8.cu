#include "cuda/gemm.cuh"

namespace moeq::cuda {

void launch_int4_fp8_gemm(const GemmLaunch& launch) { launch_gemm<Int4Fp8Decoder>(launch); }

}  // namespace moeq::cuda
