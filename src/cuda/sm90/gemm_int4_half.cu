#include "cuda/sm90/gemm.cuh"

namespace moeq::cuda::sm90 {

void launch_int4_half_gemm(const GemmLaunch& launch) {
  if (launch.codec == Codec::Int4Half) {
    launch_gemm<Int4HalfDecoder<Codec::Int4Half, 128>>(launch);
  } else if (launch.codec == Codec::Int4Half64) {
    launch_gemm<Int4HalfDecoder<Codec::Int4Half64, 64>>(launch);
  } else if (launch.codec == Codec::Int4Half32) {
    launch_gemm<Int4HalfDecoder<Codec::Int4Half32, 32>>(launch);
  } else {
    launch_gemm<Int4HalfDecoder<Codec::Int4Half16, 16>>(launch);
  }
}

}  // namespace moeq::cuda::sm90
