// What an expert makes of the outputs of gate and up.
#pragma once

#include <cstdint>
#include <limits>
#include <string>

#include "core/any_processor.hpp"

namespace moeq {

enum class Activation : std::uint8_t { Silu, GeluTanh, Relu };

// The defaults are SwiGLU's:
//
//   min(activation(min(gate, gate_limit)), activated_limit) * (clamp(up, up_limit) + up_offset)
//
// An expert without a gate is its own: relu(up) * up is the squared ReLU. Its plain form has up
// twice, and its block once.
struct ExpertFunction {
  static constexpr float kNoLimit = std::numeric_limits<float>::infinity();

  bool operator==(const ExpertFunction&) const = default;

  [[nodiscard]] constexpr bool is_plain() const { return *this == ExpertFunction(); }
  // Wherever the routing weight goes.
  [[nodiscard]] constexpr bool is_swiglu() const {
    return *this == ExpertFunction{.weighs_input = weighs_input};
  }
  [[nodiscard]] std::string describe() const;
  // Refuses a combination that the kernels do not compute.
  void require_runnable() const;

  // Gate and up have their biases already. Each back end brings its own v * sigmoid(z). NaN
  // passes every limit.
  template <class TimesSigmoid>
  MOEQ_ANY_PROCESSOR float operator()(float gate, float up,
                                      const TimesSigmoid& times_sigmoid) const {
    const auto at_most = [](float value, float limit) { return value > limit ? limit : value; };
    gate = at_most(gate, gate_limit);
    // (1 + tanh(z)) / 2 is sigmoid(2z), so GELU has SiLU's form.
    constexpr float kTwiceRootOfTwoOverPi = 1.5957691F;
    const float slope = activation == Activation::Silu
                            ? alpha
                            : kTwiceRootOfTwoOverPi * (1 + (0.044715F * gate * gate));
    const float activated =
        activation == Activation::Relu ? -at_most(-gate, 0) : times_sigmoid(gate, slope * gate);
    return at_most(activated, activated_limit) *
           (up_offset - at_most(-at_most(up, up_limit), up_limit));
  }

  Activation activation = Activation::Silu;
  float alpha = 1;  // SiLU is g * sigmoid(alpha * g).
  float gate_limit = kNoLimit;
  float activated_limit = kNoLimit;
  float up_limit = kNoLimit;
  float up_offset = 0;
  bool has_biases = false;  // On gate, up and down. Down's is weighted like its output.
  bool has_gate = true;
  bool weighs_input = false;  // The routing weight multiplies x, and not the output.
};

// The one function without a gate.
inline constexpr ExpertFunction kSquaredRelu = {.activation = Activation::Relu, .has_gate = false};

}  // namespace moeq
