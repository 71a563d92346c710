#pragma once

#include <optional>

#include "routing/choose_experts.hpp"

namespace moeq {

// From float `logits` [tokens, experts] and `biases` [experts] to int64 ids and float weights, both
// [tokens, top k], with the best expert first.
void choose_experts(const RoutingRule& rule, const TensorView& logits,
                    const std::optional<TensorView>& biases, const TensorView& topk_ids,
                    const TensorView& topk_weights, void* stream);

}  // namespace moeq
