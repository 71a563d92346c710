#include "cuda/gemm.cuh"

namespace moeq::cuda {

void launch_fp8_gemm(const GemmLaunch& launch) {
  // Even where a row has one scale, each 128 inputs are added into a float total: the tensor cores
  // keep only about 14 bits of an FP8 sum.
  if (launch.codec == Codec::Fp8Block) {
    launch_gemm<CopyDecoder<Codec::Fp8Block, 128, true>>(launch);
  } else {
    launch_gemm<CopyDecoder<Codec::Fp8Fp8, 128, true>>(launch);
  }
}

}  // namespace moeq::cuda
