#include "quant/compensation.hpp"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "core/cpu_features.hpp"
#include "core/error.hpp"
#include "core/float_formats.hpp"
#include "core/parallel.hpp"
#include "core/tensor.hpp"
#include "quant/activations.hpp"
#include "quant/hadamard.hpp"
#include "quant/rounding_rule.hpp"
#include "quant/vector_lanes.hpp"

namespace moeq {
namespace {

constexpr int64_t kPanelColumns = 128;

// Rows do not affect each other, so each is a lane. Several vectors of them hide the latency of a
// column, which must wait for the one before.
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

// What a scale costs shows only once the errors are carried, so each candidate gets a whole sweep.
// A row of zeros keeps the step that it comes with.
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
    const auto found = ScaleSearch<VectorLanes>(row, largest, scheme, rounding).candidates();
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

void copy_rows(const QuantizedRows& source, int64_t from, int64_t count, QuantizedRows& target,
               int64_t to) {
  std::copy_n(source.row(from), count * source.row_bytes(), target.row(to));
  const int64_t groups = source.groups;
  std::copy_n(&source.scales[from * groups], count * groups, &target.scales[to * groups]);
  if (!source.scheme.zero_points) return;
  std::copy_n(&source.zero_points[from * groups], count * groups, &target.zero_points[to * groups]);
}

}  // namespace

CompensatedMatrix::CompensatedMatrix(const MatrixSource& source, const Scheme& scheme,
                                     Rounding rounding)
    : plain_(quantized(source, scheme, rounding)),
      rounding_(rounding),
      rounded_(std::make_shared<QuantizedRows>(scheme, source.rows, source.columns)),
      is_rounded_(source.columns) {
  if (scheme.group_size != 0 && !panels_are_groups()) {
    fail(source.name, ": found ", scheme.describe(), ", expected groups of at most ", kPanelColumns,
         " for calibrated rounding");
  }
  if (searches_each_panel()) {
    std::ranges::fill(rounded_->scales, scale_of_zeros(scheme.scale_type, rounding));
    return;
  }
  parallel_for(plain_.bands(), [&](int64_t index) {
    const QuantizedRows band = plain_.read_band(index);
    copy_rows(band, 0, band.rows, *rounded_, index * kBandRows);
  });
}

bool CompensatedMatrix::panels_are_groups() const {
  return scheme().group_length(plain_.columns) <= kPanelColumns;
}

bool CompensatedMatrix::searches_each_panel() const {
  return scheme().weights == WeightType::Int4 && is_searched(rounding_) && panels_are_groups();
}

std::vector<CompensatedMatrix::Panel> CompensatedMatrix::panels(
    std::span<const float> input_energy) const {
  if (std::ssize(input_energy) != plain_.columns || !std::isfinite(largest_magnitude(input_energy)))
    fail(plain_.name, ": expected a finite energy for each of ", plain_.columns, " inputs");
  const auto energy_of = [&](int64_t column) { return input_energy[column]; };
  Panel order(plain_.columns);
  std::iota(order.begin(), order.end(), 0);
  // A group stays together, so that its scale can be searched and no kernel needs a table.
  if (!panels_are_groups()) std::ranges::stable_sort(order, std::greater{}, energy_of);
  const int64_t length = std::min(scheme().group_length(plain_.columns), kPanelColumns);
  std::vector<Panel> result;
  for (int64_t first = 0; first < plain_.columns; first += length) {
    Panel& panel = result.emplace_back(order.begin() + first,
                                       order.begin() + std::min(first + length, plain_.columns));
    std::ranges::stable_sort(panel, std::greater{}, energy_of);
  }
  std::ranges::stable_sort(result, std::greater{},
                           [&](const Panel& panel) { return energy_of(panel[0]); });
  return result;
}

void CompensatedMatrix::round_panel(const Panel& panel, std::span<float> weights,
                                    std::span<const float> feedback, std::span<const float> cost) {
  QuantizedRows& target = *rounded_;
  const int64_t count = std::ssize(panel);
  const int64_t length = scheme().group_length(target.columns);
  const auto belongs = [&](int64_t column) {
    return column >= 0 && column < target.columns && column / length == panel[0] / length;
  };
  if (count < 1 || count > kPanelColumns || !std::ranges::all_of(panel, belongs) ||
      (panels_are_groups() &&
       count != std::min(length, target.columns - (panel[0] / length * length))) ||
      std::ssize(weights) != count * target.rows || std::ssize(feedback) != count * count ||
      std::ssize(cost) != count) {
    fail(plain_.name, ": found a panel of ", count,
         " columns, expected one of this matrix's, with arrays of its size");
  }
  for (const std::span<const float> values : {std::span<const float>(weights), feedback, cost}) {
    if (!std::isfinite(largest_magnitude(values)))
      fail(plain_.name, ": found NaN or Inf while compensating errors, expected finite values");
  }
  const Problem problem{.feedback = feedback,
                        .cost = cost,
                        .is_fp8 = scheme().weights == WeightType::Fp8,
                        .lowest_code = lowest_code(scheme().weights, rounding_),
                        .highest_code = traits_of(scheme().weights).highest};
  const bool searches = searches_each_panel();

  parallel_for_ranges(target.rows, kLanes, [&](int64_t first, int64_t end) {
    const int64_t lanes = end - first;
    const auto place_of_step = [&](int64_t lane) {
      return ((first + lane) * target.groups) + (panel[0] / length);
    };
    PanelLanes rows{};
    for (int64_t j = 0; j < count; ++j)
      std::copy_n(&weights[(j * target.rows) + first], lanes, rows[j].begin());
    Steps steps;
    steps.scale.fill(1.0F);
    for (int64_t lane = 0; lane < lanes; ++lane) {
      steps.scale[lane] = static_cast<float>(target.scales[place_of_step(lane)]);
      if (scheme().zero_points) steps.zero_point[lane] = target.zero_points[place_of_step(lane)];
    }
    const Outcome outcome = searches
                                ? sweep_with_best_steps(problem, rows, scheme(), rounding_, steps)
                                : sweep(problem, rows, steps);
    for (int64_t lane = 0; lane < lanes; ++lane) {
      if (searches) target.scales[place_of_step(lane)] = steps.scale[lane];
      if (scheme().zero_points)
        target.zero_points[place_of_step(lane)] = static_cast<std::int8_t>(steps.zero_point[lane]);
      std::uint8_t* codes = target.row(first + lane);
      for (int64_t j = 0; j < count; ++j) {
        const float code = outcome.codes[j][lane];
        codes[panel[j]] =
            problem.is_fp8 ? float_to_fp8(code) : static_cast<std::uint8_t>(static_cast<int>(code));
      }
    }
    for (int64_t j = 0; j < count; ++j) {
      float* values = &weights[(j * target.rows) + first];
      for (int64_t lane = 0; lane < lanes; ++lane)
        values[lane] = (outcome.codes[j][lane] - steps.zero_point[lane]) * steps.scale[lane];
    }
  });
  for (const int64_t column : panel) is_rounded_[column] = true;
}

void CompensatedMatrix::cover_inputs(std::span<const float> inputs) {
  std::vector<float> largest(inputs.size() / plain_.columns);
  parallel_for(std::ssize(largest), [&](int64_t index) {
    const auto input = inputs.subspan(index * plain_.columns, plain_.columns);
    std::vector<float> rotated(input.begin(), input.end());
    rotate(rotated, scheme().hadamard_block);
    largest[index] = largest_magnitude(rotated);
  });
  if (!std::isfinite(largest_magnitude(largest)))
    fail(plain_.name, ": found NaN or Inf in its input while calibrating, expected finite values");
  largest_input_ = std::max(largest_input_, largest_magnitude(largest));
}

MatrixSource CompensatedMatrix::result() const {
  if (const auto left = std::count(is_rounded_.begin(), is_rounded_.end(), false); left > 0)
    fail(plain_.name, ": found ", left, " columns that calibration did not round, expected none");
  MatrixSource matrix = plain_;
  if (scheme().scaling == ActivationScaling::Static) {
    const float limit = full_scale(scheme().activations) / static_headroom();
    // Inputs that were all zero still need a scale, and this is the least that fp16 has.
    matrix.input_scale = round_to(scheme().scale_type, std::max(largest_input_ / limit, 0x1p-24F));
  }
  matrix.read = [rounded = rounded_](int64_t first, int64_t count) {
    QuantizedRows band(rounded->scheme, count, rounded->columns);
    copy_rows(*rounded, first, count, band, 0);
    return band;
  };
  return matrix;
}

}  // namespace moeq
