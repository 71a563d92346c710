#include "convert/widths.hpp"

#include <algorithm>
#include <cmath>

#include "core/error.hpp"
#include "formats/table.hpp"

namespace moeq {
namespace {

// Up, so that the figure is a budget that does.
double rounded_up(double value) { return std::ceil(value * 1000) / 1000; }

int64_t spare_bytes_of(const WritePlan& plan, const Budget& budget) {
  const int64_t least = plan.tensor_bytes();
  const auto weights = static_cast<double>(plan.model.shape().expert_weights());
  const int64_t spare = budget.bits
                            ? static_cast<int64_t>(*budget.bits * weights / 8) - plan.expert_bytes()
                            : budget.bytes.value_or(0) - least;
  if (spare >= 0 || budget.may_be_passed) return std::max<int64_t>(spare, 0);
  fail("found a budget of ",
       budget.bits ? concat(*budget.bits, " bits") : concat(least + spare, " bytes"),
       ", expected at least ", rounded_up(plan.bits_per_weight()), " bits for each weight, or ",
       least, " bytes in all, which is ", rounded_up(static_cast<double>(least) / 0x1p30), "GiB");
}

}  // namespace

Best best_for(const std::string& format) {
  const Target& target = target_named(format);
  return {target.best_scheme,
          target.mixes_schemes_in_a_layer ? std::optional(kBestBits) : std::nullopt};
}

WidthPlanner::WidthPlanner(const WriteRequest& request, const Budget& budget)
    : request_(request.quantization.value_or(Quantization{})) {
  WritePlan narrow(request);
  const std::optional<Quantizer>& quantizer = narrow.model.quantizer();
  const Scheme scheme = quantizer ? quantizer->experts.scheme : Scheme();
  if (scheme.weight_bits() != 4) {
    fail("found the scheme ", scheme.describe(), ", expected one of 4 bits under a budget");
  }
  spare_bytes_ = spare_bytes_of(narrow, budget);
  // Static int8 activations would lose more than 8-bit weights gain.
  wide_scheme_ = scheme.scaling == ActivationScaling::Static ? "fp8-channel" : "w8a8";
  if (quantizer && quantizer->experts.rotates_all) wide_scheme_ += "-rot";

  WriteRequest all_wide = request;
  all_wide.quantization = widening({"re:.*"});
  const WritePlan wide(all_wide);
  const ModelShape& shape = narrow.model.shape();
  const bool mixes = narrow.target.mixes_schemes_in_a_layer;
  for (std::size_t place = 0; place < shape.sparse_layers.size(); ++place) {
    const int layer = shape.sparse_layers[place];
    for (int expert = 0; expert < shape.experts; ++expert) {
      if (mixes || expert == 0) {
        units_.push_back(
            {mixes ? shape.expert_name(layer, expert) : shape.layer_name(layer), place, expert});
      }
      ++units_.back().experts;
      units_.back().extra_bytes += wide.model.expert(layer, expert).layout().bytes -
                                   narrow.model.expert(layer, expert).layout().bytes;
    }
  }
  std::erase_if(units_, [&](const Unit& unit) {
    return unit.extra_bytes <= 0 || unit.extra_bytes > spare_bytes_;
  });
}

bool WidthPlanner::has_choice() const {
  int64_t bytes = 0;
  for (const Unit& unit : units_) bytes += unit.extra_bytes;
  return bytes > spare_bytes_;
}

Quantization WidthPlanner::choose(const std::vector<std::vector<double>>& costs) const {
  std::vector<std::pair<double, const Unit*>> ranked;
  for (const Unit& unit : units_) {
    double cost = 0;
    for (int i = 0; i < unit.experts && !costs.empty(); ++i) {
      cost += costs.at(unit.place).at(unit.first_expert + i);
    }
    if (!std::isfinite(cost))
      fail(unit.name, ": found a cost of ", cost, ", expected a finite one");
    ranked.emplace_back(cost / static_cast<double>(unit.extra_bytes), &unit);
  }
  std::ranges::stable_sort(ranked, std::greater{}, [](const auto& entry) { return entry.first; });
  std::vector<std::string> names;
  int64_t spare = spare_bytes_;
  for (const auto& [gain, unit] : ranked) {
    if (unit->extra_bytes > spare) continue;
    spare -= unit->extra_bytes;
    names.push_back(unit->name);
  }
  // The same experts are then the same request, which an interrupted run can go on with.
  std::ranges::sort(names);
  return widening(names);
}

Quantization WidthPlanner::widening(const std::vector<std::string>& patterns) const {
  Quantization result = request_;
  result.exceptions.clear();
  for (const std::string& pattern : patterns) result.exceptions.emplace_back(pattern, wide_scheme_);
  std::ranges::copy(request_.exceptions, std::back_inserter(result.exceptions));
  return result;
}

}  // namespace moeq
