#include "core/expert_function.hpp"

#include <array>

#include "core/error.hpp"

namespace moeq {

std::string ExpertFunction::describe() const {
  const auto at_most = [](const std::string& value, float limit) {
    return limit == kNoLimit ? value : concat("min(", value, ", ", limit, ")");
  };
  std::string gate = at_most(has_gate ? "gate" : "up", gate_limit);
  if (alpha != 1) gate += concat(", alpha=", alpha);
  constexpr std::array kNames = {"silu(", "gelu_tanh(", "relu("};
  gate = concat(kNames.at(static_cast<std::size_t>(activation)), gate, ")");
  std::string up = up_limit == kNoLimit ? "up" : concat("clamp(up, ", up_limit, ")");
  if (up_offset != 0) up = concat("(", up, " + ", up_offset, ")");
  return concat(at_most(gate, activated_limit), " * ", up, has_biases ? ", with biases" : "",
                weighs_input ? ", with the routing weight on the input" : "");
}

void ExpertFunction::require_runnable() const {
  if (has_biases && weighs_input) {
    fail("found ", describe(), ", expected biases only with a weighted output");
  }
  if (!has_gate && *this != kSquaredRelu) {
    fail("found ", describe(), ", expected ", kSquaredRelu.describe(), " where there is no gate");
  }
}

}  // namespace moeq
