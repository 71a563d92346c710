// Which decoder the GPU's kernels take for a matrix.
#pragma once

#include "core/error.hpp"
#include "cuda/common/operand.hpp"
#include "layout/layout.hpp"

namespace moeq::cuda {

// Weight type and tensor-core operand type. Whatever has no 8-bit product of its own is computed in
// fp16, which holds every code of weights and activations exactly.
enum class Codec : std::uint8_t {
  Int4Fp8,
  Int4Int8,
  TwoLevel,  // Int4 weights that become int8.
  Int8Int8,
  Fp8Fp8,
  Fp8Block,  // Fp8Fp8 with an activation scale for every 128 inputs.
  Int4Half,
  Int4Half64,  // With a scale for every 64 inputs.
  Int4Half32,
  Mxfp4Half,
  Nvfp4Half,
  Int4Half16,
  Int8Half,
  Fp8Half,
  Half,
  BFloat,
};

inline Codec codec_of(const MatrixLayout& matrix) {
  const Scheme& scheme = matrix.scheme;
  const bool one_scale_per_tile = matrix.groups_per_tile == 1 && !scheme.zero_points;
  const bool fp8 = one_scale_per_tile && scheme.activations == ActivationType::Fp8;
  const bool int8 = one_scale_per_tile && scheme.activations == ActivationType::Int8;
  switch (scheme.weights) {
    case WeightType::Int4:
      if (scheme.has_two_levels()) return Codec::TwoLevel;
      // Each decoder reads one encoding, and the format has chosen that.
      if (matrix.nibbles == NibbleEncoding::Zigzag) {
        if (fp8) return Codec::Int4Fp8;
        break;
      }
      if (matrix.groups_per_tile == 1) return int8 ? Codec::Int4Int8 : Codec::Int4Half;
      if (scheme.group_size == 64) return Codec::Int4Half64;
      return scheme.group_size == 32 ? Codec::Int4Half32 : Codec::Int4Half16;
    case WeightType::Int8:
      return int8 && scheme.group_size == 0 ? Codec::Int8Int8 : Codec::Int8Half;
    case WeightType::Fp8:
      if (!fp8) return Codec::Fp8Half;
      return scheme.scaling == ActivationScaling::PerGroup ? Codec::Fp8Block : Codec::Fp8Fp8;
    case WeightType::Fp4: return scheme.has_tensor_scale() ? Codec::Nvfp4Half : Codec::Mxfp4Half;
    case WeightType::Float16: return Codec::Half;
    case WeightType::BFloat16: return Codec::BFloat;
    case WeightType::Float32: break;
  }
  fail("found ", scheme.describe(), ", expected weights that the GPU's kernels decode");
}

constexpr Operand operand_of(Codec codec) {
  switch (codec) {
    case Codec::Int4Fp8:
    case Codec::Fp8Fp8:
    case Codec::Fp8Block: return Operand::Fp8;
    case Codec::Int4Int8:
    case Codec::TwoLevel:
    case Codec::Int8Int8: return Operand::Int8;
    case Codec::BFloat: return Operand::BFloat;
    case Codec::Int4Half:
    case Codec::Int4Half64:
    case Codec::Int4Half32:
    case Codec::Mxfp4Half:
    case Codec::Nvfp4Half:
    case Codec::Int4Half16:
    case Codec::Int8Half:
    case Codec::Fp8Half:
    case Codec::Half: break;
  }
  return Operand::Half;
}

constexpr int weight_bits(Codec codec) {
  switch (codec) {
    case Codec::Int4Fp8:
    case Codec::Int4Int8:
    case Codec::TwoLevel:
    case Codec::Int4Half:
    case Codec::Int4Half64:
    case Codec::Int4Half32:
    case Codec::Int4Half16:
    case Codec::Mxfp4Half:
    case Codec::Nvfp4Half: return 4;
    case Codec::Int8Int8:
    case Codec::Fp8Fp8:
    case Codec::Fp8Block:
    case Codec::Int8Half:
    case Codec::Fp8Half: return 8;
    case Codec::Half:
    case Codec::BFloat: break;
  }
  return 16;
}

// Whether the type gets tuned shapes and every width. The rare ones get few, to keep the build
// short.
constexpr bool is_common(Codec codec) { return codec <= Codec::Nvfp4Half; }

// Only these take zero points, and scales that are stored as fp16.
constexpr bool is_integer_in_fp16(Codec codec) {
  return codec == Codec::Int4Half || codec == Codec::Int4Half64 || codec == Codec::Int4Half32 ||
         codec == Codec::Int4Half16 || codec == Codec::Int8Half;
}

// How many sums of a tile's row are scaled one by one, in the direct kernel.
constexpr int sums_per_tile(Codec codec) {
  if (codec == Codec::Int4Half64 || codec == Codec::Int8Half || codec == Codec::Fp8Half) return 2;
  return codec == Codec::Int4Half32 || codec == Codec::Mxfp4Half ? 4 : 1;
}

// See widen_fp4. They come with a kernel's arguments: known to the compiler, they would become
// shifts, and queue in the same pipe as the masks. A __constant__ would add a microsecond to a
// call.
struct Fp4Factors {
  std::uint32_t even_low = 1 << 9;
  std::uint32_t even_high = 1 << 5;
  std::uint32_t odd_low = 1 << 1;
};

// Some 4-bit decoders yield a multiple of the code. This factor, folded into the token's scale,
// undoes it.
constexpr float decoder_correction(Codec codec, Operand operand) {
  if (codec == Codec::Int4Fp8 && operand == Operand::Fp8) return 256.0F;
  if (codec == Codec::Mxfp4Half || codec == Codec::Nvfp4Half) return 0x1p14F;
  return codec == Codec::Int4Int8 ? 1.0F / 16 : 1.0F;
}

}  // namespace moeq::cuda
