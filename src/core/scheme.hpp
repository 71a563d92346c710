// How one weight matrix and its input are quantized. Every checkpoint format is translated into
// this, so no format's vocabulary reaches a kernel.
#pragma once

#include <cstdint>
#include <string>

#include "core/integer.hpp"
#include "core/weight_type.hpp"

namespace moeq {

enum class ActivationType : std::uint8_t { Unquantized, Int8, Fp8 };

enum class ActivationScaling : std::uint8_t {
  PerToken,  // Computed from each row.
  PerGroup,  // Computed from each run of kActivationGroup values.
  Static,    // Stored with the matrix.
};

inline constexpr int kActivationGroup = 128;
inline constexpr int kTwoLevelGroup = 32;
inline constexpr int kLeastMultiplier = 8;
inline constexpr int kMostMultiplier = 15;
inline constexpr int kMaxHadamardBlock = 1024;

// With weight w[n,k] = (code[n,k] - zero_point[n,g]) * scale[n,g], a matrix computes
// y = w * quantize(rotate(x)).
struct Scheme {
  WeightType weights = WeightType::BFloat16;
  int group_size = 0;  // Inputs that share a scale; 0 for the whole row.
  int group_rows = 1;  // Outputs that share a scale; 0 for all.
  // With FP4 weights, UInt8 for bare exponents as in MXFP4, or Float8 as in NVFP4. With int4
  // weights, Int8 for two-level scales.
  DType scale_type = DType::BFloat16;
  bool zero_points = false;
  bool reordered = false;  // A group's inputs are named by a table, and are not neighbours.
  ActivationType activations = ActivationType::Unquantized;
  ActivationScaling scaling = ActivationScaling::PerToken;
  int hadamard_block = 1;            // 1 leaves the input as it is.
  bool power_of_two_scales = false;  // Of the activations' groups: each is rounded up to one.
  // fp16 scales stay 16 bits wide in a block. Version 1 of the packed format widens them.
  bool narrow_scales = false;

  bool operator==(const Scheme&) const = default;

  static Scheme unquantized(DType dtype);

  [[nodiscard]] constexpr int weight_bits() const { return traits_of(weights).bits; }
  [[nodiscard]] constexpr bool is_quantized() const { return !traits_of(weights).unquantized; }
  [[nodiscard]] DType unquantized_dtype() const;
  // Whether every scale is multiplied by one number for the whole matrix.
  [[nodiscard]] constexpr bool has_tensor_scale() const { return scale_type == DType::Float8; }
  // Whether a group's scale is an integer of magnitude 8 to 15, times one bf16 number for the row.
  // A code times that integer is an int8, so a whole row is summed without rescaling.
  [[nodiscard]] constexpr bool has_two_levels() const { return scale_type == DType::Int8; }
  // Whether quantizing the input takes something that is stored with the matrix.
  [[nodiscard]] bool has_own_input() const {
    return scaling == ActivationScaling::Static || reordered;
  }
  [[nodiscard]] constexpr int64_t group_length(int64_t columns) const {
    return group_size == 0 ? columns : group_size;
  }
  [[nodiscard]] int64_t groups(int64_t columns) const {
    return is_quantized() ? ceil_div(columns, group_length(columns)) : 0;
  }

  // For people: "w4afp8 g128 hadamard128".
  [[nodiscard]] std::string describe() const;

  // Refuses a combination that the kernels do not compute.
  void require_runnable(int64_t columns) const;
};

}  // namespace moeq
