// Rounding that makes up for each weight's error with the weights still to be rounded, as GPTQ
// does (Frantar et al., 2022).
//
// Let H = F' diag(cost) F be the Hessian of a matrix's output error, which is its inputs' second
// moments, with F unit lower triangular. A row's errors e then add sum_j cost[j] (F e)[j]^2 to the
// squared error of its output. Term j holds only e[0..j], so the columns are rounded in order, each
// to make its own term small.
//
// This orders the columns into panels, and keeps what a sweep makes of each. Factoring H and
// carrying the errors from panel to panel are large products, for the caller's BLAS.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "quant/panel_sweep.hpp"

namespace moeq {

class CompensatedMatrix {
 public:
  using Panel = std::vector<int64_t>;  // Of columns.

  CompensatedMatrix(const MatrixSource& source, const Scheme& scheme, Rounding rounding);

  [[nodiscard]] const Scheme& scheme() const { return rounded_->scheme; }
  [[nodiscard]] int64_t columns() const { return plain_.columns; }

  // The order in which to round. Columns with large inputs go first, while many are left to make
  // up for them. `input_energy` is the diagonal of H.
  [[nodiscard]] std::vector<Panel> panels(std::span<const float> input_energy) const;

  // `weights` is [panel][rows]: rotated, and adjusted for the errors of the earlier panels. It is
  // replaced by what the codes stand for. `feedback` and `cost` are the panel's part of F and cost.
  // All three lie on the sweeper's device.
  void round_panel(const Panel& panel, std::span<float> weights, std::span<const float> feedback,
                   std::span<const float> cost, const Sweeper& sweeper);

  // Widens the static activation scale to hold a rotated input, times the headroom.
  void cover_input(float magnitude);

  // Other text gives an expert inputs several times the largest that calibration saw. FP8's
  // precision is relative, so room for them is nearly free, and with a power of two what was seen
  // keeps its digits. Int8 would lose more on every input than it does by clipping a few.
  [[nodiscard]] float static_headroom() const {
    return scheme().activations == ActivationType::Fp8 ? 4.0F : 1.0F;
  }

  // Refuses a matrix with columns that were not rounded.
  [[nodiscard]] MatrixSource result() const;

 private:
  // Otherwise the scales are chosen beforehand, as without compensation.
  [[nodiscard]] bool searches_each_panel() const;
  [[nodiscard]] bool panels_are_groups() const;

  MatrixSource plain_;
  Rounding rounding_;
  std::shared_ptr<QuantizedRows> rounded_;
  std::vector<bool> is_rounded_;
  float largest_input_ = 0;
};

}  // namespace moeq
