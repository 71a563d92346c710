#pragma once

#include "core/any_processor.hpp"
#include "core/integer.hpp"
#include "moeq/types.hpp"

namespace moeq {

// The checked arguments of one call, as the kernels see them. A choice is one of a token's top_k
// experts. A dense layer is a call with one choice per token, and no ids or weights.
struct Batch {
  int64_t tokens = 0;
  int top_k = 1;
  DType dtype = DType::BFloat16;  // Of x and y.
  const void* x = nullptr;
  void* y = nullptr;
  const void* ids = nullptr;
  DType id_type = DType::Int32;
  const void* weights = nullptr;
  DType weight_type = DType::Float32;

  [[nodiscard]] constexpr int64_t choices() const { return tokens * top_k; }

  // The choice's expert, or -1 if its id names none: such a choice is skipped.
  [[nodiscard]] MOEQ_ANY_PROCESSOR int expert_of(int64_t choice, int experts) const {
    return expert_of(choice, experts, [](const auto* id) { return *id; });
  }

  template <class Load>
  [[nodiscard]] MOEQ_ANY_PROCESSOR int expert_of(int64_t choice, int experts,
                                                 const Load& load) const {
    if (ids == nullptr) return 0;
    const int64_t id = id_type == DType::Int64
                           ? load(static_cast<const int64_t*>(ids) + choice)
                           : load(static_cast<const std::int32_t*>(ids) + choice);
    return id >= 0 && id < experts ? static_cast<int>(id) : -1;
  }
};

}  // namespace moeq
