#pragma once

#include "moe/layer.hpp"
#include "routing/arguments.hpp"
#include "tensors.hpp"

namespace moeq {

// Gives a call on a GPU its workspace, and the stream of the library that made it. `allocate` makes
// a tensor of so many bytes on the device of the blocks. The result must outlive the call.
inline nanobind::object attach_workspace(const Layer& layer, const Batch& batch,
                                         CallArguments& call, nanobind::handle allocate) {
  const Device device = call.blocks.device;
  if (!device.is_cuda()) return {};
  nanobind::object workspace =
      allocate(layer.workspace_bytes(batch.tokens, batch.top_k, batch.dtype, device.cuda_index));
  const TensorView view = borrow("workspace", workspace);
  require("workspace", view, device, {DType::UInt8}, {kAnySize});
  call.workspace = view.data;
  call.workspace_bytes = view.shape[0];
  call.stream = current_stream(workspace, device);
  return workspace;
}

}  // namespace moeq
