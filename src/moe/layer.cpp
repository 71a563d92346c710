#include "moe/layer.hpp"

#include <algorithm>

#include "core/error.hpp"
#include "core/tensor.hpp"
#include "cuda/device.hpp"
#include "cuda/workspace.hpp"

namespace moeq {
namespace {

constexpr int64_t kAnySize = -1;

void require(const char* name, const TensorView& tensor, Device device,
             std::initializer_list<DType> dtypes, std::initializer_list<int64_t> shape) {
  if (tensor.device != device) {
    fail(name, ": found it on ", device_name(tensor.device), ", expected ", device_name(device),
         ", where the weights are");
  }
  if (std::ranges::find(dtypes, tensor.dtype) == dtypes.end()) {
    std::string names;
    for (const DType dtype : dtypes)
      names += concat(names.empty() ? "" : " or ", dtype_name(dtype));
    fail(name, ": found the dtype ", dtype_name(tensor.dtype), ", expected ", names);
  }
  if (!std::ranges::equal(tensor.shape, shape, [](int64_t found, int64_t wanted) {
        return found >= 0 && (wanted == kAnySize || found == wanted);
      })) {
    std::string sizes;
    for (const int64_t size : shape) {
      sizes += concat(sizes.empty() ? "" : ", ", size == kAnySize ? "any" : concat(size));
    }
    fail(name, ": found the shape ", shape_text(tensor.shape), ", expected [", sizes, "]");
  }
  const bool is_empty = std::ranges::count(tensor.shape, 0) > 0;
  const auto address = reinterpret_cast<std::uintptr_t>(tensor.data);
  if (!is_empty && (address == 0 || address % dtype_bytes(tensor.dtype) != 0)) {
    fail(name, ": found the address ", tensor.data, ", expected memory aligned for its dtype");
  }
}

void require_aligned(const char* name, const void* memory) {
  if (memory == nullptr || reinterpret_cast<std::uintptr_t>(memory) % 16 != 0) {
    fail(name, ": found the address ", memory, ", expected memory aligned to 16 bytes");
  }
}

}  // namespace

int64_t Layer::workspace_bytes(int64_t tokens, int64_t top_k, DType dtype) const {
  if (tokens < 0 || top_k < 0 || tokens > INT32_MAX || top_k > INT32_MAX) {
    fail("found ", tokens, " tokens and top ", top_k, ", expected counts");
  }
  return cuda::Workspace(layout_, tokens * top_k, dtype).bytes;
}

Batch Layer::check(const CallArguments& arguments) const {
  const Device device = arguments.blocks.device;
  const TensorView& x = arguments.x;
  require("blocks", arguments.blocks, device, {DType::UInt8}, {layout_.bytes()});
  require_aligned("blocks", arguments.blocks.data);
  require("x", x, device, {DType::BFloat16, DType::Float16, DType::Float32},
          {kAnySize, layout_.inputs()});
  Batch batch{.tokens = x.shape[0], .dtype = x.dtype, .x = x.data, .y = arguments.y.data};
  require("y", arguments.y, device, {x.dtype}, {batch.tokens, layout_.outputs()});

  if (layout_.is_dense() && !arguments.topk_ids && !arguments.topk_weights) return batch;
  if (layout_.is_dense() || !arguments.topk_ids || !arguments.topk_weights) {
    fail("topk_ids and topk_weights: expected both for experts, and neither for a dense layer");
  }
  const TensorView& ids = *arguments.topk_ids;
  const TensorView& weights = *arguments.topk_weights;
  require("topk_ids", ids, device, {DType::Int32, DType::Int64}, {batch.tokens, kAnySize});
  if (ids.shape[1] < 1 || ids.shape[1] > kMaxExperts) {
    fail("topk_ids: found ", ids.shape[1], " choices per token, expected 1 to ", kMaxExperts);
  }
  require("topk_weights", weights, device, {DType::Float32, DType::BFloat16, DType::Float16},
          {batch.tokens, ids.shape[1]});
  batch.top_k = static_cast<int>(ids.shape[1]);
  batch.ids = ids.data;
  batch.id_type = ids.dtype;
  batch.weights = weights.data;
  batch.weight_type = weights.dtype;
  return batch;
}

cuda::Plan Layer::plan_for(const Batch& batch, int device) const {
  constexpr std::size_t kMaxPlans = 4096;
  const std::tuple key(batch.tokens, batch.top_k, device);
  const std::scoped_lock lock(mutex_);
  if (const auto known = plans_.find(key); known != plans_.end()) return known->second;
  if (plans_.size() == kMaxPlans) plans_.clear();
  const cuda::Plan plan =
      cuda::choose_plan({layout_, batch.tokens, batch.top_k, cuda::describe_gpu(device)});
  return plans_.emplace(key, plan).first->second;
}

void Layer::run(const CallArguments& arguments) const {
  const Batch batch = check(arguments);
  if (batch.tokens == 0) return;
  const auto* blocks = static_cast<const std::byte*>(arguments.blocks.data);
  const int device = arguments.blocks.device.cuda_index;
  if (!arguments.blocks.device.is_cuda()) {
    cpu::run_layer(layout_, blocks, batch, arguments.cpu_kernels, arguments.ranges);
    return;
  }
  if (arguments.cpu_kernels == cpu::Kernels::Reference || !arguments.ranges.empty()) {
    fail("found the weights on cuda:", device,
         ", expected the CPU for the reference back end and for calibration");
  }
  if (const int64_t needed = workspace_bytes(batch.tokens, batch.top_k, batch.dtype);
      arguments.workspace_bytes < needed) {
    fail("workspace: found ", arguments.workspace_bytes, " bytes, expected at least ", needed);
  }
  require_aligned("workspace", arguments.workspace);
  cuda::run_layer({layout_, blocks, batch, arguments.workspace, device, arguments.stream,
                   arguments.kernel_limit},
                  plan_for(batch, device));
}

}  // namespace moeq
