#include "moe/layer.hpp"

#include "core/error.hpp"
#include "core/tensor.hpp"
#include "cuda/common/workspace.hpp"
#include "cuda/families.hpp"
#include "routing/arguments.hpp"

namespace moeq {

int64_t Layer::workspace_bytes(int64_t tokens, int64_t top_k, DType dtype, int device) const {
  if (tokens < 0 || top_k < 0 || tokens > INT32_MAX || top_k > INT32_MAX) {
    fail("found ", tokens, " tokens and top ", top_k, ", expected counts");
  }
  return cuda::Workspace(layout_, tokens * top_k, dtype, cuda::family_for(device).operand_of).bytes;
}

Batch Layer::check(const CallArguments& arguments) const {
  const Device device = arguments.blocks.device;
  const TensorView& x = arguments.x;
  require("blocks", arguments.blocks, device, {DType::UInt8}, {layout_.bytes()});
  require_aligned("blocks", arguments.blocks.data);
  Batch batch{.y = arguments.y.data};
  take_x(batch, x, device, layout_.inputs());
  require("y", arguments.y, device, {x.dtype}, {batch.tokens, layout_.outputs()});

  if (layout_.is_dense() && !arguments.topk_ids && !arguments.topk_weights) return batch;
  if (layout_.is_dense() || !arguments.topk_ids || !arguments.topk_weights) {
    fail("topk_ids and topk_weights: expected both for experts, and neither for a dense layer");
  }
  if (!arguments.addresses) fail("addresses: found none, expected the experts' table");
  require("addresses", *arguments.addresses, device, {DType::Int64}, {layout_.experts(), 2});
  require_aligned("addresses", arguments.addresses->data);
  take_ids(batch, *arguments.topk_ids, device, batch.tokens);
  take_weights(batch, *arguments.topk_weights, device);
  return batch;
}

std::shared_ptr<const cuda::Schedule> Layer::schedule(int64_t tokens, int top_k, int device) const {
  constexpr std::size_t kMaxSchedules = 4096;
  const std::tuple key(tokens, top_k, device);
  const std::scoped_lock lock(mutex_);
  if (const auto known = schedules_.find(key); known != schedules_.end()) return known->second;
  if (schedules_.size() == kMaxSchedules) schedules_.clear();
  const cuda::Problem problem{layout_, tokens, top_k, cuda::describe_gpu(device)};
  return schedules_.emplace(key, cuda::family_for(device).schedule(problem)).first->second;
}

void Layer::run(const Batch& batch, const CallArguments& arguments) const {
  if (batch.tokens == 0) return;
  const void* addresses = arguments.addresses ? arguments.addresses->data : nullptr;
  const AddressTable blocks{static_cast<const std::byte*>(arguments.blocks.data),
                            static_cast<const ExpertAddress*>(addresses), layout_.experts()};
  const int device = arguments.blocks.device.cuda_index;
  if (!arguments.blocks.device.is_cuda()) {
    cpu::run_layer(layout_, blocks, batch, arguments.cpu_kernels, arguments.without_terms);
    return;
  }
  if (arguments.cpu_kernels == cpu::Kernels::Reference) {
    fail("found the weights on cuda:", device, ", expected the CPU for the reference back end");
  }
  if (const int64_t needed = workspace_bytes(batch.tokens, batch.top_k, batch.dtype, device);
      arguments.workspace_bytes < needed) {
    fail("workspace: found ", arguments.workspace_bytes, " bytes, expected at least ", needed);
  }
  require_aligned("workspace", arguments.workspace);
  schedule(batch.tokens, batch.top_k, device)
      ->launch({layout_, blocks, batch, arguments.workspace, device, arguments.stream,
                arguments.stage_limit});
}

}  // namespace moeq
