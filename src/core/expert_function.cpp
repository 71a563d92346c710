#include "core/expert_function.hpp"

#include "core/text.hpp"

namespace moeq {

std::string ExpertFunction::describe() const {
  const auto at_most = [](const std::string& value, float limit) {
    return limit == kNoLimit ? value : concat("min(", value, ", ", limit, ")");
  };
  std::string gate = at_most("gate", gate_limit);
  if (alpha != 1) gate += concat(", alpha=", alpha);
  gate = concat(activation == Activation::Silu ? "silu(" : "gelu_tanh(", gate, ")");
  std::string up = up_limit == kNoLimit ? "up" : concat("clamp(up, ", up_limit, ")");
  if (up_offset != 0) up = concat("(", up, " + ", up_offset, ")");
  return concat(at_most(gate, activated_limit), " * ", up, has_biases ? ", with biases" : "");
}

}  // namespace moeq
