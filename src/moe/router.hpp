#pragma once

#include <optional>

#include "routing/choose_experts.hpp"

namespace moeq {

struct RouterInputs {
  TensorView logits;                 // Float [tokens, experts].
  std::optional<TensorView> biases;  // Float [experts].
  // Float [tokens]. Their sigmoids multiply the weights of the shared experts.
  std::optional<TensorView> shared_logits;
  std::optional<TensorView> is_padding;  // uint8 [tokens]. Such a token gets the ids -1.
};

// To integer ids and float weights, both [tokens, top k + shared experts], with the best expert
// first.
void choose_experts(const RoutingRule& rule, const RouterInputs& inputs, const TensorView& topk_ids,
                    const TensorView& topk_weights, void* stream);

// Only for a few tokens, and for sizes and addresses that suit its kernel.
bool can_compute_logits(const TensorView& x, const TensorView& weights);

// x [tokens, columns] times the transposed weights [experts, columns], on a GPU and in 16 bits.
void compute_logits(const TensorView& x, const TensorView& weights, const TensorView& logits,
                    void* stream);

}  // namespace moeq
