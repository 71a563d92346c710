#include "cuda/sm90/gemm.cuh"

namespace moeq::cuda::sm90 {

void launch_fp8_gemm(const GemmLaunch& launch) {
  if (launch.codec == Codec::Fp8Block) {
    launch_gemm<Fp8Decoder<Codec::Fp8Block>>(launch);
  } else {
    launch_gemm<Fp8Decoder<Codec::Fp8Fp8>>(launch);
  }
}

}  // namespace moeq::cuda::sm90
