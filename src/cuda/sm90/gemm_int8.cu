#include "cuda/sm90/gemm.cuh"

namespace moeq::cuda::sm90 {

void launch_int8_gemm(const GemmLaunch& launch) {
  if (launch.codec == Codec::Int4Int8) {
    launch_gemm<Int4Int8Decoder>(launch);
  } else {
    launch_gemm<Int8Decoder>(launch);
  }
}

}  // namespace moeq::cuda::sm90
