#include "quant/calibration.hpp"

#include <algorithm>
#include <cmath>

#include "core/error.hpp"
#include "quant/activations.hpp"
#include "quant/hadamard.hpp"

namespace moeq {
namespace {

float finite_magnitude(std::span<const float> values) {
  const float largest = largest_magnitude(values);
  if (!std::isfinite(largest))
    fail("found NaN or Inf in an expert's input while calibrating, expected finite values");
  return largest;
}

}  // namespace

void InputRange::observe_input(std::span<const float> x) {
  ++tokens;
  input = std::max(input, finite_magnitude(x));
}

void InputRange::observe_hidden(std::span<const float> hidden) {
  std::vector<float> rotated(hidden.size());
  for (std::size_t power = 0; power < rotated_hidden.size() && hidden.size() % (1U << power) == 0;
       ++power) {
    std::ranges::copy(hidden, rotated.begin());
    rotate(rotated, 1 << power);
    rotated_hidden[power] = std::max(rotated_hidden[power], finite_magnitude(rotated));
  }
}

void InputRange::merge(const InputRange& other) {
  tokens += other.tokens;
  input = std::max(input, other.input);
  std::ranges::transform(rotated_hidden, other.rotated_hidden, rotated_hidden.begin(),
                         std::ranges::max);
}

float InputRange::largest(bool is_down, int hadamard_block) const {
  return is_down ? rotated_hidden.at(std::countr_zero(static_cast<unsigned>(hadamard_block)))
                 : input;
}

bool Calibration::is_reached(int layer, int expert) const {
  return layers.at(layer).at(expert).tokens >= kMinCalibrationTokens;
}

InputRange Calibration::range(int layer, int expert) const {
  if (is_reached(layer, expert)) return layers.at(layer)[expert];
  InputRange all;
  for (const InputRange& range : layers.at(layer)) all.merge(range);
  return all;
}

}  // namespace moeq
