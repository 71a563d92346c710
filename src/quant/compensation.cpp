#include "quant/compensation.hpp"

#include <algorithm>
#include <numeric>

#include "core/error.hpp"
#include "core/float_formats.hpp"
#include "core/parallel.hpp"
#include "core/tensor.hpp"
#include "quant/activations.hpp"

namespace moeq {
namespace {

void copy_rows(const QuantizedRows& source, int64_t from, int64_t count, QuantizedRows& target,
               int64_t to) {
  std::copy_n(source.row(from), count * source.row_bytes(), target.row(to));
  const int64_t groups = source.groups;
  std::copy_n(&source.scales[from * groups], count * groups, &target.scales[to * groups]);
  if (!source.tensor_scales.empty())
    std::copy_n(&source.tensor_scales[from], count, &target.tensor_scales[to]);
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
  if (searches_each_panel() && !scheme.has_two_levels()) {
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
  const int64_t length = std::min<int64_t>(scheme().group_length(plain_.columns), kPanelColumns);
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
                                    std::span<const float> feedback, std::span<const float> cost,
                                    const Sweeper& sweeper) {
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
  const auto place_of_step = [&](int64_t row) {
    return (row * target.groups) + (panel[0] / length);
  };
  const bool has_two_levels = scheme().has_two_levels();
  std::vector<Step> steps(target.rows);
  for (int64_t row = 0; row < target.rows; ++row) {
    steps[row].scale =
        static_cast<float>(has_two_levels ? kLeastMultiplier * target.tensor_scales[row]
                                          : target.scales[place_of_step(row)]);
    if (scheme().zero_points) steps[row].zero_point = target.zero_points[place_of_step(row)];
  }
  std::vector<std::uint8_t> codes(target.rows * count);
  const bool searches = searches_each_panel();
  if (!sweeper({scheme(), rounding_, searches, target.rows, static_cast<int>(count), weights.data(),
                feedback.data(), cost.data(), steps.data(), codes.data()})) {
    fail(plain_.name, ": found NaN or Inf while compensating errors, expected finite values");
  }
  for (int64_t row = 0; row < target.rows; ++row) {
    if (searches)
      target.scales[place_of_step(row)] =
          steps[row].scale / (has_two_levels ? target.tensor_scales[row] : 1);
    if (scheme().zero_points)
      target.zero_points[place_of_step(row)] = static_cast<std::int8_t>(steps[row].zero_point);
    std::uint8_t* of_row = target.row(row);
    for (int64_t j = 0; j < count; ++j) of_row[panel[j]] = codes[(row * count) + j];
  }
  for (const int64_t column : panel) is_rounded_[column] = true;
}

void CompensatedMatrix::cover_input(float magnitude) {
  if (!std::isfinite(magnitude))
    fail(plain_.name, ": found NaN or Inf in its input while calibrating, expected finite values");
  largest_input_ = std::max(largest_input_, magnitude);
}

MatrixSource CompensatedMatrix::result() const {
  if (const auto left = std::count(is_rounded_.begin(), is_rounded_.end(), false); left > 0)
    fail(plain_.name, ": found ", left, " columns that calibration did not round, expected none");
  MatrixSource matrix = plain_;
  if (scheme().scaling == ActivationScaling::Static) {
    const float limit = full_scale(scheme().activations) / static_headroom();
    // Inputs that were all zero still need a scale, and this is the least that fp16 has.
    const DType type = scheme().has_two_levels() ? DType::BFloat16 : scheme().scale_type;
    matrix.input_scale = round_to(type, std::max(largest_input_ / limit, 0x1p-24F));
  }
  matrix.read = [rounded = rounded_](int64_t first, int64_t count) {
    QuantizedRows band(rounded->scheme, count, rounded->columns);
    copy_rows(*rounded, first, count, band, 0);
    return band;
  };
  return matrix;
}

}  // namespace moeq
