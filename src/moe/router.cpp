#include "moe/router.hpp"

#include "core/error.hpp"
#include "core/tensor.hpp"
#include "cuda/common/router.hpp"
#include "cuda/families.hpp"
#include "parallel/exchange.hpp"
#include "routing/arguments.hpp"

namespace moeq {
namespace {

// The kernel reads the weights again for every 8 tokens, which suits decoding alone.
constexpr int64_t kMaxLogitTokens = 64;

void require_fit(const RoutingRule& rule, int64_t experts, int64_t top_k) {
  if (experts < 1 || experts > kMaxExperts)
    fail("logits: found ", experts, " experts, expected 1 to ", kMaxExperts);
  if (rule.kept_groups < 1 || rule.kept_groups > rule.groups || rule.groups > kMaxExpertGroups ||
      experts % rule.groups != 0 ||
      (rule.kept_groups < rule.groups && experts < int64_t{2} * rule.groups)) {
    fail("found ", rule.kept_groups, " of ", rule.groups, " groups for ", experts,
         " experts, expected up to ", kMaxExpertGroups, " equal groups of at least two");
  }
  if (const int64_t most = experts / rule.groups * rule.kept_groups; top_k < 1 || top_k > most) {
    fail("found a top k of ", top_k, ", expected 1 to ", most);
  }
}

}  // namespace

void choose_experts(const RoutingRule& rule, const RouterInputs& inputs, const TensorView& topk_ids,
                    const TensorView& topk_weights, void* stream) {
  const auto& [logits, biases, shared_logits, is_padding] = inputs;
  const Device device = logits.device;
  const auto floats = {DType::BFloat16, DType::Float16, DType::Float32};
  require("logits", logits, device, floats, {kAnySize, kAnySize});
  const int64_t tokens = logits.shape[0];
  const int64_t experts = logits.shape[1];
  if (biases) require("biases", *biases, device, floats, {experts});
  require("topk_ids", topk_ids, device, {DType::Int32, DType::Int64}, {tokens, kAnySize});
  require("topk_weights", topk_weights, device, floats, {tokens, topk_ids.shape[1]});
  if (shared_logits) require("shared_logits", *shared_logits, device, floats, {tokens});
  if (is_padding) require("is_padding", *is_padding, device, {DType::UInt8}, {tokens});
  if (rule.shared_experts < 0)
    fail("found ", rule.shared_experts, " shared experts, expected a count");
  const int64_t top_k = topk_ids.shape[1] - rule.shared_experts;
  require_fit(rule, experts, top_k);
  const exchange::ChooseExperts step{
      .rule = rule,
      .tokens = tokens,
      .experts = static_cast<int>(experts),
      .top_k = static_cast<int>(top_k),
      .logits = logits.data,
      .logit_type = logits.dtype,
      .biases = biases ? biases->data : nullptr,
      .bias_type = biases ? biases->dtype : DType::Float32,
      .shared_logits = shared_logits ? shared_logits->data : nullptr,
      .shared_logit_type = shared_logits ? shared_logits->dtype : DType::Float32,
      .is_padding = is_padding ? at_byte<std::uint8_t>(is_padding->data, 0) : nullptr,
      .ids = topk_ids.data,
      .id_type = topk_ids.dtype,
      .weights = topk_weights.data,
      .weight_type = topk_weights.dtype};
  run_step(step, device, stream);
}

bool can_compute_logits(const TensorView& x, const TensorView& weights) {
  const auto is_operand = [&](const TensorView& each) {
    return each.device == x.device && each.dtype == x.dtype && each.shape.size() == 2 &&
           each.shape[0] > 0 && each.shape[1] == x.shape[1] &&
           reinterpret_cast<std::uintptr_t>(each.data) % 16 == 0;
  };
  return x.device.is_cuda() && (x.dtype == DType::BFloat16 || x.dtype == DType::Float16) &&
         is_operand(x) && is_operand(weights) && x.shape[0] <= kMaxLogitTokens &&
         weights.shape[0] <= kMaxExperts && x.shape[1] > 0 && x.shape[1] <= kMaxColumns &&
         x.shape[1] % cuda::kRouterColumnStep == 0;
}

void compute_logits(const TensorView& x, const TensorView& weights, const TensorView& logits,
                    void* stream) {
  if (!can_compute_logits(x, weights)) {
    fail("x: found ", dtype_name(x.dtype), " ", shape_text(x.shape), " on ", device_name(x.device),
         " and weights ", shape_text(weights.shape), ", expected up to ", kMaxLogitTokens,
         " aligned 16-bit rows on a GPU, of a multiple of ", cuda::kRouterColumnStep, " columns");
  }
  const Device device = x.device;
  const int64_t tokens = x.shape[0];
  const int64_t columns = x.shape[1];
  const int64_t experts = weights.shape[0];
  require("logits", logits, device, {x.dtype}, {tokens, experts});
  cuda::family_for(device.cuda_index);
  cuda::launch_router_product({x.data, weights.data, logits.data, x.dtype, static_cast<int>(tokens),
                               static_cast<int>(experts), static_cast<int>(columns)},
                              device.cuda_index, stream);
}

}  // namespace moeq
