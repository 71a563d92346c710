// The expert function alone, as a step of steps.hpp, for calibration's float experts.
#pragma once

#include <cmath>

#include "core/expert_function.hpp"
#include "core/integer.hpp"

namespace moeq::exchange {

// The hidden values take the place of up's. Any biases have been added.
struct Activate {
  static constexpr int64_t kValuesInRow = 1024;

  [[nodiscard]] constexpr int64_t rows() const { return ceil_div(values, kValuesInRow); }

  template <class Team>
  MOEQ_ANY_PROCESSOR void operator()(int64_t row, const Team& team) const {
    for (int64_t i = (row * kValuesInRow) + team.lane; i < values && i < (row + 1) * kValuesInRow;
         i += Team::kLanes)
      up[i] = function(gate[i], up[i], [](float v, float z) { return v / (1 + expf(-z)); });
  }

  ExpertFunction function;
  const float* gate = nullptr;
  float* up = nullptr;
  int64_t values = 0;
};

}  // namespace moeq::exchange
