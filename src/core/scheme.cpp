#include "core/scheme.hpp"

#include "core/error.hpp"
#include "core/tensor.hpp"

namespace moeq {
namespace {

std::string type_name(const Scheme& scheme) {
  if (scheme.weights == WeightType::Fp4) return scheme.has_tensor_scale() ? "nvfp4" : "mxfp4";
  std::string name = concat("w", traits_of(scheme.weights).name);
  switch (scheme.activations) {
    case ActivationType::Unquantized: return name + "a16";
    case ActivationType::Int8: return name + "a8";
    case ActivationType::Fp8: return scheme.weights == WeightType::Fp8 ? "fp8" : name + "afp8";
  }
  return name;
}

std::string granularity(const Scheme& scheme) {
  if (scheme.group_rows == 0) return "tensor";
  if (scheme.group_rows > 1) return concat("block", scheme.group_rows, "x", scheme.group_size);
  return scheme.group_size == 0 ? "channel" : concat("g", scheme.group_size);
}

}  // namespace

Scheme Scheme::unquantized(DType dtype) {
  for (const WeightType type : {WeightType::BFloat16, WeightType::Float16, WeightType::Float32}) {
    if (traits_of(type).unquantized == dtype) return {.weights = type};
  }
  fail("found dtype ", dtype_name(dtype), ", expected bf16, fp16 or fp32");
}

DType Scheme::unquantized_dtype() const {
  const std::optional<DType> dtype = traits_of(weights).unquantized;
  if (!dtype) fail("found ", describe(), ", expected unquantized weights");
  return *dtype;
}

std::string Scheme::describe() const {
  if (!is_quantized()) return dtype_name(unquantized_dtype());
  std::string text = type_name(*this) + " " + granularity(*this);
  if (has_two_levels()) text += " two-level";
  if (zero_points) text += " zero-points";
  if (reordered) text += " reordered";
  if (scaling == ActivationScaling::Static) text += " static";
  if (scaling == ActivationScaling::PerGroup) text += concat(" act-g", kActivationGroup);
  if (power_of_two_scales) text += " ue8m0";
  if (hadamard_block > 1) text += concat(" hadamard", hadamard_block);
  return text;
}

void Scheme::require_runnable(int64_t columns) const {
  if (weights == WeightType::Float32) {
    fail("found fp32 weights, which run only when quantized; expected bf16 or fp16, or a scheme");
  }
  const bool whole_tiles = group_size >= 0 && group_size % 128 == 0;
  if (!whole_tiles && group_size != 16 && group_size != 32 && group_size != 64) {
    fail("found a group size of ", group_size, ", expected 16, 32, 64 or a multiple of 128");
  }
  const bool has_byte_scales = scale_type == DType::UInt8 || scale_type == DType::Float8;
  if (weights == WeightType::Fp4
          ? !has_byte_scales || group_size != (has_tensor_scale() ? 16 : 32) || group_rows != 1 ||
                reordered || activations != ActivationType::Unquantized
          : has_byte_scales) {
    fail("found ", describe(), " with ", dtype_name(scale_type),
         " scales, expected one-byte scales ",
         "with FP4 weights alone, and those as in MXFP4 or NVFP4, with 16-bit activations");
  }
  if (has_two_levels() &&
      (weights != WeightType::Int4 || group_size != kTwoLevelGroup || group_rows != 1 ||
       zero_points || reordered || activations != ActivationType::Int8)) {
    fail("found ", describe(),
         ", expected two-level scales with symmetric int4 weights in groups of ", kTwoLevelGroup,
         ", and int8 activations");
  }
  if (narrow_scales && (scale_type != DType::Float16 || !traits_of(weights).is_integer ||
                        activations != ActivationType::Unquantized)) {
    fail("found narrow scales with ", describe(),
         ", expected them with fp16 scales, integer weights and 16-bit activations");
  }
  if (group_rows < 0) fail("found blocks of ", group_rows, " rows, expected a positive number");
  if (!is_power_of_two(hadamard_block) || hadamard_block > kMaxHadamardBlock ||
      columns % hadamard_block != 0) {
    fail("found a Hadamard block of ", hadamard_block, ", expected a power of two up to ",
         kMaxHadamardBlock, " that divides ", columns);
  }
  if (reordered && (hadamard_block > 1 || group_size == 0)) {
    fail("found reordered inputs with ", describe(), ", expected groups and no rotation");
  }
  if (zero_points && !traits_of(weights).is_integer) {
    fail("found zero points with ", describe(), ", expected them with integer weights only");
  }
  if (!is_quantized() && *this != unquantized(unquantized_dtype())) {
    fail("found quantized activations or scales with unquantized weights, expected neither");
  }
  if (activations == ActivationType::Unquantized && scaling != ActivationScaling::PerToken) {
    fail("found activation scales with unquantized activations, expected none");
  }
  if (scaling == ActivationScaling::PerGroup &&
      (weights != WeightType::Fp8 || activations != ActivationType::Fp8 || !whole_tiles ||
       reordered)) {
    fail("found activation groups with ", describe(), ", expected them with block FP8 only");
  }
  if (power_of_two_scales && (scaling != ActivationScaling::PerGroup || hadamard_block > 1)) {
    fail("found ", describe(), ", expected power-of-two scales with unrotated block FP8 only");
  }
}

}  // namespace moeq
