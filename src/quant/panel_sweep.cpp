#include "quant/panel_sweep.hpp"

#include <algorithm>
#include <cstring>
#include <vector>

#include "core/cpu_features.hpp"
#include "core/parallel.hpp"
#include "quant/activations.hpp"
#include "quant/vector_lanes.hpp"

namespace moeq {
namespace {

// Each row is a lane. Several vectors of them hide the latency of a column, which must wait for the
// one before.
constexpr int kLanes = 32;
using Lanes = std::array<float, kLanes>;
using PanelLanes = std::array<Lanes, kPanelColumns>;

struct Steps {
  Lanes scale{};
  Lanes zero_point{};
};

struct Problem {
  std::span<const float> feedback;
  std::span<const float> cost;
  bool is_fp8 = false;
  float lowest_code = 0;
  float highest_code = 0;
};

struct Outcome {
  PanelLanes codes;  // As floats.
  Lanes loss;
};

// Sum of factors[k] * errors[k], in a fixed order.
Lanes carried_error(std::span<const float> factors, const PanelLanes& errors) {
  using Floats = float __attribute__((vector_size(32)));
  constexpr int kWidth = sizeof(Floats) / sizeof(float);
  std::array<Floats, kLanes / kWidth> sums{};
  for (std::size_t k = 0; k < factors.size(); ++k) {
    for (std::size_t i = 0; i < sums.size(); ++i) {
      Floats error{};
      std::memcpy(&error, &errors[k][i * kWidth], sizeof(error));
      sums[i] += error * factors[k];
    }
  }
  return std::bit_cast<Lanes>(sums);
}

MOEQ_VECTORIZED Outcome sweep(const Problem& problem, const PanelLanes& weights,
                              const Steps& steps) {
  const std::size_t count = problem.cost.size();
  const float low = problem.lowest_code;
  const float high = problem.highest_code;
  // In units of the scale, the errors neither overflow nor vanish when they are squared.
  alignas(32) PanelLanes errors{};
  Outcome outcome{};
  for (std::size_t j = 0; j < count; ++j) {
    const Lanes carried = carried_error(problem.feedback.subspan(j * count, j), errors);
    Lanes own{};
    Lanes codes{};
    for (int i = 0; i < kLanes; ++i)
      own[i] = (weights[j][i] / steps.scale[i]) + steps.zero_point[i];
    if (problem.is_fp8) {
      for (int i = 0; i < kLanes; ++i) codes[i] = fp8_to_float(float_to_fp8(own[i] + carried[i]));
    } else {
      for (int i = 0; i < kLanes; ++i)
        codes[i] = round_to_even(clamp_float(own[i] + carried[i], low, high));
    }
    const float cost = problem.cost[j];
    for (int i = 0; i < kLanes; ++i) {
      errors[j][i] = own[i] - codes[i];
      const float left = errors[j][i] + carried[i];
      outcome.loss[i] += cost * left * left;
    }
    outcome.codes[j] = codes;
  }
  return outcome;
}

Outcome sweep_with_best_steps(const Problem& problem, const PanelLanes& weights,
                              const Scheme& scheme, Rounding rounding, Steps& steps) {
  const std::size_t count = problem.cost.size();
  std::array<Steps, kCandidates> candidates;
  candidates.fill(steps);
  std::vector<float> row(count);
  for (int lane = 0; lane < kLanes; ++lane) {
    for (std::size_t j = 0; j < count; ++j) row[j] = weights[j][lane];
    const float largest = largest_magnitude(row);
    if (largest == 0) continue;
    const auto found = ScaleSearch<VectorLanes>(row, largest, scheme, rounding,
                                                steps.scale[lane] / kLeastMultiplier)
                           .candidates();
    for (int i = 0; i < kCandidates; ++i) {
      candidates[i].scale[lane] = found[i].scale;
      candidates[i].zero_point[lane] = found[i].zero_point;
    }
  }
  steps = candidates[0];
  Outcome best = sweep(problem, weights, steps);
  for (const Steps& candidate : std::span(candidates).subspan(1)) {
    const Outcome outcome = sweep(problem, weights, candidate);
    for (int lane = 0; lane < kLanes; ++lane) {
      const float ratio = candidate.scale[lane] / steps.scale[lane];
      if (outcome.loss[lane] * ratio * ratio >= best.loss[lane]) continue;
      best.loss[lane] = outcome.loss[lane];
      steps.scale[lane] = candidate.scale[lane];
      steps.zero_point[lane] = candidate.zero_point[lane];
      for (std::size_t j = 0; j < count; ++j) best.codes[j][lane] = outcome.codes[j][lane];
    }
  }
  return best;
}

void sweep_rows(const PanelSweep& panel, const Problem& problem, int64_t first, int64_t lanes) {
  PanelLanes rows{};
  for (int j = 0; j < panel.columns; ++j)
    std::copy_n(&panel.weights[(j * panel.rows) + first], lanes, rows[j].begin());
  Steps steps;
  steps.scale.fill(1.0F);
  for (int64_t lane = 0; lane < lanes; ++lane) {
    steps.scale[lane] = panel.steps[first + lane].scale;
    steps.zero_point[lane] = panel.steps[first + lane].zero_point;
  }
  const Outcome outcome =
      panel.searches ? sweep_with_best_steps(problem, rows, panel.scheme, panel.rounding, steps)
                     : sweep(problem, rows, steps);
  for (int64_t lane = 0; lane < lanes; ++lane) {
    panel.steps[first + lane] = {steps.scale[lane], steps.zero_point[lane]};
    std::uint8_t* codes = panel.codes + ((first + lane) * panel.columns);
    for (int j = 0; j < panel.columns; ++j) {
      const float code = outcome.codes[j][lane];
      codes[j] =
          problem.is_fp8 ? float_to_fp8(code) : static_cast<std::uint8_t>(static_cast<int>(code));
    }
  }
  for (int j = 0; j < panel.columns; ++j) {
    float* values = &panel.weights[(j * panel.rows) + first];
    for (int64_t lane = 0; lane < lanes; ++lane)
      values[lane] = (outcome.codes[j][lane] - steps.zero_point[lane]) * steps.scale[lane];
  }
}

}  // namespace

bool sweep_on_cpu(const PanelSweep& panel) {
  const auto count = static_cast<std::size_t>(panel.columns);
  const Problem problem{.feedback = {panel.feedback, count * count},
                        .cost = {panel.cost, count},
                        .is_fp8 = panel.is_fp8(),
                        .lowest_code = lowest_code(panel.scheme.weights, panel.rounding),
                        .highest_code = traits_of(panel.scheme.weights).highest};
  const std::span<const float> weights(panel.weights, count * panel.rows);
  for (const std::span<const float> values : {weights, problem.feedback, problem.cost}) {
    if (!is_finite(largest_magnitude(values))) return false;
  }
  parallel_for_ranges(panel.rows, kLanes, [&](int64_t first, int64_t end) {
    sweep_rows(panel, problem, first, end - first);
  });
  return true;
}

}  // namespace moeq
