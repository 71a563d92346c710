// The form in which the tensor cores take activations.
#pragma once

#include <cstdint>

#include "layout/layout.hpp"

namespace moeq::cuda {

// What the tensor cores multiply.
enum class Operand : std::uint8_t { Fp8, Int8, Half, BFloat };

// A family's choice.
using OperandOf = Operand (*)(const MatrixLayout& matrix);

constexpr const char* name_of(Operand operand) {
  switch (operand) {
    case Operand::Fp8: return "FP8";
    case Operand::Int8: return "int8";
    case Operand::Half: return "fp16";
    case Operand::BFloat: return "bf16";
  }
  return "";
}

// Activations are stored in planes of 128 bytes per token. This many cover a tile's inputs.
constexpr int planes_per_tile(Operand operand) {
  return operand == Operand::Fp8 || operand == Operand::Int8 ? 1 : 2;
}
inline constexpr int kPlaneRowBytes = 128;

// The smallest Hadamard block that the tensor cores rotate.
inline constexpr int kSmallestTensorBlock = 64;

}  // namespace moeq::cuda
