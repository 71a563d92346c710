#include "cuda/sm90/gemm.cuh"

namespace moeq::cuda::sm90 {

void launch_fp4_gemm(const GemmLaunch& launch) {
  if (launch.codec == Codec::Mxfp4Half) {
    launch_gemm<Mxfp4Decoder>(launch);
  } else {
    launch_gemm<Nvfp4Decoder>(launch);
  }
}

}  // namespace moeq::cuda::sm90
