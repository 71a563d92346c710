// The decoders that yield FP8, which only Hopper's kernels multiply.
#pragma once

#include "cuda/common/decoders.cuh"

namespace moeq::cuda::sm90 {

// The FP8 bytes 0x00 to 0x0F are n * 2^-9, and 0x10 is 16 * 2^-9. A zigzag nibble is 2q for q >= 0
// and 2|q| - 1 for q < 0, so adding 0x81 to the odd ones sets the sign and completes 2|q|:
//
//   q = 3:  0x06 -> 0x06 = 6 * 2^-9        q = -8:  0x0F + 0x81 -> 0x90 = -16 * 2^-9
//
// No byte carries into the next, and the multiply-add runs beside the masks in another pipe. PTX
// leaves open what wgmma makes of subnormal inputs; Hopper takes them exactly.
struct Int4Fp8Decoder : DecoderTraits<Codec::Int4Fp8, 128> {
  static __device__ __forceinline__ uint32_t low_nibbles(uint32_t word) {
    return ((word & 0x01010101) * 0x81) + (word & 0x0F0F0F0F);
  }

  static __device__ __forceinline__ void decode(Fragment& fragment, uint32_t codes, int /*step*/) {
    uint32_t words[8];
    load_words(words, codes, 0);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      fragment[2 * i] = low_nibbles(words[i]);
      fragment[(2 * i) + 1] = low_nibbles(words[i] >> 4);
    }
  }
};

// Even where a row has one scale, each 128 inputs are added into a float total: the tensor cores
// keep only about 14 bits of an FP8 sum.
template <Codec kCodec>
using Fp8Decoder = CopyDecoder<kCodec, 128, true>;

}  // namespace moeq::cuda::sm90
