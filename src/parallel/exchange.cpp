#include "parallel/exchange.hpp"

#include "core/error.hpp"
#include "core/tensor.hpp"
#include "cpu/exchange.hpp"
#include "cuda/common/exchange.hpp"
#include "cuda/families.hpp"
#include "routing/arguments.hpp"

namespace moeq {
namespace {

void run(const exchange::Step& step, const SlotState& state) {
  run_step(step, state.slot_map.device, state.stream);
}

exchange::FindSlots finding(const SlotState& state, const Batch& batch, void* output) {
  const TensorView& map = state.slot_map;
  require("slot_map", map, map.device, {DType::Int32}, {kAnySize, kAnySize});
  require("loads", state.loads, map.device, {DType::Int64}, {map.shape[0]});
  return {.batch = batch,
          .experts = static_cast<int>(map.shape[0]),
          .ranks = static_cast<int>(map.shape[1] - 1),
          .slot_map = static_cast<const std::int32_t*>(map.data),
          .loads = static_cast<int64_t*>(state.loads.data),
          .output = static_cast<std::int32_t*>(output)};
}

// Tokens travel quantized only if every expert of the layer would quantize them in that same way.
exchange::MessageFormat format_for(const LayerLayout& layout, const Batch& batch) {
  const exchange::MessageFormat plain{batch.top_k, static_cast<int>(layout.inputs()), batch.dtype};
  const Scheme& first = layout.block(0).matrix_of(kGate).scheme;
  for (const BlockLayout& kind : layout.kinds()) {
    for (const Projection projection : {kGate, kUp}) {
      const Scheme& used = kind.matrix_of(projection).scheme;
      if (used.has_own_input() || used.hadamard_block != 1 || used.power_of_two_scales ||
          used.activations == ActivationType::Unquantized ||
          used.activations != first.activations || used.scaling != first.scaling) {
        return plain;
      }
    }
  }
  exchange::MessageFormat format = plain;
  format.codes = first.activations;
  format.group_size =
      first.scaling == ActivationScaling::PerGroup ? kActivationGroup : format.columns;
  return format;
}

}  // namespace

void run_step(const exchange::Step& step, Device device, void* stream) {
  if (device.is_cuda()) {
    cuda::family_for(device.cuda_index);
    cuda::run_step(step, device.cuda_index, stream);
  } else {
    cpu::run_step(step);
  }
}

void find_places(const TensorView& expert_map, const TensorView& topk_ids,
                 const TensorView& local_ids, void* stream) {
  const Device device = expert_map.device;
  require("expert_map", expert_map, device, {DType::Int32}, {kAnySize});
  if (expert_map.shape[0] > INT32_MAX) {
    fail("expert_map: found ", expert_map.shape[0], " entries, expected one for each expert");
  }
  Batch batch;
  take_ids(batch, topk_ids, device, kAnySize);
  require("local_ids", local_ids, device, {DType::Int32}, {batch.tokens, batch.top_k});
  run_step(exchange::MapIds{.batch = batch,
                            .experts = static_cast<int>(expert_map.shape[0]),
                            .places = static_cast<const std::int32_t*>(expert_map.data),
                            .output = static_cast<std::int32_t*>(local_ids.data)},
           device, stream);
}

void find_own_slots(const SlotState& state, int rank, const TensorView& topk_ids,
                    const TensorView& slot_ids) {
  const Device device = state.slot_map.device;
  Batch batch;
  take_ids(batch, topk_ids, device, kAnySize);
  require("slot_ids", slot_ids, device, {DType::Int32}, {batch.tokens, batch.top_k});
  exchange::FindSlots step = finding(state, batch, slot_ids.data);
  if (rank < 0 || rank >= step.ranks) {
    fail("rank: found ", rank, ", expected 0 to ", step.ranks - 1);
  }
  step.only_rank = rank;
  run(step, state);
}

Dispatch::Dispatch(const LayerLayout& layout, SlotState state, const TensorView& x,
                   const TensorView& topk_ids, const TensorView& topk_weights)
    : state_(std::move(state)) {
  take_x(batch_, x, device(), layout.inputs());
  take_ids(batch_, topk_ids, device(), batch_.tokens);
  take_weights(batch_, topk_weights, device());
  format_ = format_for(layout, batch_);
}

std::vector<int64_t> Dispatch::signature() const {
  return {format_.top_k, format_.columns, static_cast<int64_t>(format_.dtype),
          static_cast<int64_t>(format_.codes), format_.group_size};
}

std::string Dispatch::describe(const std::vector<int64_t>& signature) {
  const auto codes = static_cast<ActivationType>(signature.at(3));
  const std::string sent = codes == ActivationType::Unquantized
                               ? "as they are"
                               : concat("as ", codes == ActivationType::Fp8 ? "fp8" : "int8",
                                        " in groups of ", signature.at(4));
  return concat("top ", signature[0], " and rows of ", signature[1], " ",
                dtype_name(static_cast<DType>(signature[2])), " values, sent ", sent);
}

void Dispatch::route(int rank, const TensorView& scratch, const TensorView& counts) {
  require("scratch", scratch, device(), {DType::Int32}, {2, batch_.tokens, batch_.top_k});
  exchange::FindSlots step = finding(state_, batch_, scratch.data);
  require("counts", counts, device(), {DType::Int64}, {step.ranks});
  // Ranks with the same tokens then start at different copies.
  step.first_turn = rank;
  routes_ = {batch_.tokens, batch_.top_k, step.output, step.output + batch_.choices()};
  run(step, state_);
  run(exchange::ClaimMessages{routes_, static_cast<int64_t*>(counts.data)}, state_);
}

void Dispatch::write(const TensorView& ends, const TensorView& messages) {
  require("ends", ends, device(), {DType::Int64}, {state_.slot_map.shape[1] - 1});
  require("messages", messages, device(), {DType::UInt8}, {kAnySize, format_.bytes()});
  routes_.ends = static_cast<const int64_t*>(ends.data);
  written_ = messages.shape[0];
  run(exchange::WriteMessages{batch_, routes_, format_, static_cast<std::byte*>(messages.data)},
      state_);
}

void Dispatch::read(const TensorView& messages, const TensorView& x, const TensorView& slot_ids,
                    const TensorView& weights) const {
  require("messages", messages, device(), {DType::UInt8}, {kAnySize, format_.bytes()});
  const int64_t count = messages.shape[0];
  require("x", x, device(), {format_.dtype}, {count, format_.columns});
  require("slot_ids", slot_ids, device(), {DType::Int32}, {count, format_.top_k});
  require("weights", weights, device(), {DType::Float32}, {count, format_.top_k});
  run(exchange::ReadMessages{count, format_, static_cast<const std::byte*>(messages.data), x.data,
                             static_cast<std::int32_t*>(slot_ids.data),
                             static_cast<float*>(weights.data)},
      state_);
}

void Dispatch::sum(const TensorView& replies, const TensorView& y) const {
  require("replies", replies, device(), {format_.dtype}, {written_, format_.columns});
  require("y", y, device(), {format_.dtype}, {batch_.tokens, format_.columns});
  run(exchange::SumReplies{routes_, format_.columns, format_.dtype, replies.data, y.data}, state_);
}

}  // namespace moeq
