#pragma once

#include "convert/plan.hpp"

namespace moeq {

// What `moeq inspect` shows: each layer's schemes and sizes, and what runs them. It reads no
// weights.
Json inspect(const Model& model);
// The layers, the size and the warnings of a checkpoint that is yet to be written.
Json inspect(const WritePlan& plan);

struct ExpertSummary {
  int64_t weights = 0;
  int64_t bytes = 0;
  std::optional<std::string> scheme;  // The first down's, if all differ at most in their rotation.
};

ExpertSummary summarize_experts(const Model& model);

}  // namespace moeq
