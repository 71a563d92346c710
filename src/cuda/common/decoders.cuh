// From a tile in shared memory to the tensor cores' register operand. A new weight type is one
// decoder.
//
// A decoder covers kStep inputs per call and fills four registers per product: rows p and p + 32 of
// the first half of its inputs, then of the second half. If kScaledPerStep is set, the step's sum
// is scaled into a float total; otherwise the tensor cores keep the sum through the whole row.
#pragma once

#include "cuda/common/codec.hpp"
#include "cuda/common/ptx.cuh"

namespace moeq::cuda {

// Words first to first + kCount - 1 of the thread's share of a tile, four to a slab.
template <int kCount>
__device__ __forceinline__ void load_words(uint32_t (&words)[kCount], uint32_t codes, int first) {
  const uint32_t start = codes + (first / 4 * kSlabBytes) + (first % 4 * 4);
  if constexpr (kCount == 1) {
    words[0] = load_shared_4(start);
  } else if constexpr (kCount == 2) {
    const float2 two = load_shared_floats(start);
    memcpy(words, &two, sizeof(two));
  } else {
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      const uint4 four = load_shared_16(start + (i / 4 * kSlabBytes));
      memcpy(words + i, &four, sizeof(four));
    }
  }
}

template <Codec kCodecValue, int kStepValue, bool kScaled = true,
          Operand kOperandValue = operand_of(kCodecValue)>
struct DecoderTraits {
  static constexpr Codec kCodec = kCodecValue;
  static constexpr Operand kOperand = kOperandValue;
  static constexpr int kStep = kStepValue;
  static constexpr bool kScaledPerStep = kScaled;
  static constexpr bool kHasZeroPoints = is_integer_in_fp16(kCodec);
  // Whether a row's whole sum is scaled once, or not at all, and no step's.
  static constexpr bool kHasRowScales = kCodec == Codec::Int8Int8 || kCodec == Codec::TwoLevel ||
                                        kCodec == Codec::Nvfp4Half || kCodec == Codec::Half ||
                                        kCodec == Codec::BFloat;
  // Whether it decodes from a GroupedTile.
  static constexpr bool kIsGrouped = is_common(kCodec) && kStep < kTileColumns;
  static constexpr int kMmas = kStep * planes_per_tile(kOperand) / 32;
  static constexpr int kRegisters = 4 * kMmas;
  using Fragment = uint32_t[kRegisters];
};

// q + 8 in a byte's high nibble, with its top bit flipped, is 16q in two's complement.
struct Int4Int8Decoder : DecoderTraits<Codec::Int4Int8, 128> {
  static __device__ __forceinline__ void decode(Fragment& fragment, uint32_t codes, int /*step*/) {
    uint32_t words[8];
    load_words(words, codes, 0);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      fragment[2 * i] = mask_and_flip(words[i] << 4, 0xF0F0F0F0, 0x80808080);
      fragment[(2 * i) + 1] = mask_and_flip(words[i], 0xF0F0F0F0, 0x80808080);
    }
  }
};

// A nibble u stands for u - 8, so u * m + (128 - 8 * m) is the weight plus 128. That fits a byte,
// so it comes out right for four bytes at once, whatever the terms borrow from each other.
struct TwoLevelDecoder : DecoderTraits<Codec::TwoLevel, 128, false> {
  // Four signed bytes, from the low nibbles. See decode_multiplier.
  static __device__ __forceinline__ uint32_t multipliers_of(uint32_t word) {
    return ((~(word >> 3) & 0x01010101) * 0xF1) + (word & 0x0F0F0F0F);
  }

  static __device__ __forceinline__ void decode(Fragment& fragment, uint32_t codes,
                                                uint32_t scales) {
    uint32_t words[8];
    load_words(words, codes, 0);
    const uint32_t stored = load_shared_4(scales);
    const uint32_t of_parity[] = {multipliers_of(stored), multipliers_of(stored >> 4)};
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int group = i / 4;
      const uint32_t factor = signed_byte(of_parity[group % 2], (2 * (i % 2)) + (group / 2));
      const uint32_t nibbles = (words[i / 2] >> (4 * (i % 2))) & 0x0F0F0F0F;
      fragment[i] = multiply_add(nibbles, factor, multiply_add(factor, -0x08080808U, 0x80808080)) ^
                    0x80808080;
    }
  }
};

// Weights that are stored as the tensor cores take them.
template <Codec kCodec, int kStep, bool kScaled>
struct CopyDecoder : DecoderTraits<kCodec, kStep, kScaled> {
  template <int kRegisters>
  static __device__ __forceinline__ void decode(uint32_t (&fragment)[kRegisters], uint32_t codes,
                                                int step) {
    load_words(fragment, codes, step * kRegisters);
  }
};

using Int8Decoder = CopyDecoder<Codec::Int8Int8, 128, false>;

// Tile by tile, so that Hopper's direct kernel can share a row among its warpgroups.
template <Codec kCodec>
using FloatDecoder = CopyDecoder<kCodec, 128, true>;

// A byte has the nibble L of row p, and H of row p + 32. Each is to lose its offset, l or h, which
// is 8 plus the zero point. Four instructions do that for two bytes, and all are exact in fp16:
//
//   both = 1024 + 16 H + L        the byte, under 0x64
//   low  = 64 + h + L / 16        its low nibble, in the mantissa of 64 + h
//   L - l = 16 low - (1024 + 16 h + l)              H - h = both / 16 - low
template <Codec kCodec, int kStep>
struct Int4HalfDecoder : DecoderTraits<kCodec, kStep> {
  // -(1024 + 16 h + l) in the low half, and 64 + h in the high one.
  static __device__ __forceinline__ uint32_t offsets_for(int2 zero_points) {
    return 0x5480E488 + zero_points.x + (zero_points.y * 0x100010);
  }

  static __device__ __forceinline__ void widen(uint32_t (&fragment)[kStep / 4],
                                               const uint32_t* words, uint32_t offsets) {
    constexpr uint32_t k1024 = 0x64006400;
    const uint32_t base = both_fp16(offsets, true);
#pragma unroll
    for (int i = 0; i < kStep / 8; ++i) {
      const uint32_t both = i % 2 == 0 ? mask_and_flip(words[i / 2], 0x00FF00FF, k1024)
                                       : odd_bytes_under(words[i / 2], k1024);
      const uint32_t low = mask_and_flip(both, 0x000F000F, base);
      fragment[2 * i] = fma_fp16(low, 0x4C004C00, both_fp16(offsets, false));
      fragment[(2 * i) + 1] = fma_fp16(both, 0x2C002C00, negated_fp16(low));
    }
  }

  static __device__ __forceinline__ void decode(uint32_t (&fragment)[kStep / 4], uint32_t codes,
                                                int step, int2 zero_points) {
    uint32_t words[kStep / 16];
    load_words(words, codes, step * (kStep / 16));
    widen(fragment, words, offsets_for(zero_points));
  }
};

// One run of FP4 codes as fp16, at 2^-14 of their values. A nibble "s e e m" goes to bit 9, where
// an addition carries its sign to the top. The nibbles that come along land where the mask drops
// them:
//
//   . . . s e e m . . .   +   0 1 1 1 0 0 0 0 0 0   =   s ? ? ? e e m . . .
__device__ __forceinline__ void widen_fp4(uint32_t* fragment, uint32_t word,
                                          const Fp4Factors& factors) {
  constexpr uint32_t kCarry = 0x70007000;
  const uint32_t low = word & 0x0F0F0F0F;
  const uint32_t high = mask_and_flip(word, 0xF0F0F0F0, 0);  // Not to be moved behind the shift.
  const uint32_t placed[] = {(low * factors.even_low) + kCarry, (high * factors.even_high) + kCarry,
                             (low * factors.odd_low) + kCarry, (high >> 3) + kCarry};
#pragma unroll
  for (int i = 0; i < 4; ++i) fragment[i] = placed[i] & 0x8E008E00;
}

struct Mxfp4Decoder : DecoderTraits<Codec::Mxfp4Half, 32> {
  static __device__ __forceinline__ void widen(Fragment& fragment, const uint32_t* words,
                                               const Fp4Factors& factors) {
    widen_fp4(fragment, words[0], factors);
    widen_fp4(fragment + 4, words[1], factors);
  }
};

// Each run's FP8 scale goes into its weights. That is exact: the product has six bits, and is a
// multiple of 2^-15 * 2^-9, which is the smallest fp16 number.
struct Nvfp4Decoder : DecoderTraits<Codec::Nvfp4Half, 128> {
  static __device__ __forceinline__ void decode(Fragment& fragment, uint32_t codes, uint32_t scales,
                                                const Fp4Factors& factors) {
    uint32_t words[8];
    load_words(words, codes, 0);
#pragma unroll
    for (int run = 0; run < 8; ++run) {
      const uint32_t pair = widen_fp8_pair(load_shared_2(scales + (kTileRows * run)));
      uint32_t* four = fragment + (4 * run);
      widen_fp4(four, words[run], factors);
#pragma unroll
      for (int i = 0; i < 4; ++i) four[i] = multiply_fp16(four[i], both_fp16(pair, i % 2 != 0));
    }
  }
};

template <Codec kCodec, int kStep>
struct ByteHalfDecoder : DecoderTraits<kCodec, kStep, true, Operand::Half> {
  static __device__ __forceinline__ void decode(uint32_t (&fragment)[kStep / 4], uint32_t codes,
                                                int step, int2 zero_points = {0, 0}) {
    uint32_t words[kStep / 8];
    load_words(words, codes, step * (kStep / 8));
#pragma unroll
    for (int i = 0; i < kStep / 8; ++i) {
      const int zero_point = i % 2 == 0 ? zero_points.x : zero_points.y;
      const uint2 pairs = kCodec != Codec::Int8Half
                              ? widen_fp8(words[i])
                              : widen_int8(words[i], (0xE480 + zero_point) * 0x10001U);
      fragment[(4 * (i / 2)) + (i % 2)] = pairs.x;
      fragment[(4 * (i / 2)) + (i % 2) + 2] = pairs.y;
    }
  }
};

}  // namespace moeq::cuda
