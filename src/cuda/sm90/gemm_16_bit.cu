#include "cuda/sm90/gemm.cuh"

namespace moeq::cuda::sm90 {

void launch_16_bit_gemm(const GemmLaunch& launch) {
  // A step may be shorter than a group, but not longer.
  const int group = 1 << launch.args.matrix.group_shift;
  switch (launch.codec) {
    case Codec::Int8Half:
      if (group >= 64) return launch_gemm<ByteHalfDecoder<Codec::Int8Half, 64>>(launch);
      return launch_gemm<ByteHalfDecoder<Codec::Int8Half, 16>>(launch);
    case Codec::Fp8Half:
      if (group >= 64) return launch_gemm<ByteHalfDecoder<Codec::Fp8Half, 64>>(launch);
      return launch_gemm<ByteHalfDecoder<Codec::Fp8Half, 16>>(launch);
    case Codec::Half: return launch_gemm<FloatDecoder<Codec::Half>>(launch);
    case Codec::BFloat: return launch_gemm<FloatDecoder<Codec::BFloat>>(launch);
    case Codec::Int4Half:
    case Codec::Int4Half64:
    case Codec::Int4Half32:
    case Codec::Int4Half16:
    case Codec::Mxfp4Half:
    case Codec::Nvfp4Half:
    case Codec::Int4Fp8:
    case Codec::Int4Int8:
    case Codec::TwoLevel:
    case Codec::Int8Int8:
    case Codec::Fp8Fp8:
    case Codec::Fp8Block: fail("no 16-bit GEMM was built for this weight type");
  }
}

}  // namespace moeq::cuda::sm90
