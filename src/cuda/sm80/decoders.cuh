// The decoder that this family takes for each codec.
#pragma once

#include "cuda/common/decoders.cuh"
#include "cuda/sm80/shapes.hpp"

namespace moeq::cuda::sm80 {

// W4AFP8's zigzag nibble is "m m m s", where q is m, or -1 - m if the sign s is set. Four
// instructions turn eight of them into q + 8, which is "1 m m m" with all its bits flipped by s.
struct ZigzagDecoder : DecoderTraits<Codec::Int4Fp8, 128, true, Operand::Half> {
  static __device__ __forceinline__ void decode(Fragment& fragment, uint32_t codes, int /*step*/) {
    using PlusEight = Int4HalfDecoder<Codec::Int4Half, 128>;
    uint32_t words[8];
    load_words(words, codes, 0);
#pragma unroll
    for (uint32_t& word : words) word = ((word >> 1) | 0x88888888) ^ ((word & 0x11111111) * 15);
    PlusEight::widen(fragment, words, PlusEight::offsets_for({}));
  }
};

template <class Work>
void with_decoder(const MatrixLayout& matrix, const Work& work) {
  switch (codec_of(matrix)) {
    case Codec::Int4Fp8: return work(ZigzagDecoder());
    case Codec::Int4Int8: return work(Int4Int8Decoder());
    case Codec::TwoLevel: return work(TwoLevelDecoder());
    case Codec::Int8Int8: return work(Int8Decoder());
    case Codec::Fp8Block: return work(ByteHalfDecoder<Codec::Fp8Block, 128>());
    case Codec::Int4Half: return work(Int4HalfDecoder<Codec::Int4Half, 128>());
    case Codec::Int4Half64: return work(Int4HalfDecoder<Codec::Int4Half64, 64>());
    case Codec::Int4Half32: return work(Int4HalfDecoder<Codec::Int4Half32, 32>());
    case Codec::Int4Half16: return work(Int4HalfDecoder<Codec::Int4Half16, 16>());
    case Codec::Mxfp4Half: return work(Mxfp4Decoder());
    case Codec::Nvfp4Half: return work(Nvfp4Decoder());
    case Codec::Int8Half:
      if (step_of(matrix) == kShortestStep) return work(ByteHalfDecoder<Codec::Int8Half, 16>());
      return work(ByteHalfDecoder<Codec::Int8Half, 128>());
    case Codec::Fp8Fp8:
    case Codec::Fp8Half:
      if (step_of(matrix) == kShortestStep) return work(ByteHalfDecoder<Codec::Fp8Half, 16>());
      return work(ByteHalfDecoder<Codec::Fp8Half, 128>());
    case Codec::Half: return work(FloatDecoder<Codec::Half>());
    case Codec::BFloat: return work(FloatDecoder<Codec::BFloat>());
  }
}

}  // namespace moeq::cuda::sm80
