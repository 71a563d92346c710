#include "cpu/activation.hpp"

#include <cmath>
#include <numbers>

#include "core/cpu_features.hpp"
#include "core/float_formats.hpp"

namespace moeq::cpu {
namespace {

// Within two units of the last place, in a form that vectorizes: e^x = 2^n * e^r, with |r| up to
// half of ln 2. Past float's range it is infinite, and below 2^-125 it is that.
float exponential(float x) {
  // The first part has so few bits that its multiples are exact.
  constexpr float kLn2High = 0x1.62Ep-1F;
  constexpr float kLn2Low = 0x1.0BFBE8p-15F;
  const float clamped = clamp_float(x, -86.5F, 89.0F);
  const float n = round_to_even(clamped * std::numbers::log2e_v<float>);
  const float r = (clamped - (n * kLn2High)) - (n * kLn2Low);
  float series = 1.0F / 5040;
  series = (series * r) + (1.0F / 720);
  series = (series * r) + (1.0F / 120);
  series = (series * r) + (1.0F / 24);
  series = (series * r) + (1.0F / 6);
  series = (((((series * r) + 0.5F) * r) + 1) * r) + 1;
  return 2 * series * std::bit_cast<float>((static_cast<int>(n) + 126) << 23);
}

// For plain SwiGLU, the compiler then drops all that the function does not need.
template <bool kIsPlain>
[[gnu::always_inline]] inline void apply(const ExpertFunction& given, const float* gate,
                                         const float* up, std::span<float> result) {
  const ExpertFunction function = kIsPlain ? ExpertFunction() : given;
#pragma omp simd
  for (std::size_t i = 0; i < result.size(); ++i) {
    result[i] =
        function(gate[i], up[i], [](float v, float z) { return v / (1 + exponential(-z)); });
  }
}

MOEQ_VECTORIZED void apply_fast(const ExpertFunction& function, const float* gate, const float* up,
                                std::span<float> result) {
  if (function.is_swiglu()) {
    apply<true>(function, gate, up, result);
  } else {
    apply<false>(function, gate, up, result);
  }
}

}  // namespace

void activate(const ExpertFunction& function, const float* gate, const float* up,
              std::span<float> result, Kernels kernels) {
  if (kernels != Kernels::Reference) {
    apply_fast(function, gate, up, result);
    return;
  }
  for (std::size_t i = 0; i < result.size(); ++i) {
    result[i] = function(gate[i], up[i], [](float v, float z) { return v / (1 + std::exp(-z)); });
  }
}

}  // namespace moeq::cpu
