// The part of compensation.hpp that goes weight by weight. Rows do not affect each other.
#pragma once

#include <functional>

#include "quant/rounding_rule.hpp"

namespace moeq {

inline constexpr int kPanelColumns = 128;

struct PanelSweep {
  [[nodiscard]] constexpr bool is_fp8() const { return scheme.weights == WeightType::Fp8; }

  Scheme scheme;
  Rounding rounding = Rounding::Search;
  // If so, each candidate for a row's step gets a whole sweep, since what a scale costs shows only
  // once the errors are carried. A row of zeros keeps the step that it comes with. With two levels
  // that is the least multiple of the row's scale.
  bool searches = false;
  int64_t rows = 0;
  int columns = 0;
  // On the device that sweeps. See CompensatedMatrix::round_panel.
  float* weights = nullptr;
  const float* feedback = nullptr;
  const float* cost = nullptr;
  // On the host: each row's step, which a search replaces, and the codes as [rows][columns].
  Step* steps = nullptr;
  std::uint8_t* codes = nullptr;
};

// False if a value is not finite.
using Sweeper = std::function<bool(const PanelSweep&)>;

bool sweep_on_cpu(const PanelSweep& panel);

}  // namespace moeq
