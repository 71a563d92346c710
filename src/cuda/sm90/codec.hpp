// Which decoder Hopper's kernels take for a matrix.
#pragma once

#include "core/error.hpp"
#include "cuda/common/operand.hpp"
#include "layout/layout.hpp"

namespace moeq::cuda::sm90 {

// Weight type and tensor-core operand type. Whatever has no 8-bit product of its own is computed in
// fp16, which holds every code of weights and activations exactly.
enum class Codec : std::uint8_t {
  Int4Fp8,
  Int4Int8,
  Int8Int8,
  Fp8Fp8,
  Fp8Block,  // Fp8Fp8 with an activation scale for every 128 inputs.
  Int4Half,
  Int8Half,
  Fp8Half,
  Half,
  BFloat,
  Fp4BFloat,  // An FP4 code times its scale is exact in bf16.
};

inline Codec codec_of(const MatrixLayout& matrix) {
  const Scheme& scheme = matrix.scheme;
  const bool one_scale_per_tile = matrix.groups_per_tile == 1 && !scheme.zero_points;
  const bool fp8 = one_scale_per_tile && scheme.activations == ActivationType::Fp8;
  const bool int8 = one_scale_per_tile && scheme.activations == ActivationType::Int8;
  switch (scheme.weights) {
    case WeightType::Int4:
      // Each decoder reads one encoding, and the format has chosen that.
      if (matrix.nibbles == NibbleEncoding::Zigzag) {
        if (fp8) return Codec::Int4Fp8;
        break;
      }
      return int8 ? Codec::Int4Int8 : Codec::Int4Half;
    case WeightType::Int8:
      return int8 && scheme.group_size == 0 ? Codec::Int8Int8 : Codec::Int8Half;
    case WeightType::Fp8:
      if (!fp8) return Codec::Fp8Half;
      return scheme.scaling == ActivationScaling::PerGroup ? Codec::Fp8Block : Codec::Fp8Fp8;
    case WeightType::Fp4: return Codec::Fp4BFloat;
    case WeightType::Float16: return Codec::Half;
    case WeightType::BFloat16: return Codec::BFloat;
    case WeightType::Float32: break;
  }
  fail("found ", scheme.describe(), ", expected weights that Hopper's kernels decode");
}

constexpr Operand operand_of(Codec codec) {
  switch (codec) {
    case Codec::Int4Fp8:
    case Codec::Fp8Fp8:
    case Codec::Fp8Block: return Operand::Fp8;
    case Codec::Int4Int8:
    case Codec::Int8Int8: return Operand::Int8;
    case Codec::Fp4BFloat:
    case Codec::BFloat: return Operand::BFloat;
    case Codec::Int4Half:
    case Codec::Int8Half:
    case Codec::Fp8Half:
    case Codec::Half: break;
  }
  return Operand::Half;
}

// The int4 decoders yield a multiple of the code. This factor, folded into the token's scale,
// undoes it.
constexpr float decoder_correction(Codec codec) {
  if (codec == Codec::Int4Fp8) return 256.0F;
  return codec == Codec::Int4Int8 ? 1.0F / 16 : 1.0F;
}

}  // namespace moeq::cuda::sm90
