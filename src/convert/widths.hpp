// Gives 8 bits to as many experts as a budget allows.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "convert/plan.hpp"

namespace moeq {

// One of the two.
struct Budget {
  std::optional<double> bits;    // For each weight of the routed experts, with the scales.
  std::optional<int64_t> bytes;  // Of all tensors.
  bool may_be_passed = false;    // By the request as it is, as padding makes small experts do.
};

// What `best` stands for in a format.
struct Best {
  std::string scheme;
  std::optional<double> bits;  // To fill up to.
};

Best best_for(const std::string& format);

class WidthPlanner {
 public:
  // Refuses a budget below what the request takes as it is.
  WidthPlanner(const WriteRequest& request, const Budget& budget);

  // If not, the budget holds all or none, and any costs will do.
  [[nodiscard]] bool has_choice() const;

  // `costs` has, for each layer with experts, what each one's rounding costs. The request's own
  // exceptions stay as they are.
  [[nodiscard]] Quantization choose(const std::vector<std::vector<double>>& costs) const;

 private:
  // What gets 8 bits or does not: an expert, or in some formats all of a layer's.
  struct Unit {
    std::string name;
    std::size_t place = 0;  // Among the layers with experts.
    int first_expert = 0;
    int experts = 0;
    int64_t extra_bytes = 0;
  };

  [[nodiscard]] Quantization widening(const std::vector<std::string>& patterns) const;

  Quantization request_;
  std::string wide_scheme_;
  std::vector<Unit> units_;
  int64_t spare_bytes_ = 0;
};

}  // namespace moeq
