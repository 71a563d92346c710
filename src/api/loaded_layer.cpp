#include "api/loaded_layer.hpp"

#include <algorithm>

#include "core/error.hpp"
#include "moe/memory.hpp"
#include "routing/arguments.hpp"

namespace moeq {

LoadedLayer::LoadedLayer(const LayerSource& source, const LoadOptions& options, bool is_empty)
    : layer_(source.layout()),
      is_empty_(is_empty),
      blocks_{options.memory, DType::UInt8, {is_empty ? 0 : layout().bytes()}, options.device} {
  const Device device = options.device;
  if (options.backend == Backend::Reference) {
    if (device.is_cuda()) {
      fail("found the device ", device_name(device),
           ", expected the CPU for the reference back end");
    }
    kernels_ = cpu::Kernels::Reference;
  }
  if (is_empty) return;

  if (options.memory == nullptr && options.memory_bytes == 0) {
    own_blocks_ = allocate_on(device, layout().bytes());
    blocks_.data = own_blocks_.get();
  } else if (options.memory_bytes < layout().bytes()) {
    fail("memory: found ", options.memory_bytes, " bytes, expected at least ", layout().bytes());
  }
  require_aligned("memory", blocks_.data);
  source.read_into(blocks_);

  const auto table = std::as_bytes(std::span(layout().addresses()));
  table_ = allocate_on(device, std::ssize(table));
  copy_with(device, table_.get(), table.data(), std::ssize(table));
}

int64_t LoadedLayer::workspace_bytes(int64_t tokens, int top_k, DType dtype) const {
  if (is_empty_ || !blocks_.device.is_cuda()) return 0;
  return layer_.workspace_bytes(tokens, top_k, dtype, blocks_.device.cuda_index);
}

TensorView LoadedLayer::block(int place) const {
  const int64_t offset = layout().offset_for(place, layout(), place);
  if (is_empty_) return blocks_;
  return {
      at_byte(blocks_.data, offset), DType::UInt8, {layout().block(place).bytes}, blocks_.device};
}

void LoadedLayer::run(const TensorView& x, const std::optional<TensorView>& topk_ids,
                      const std::optional<TensorView>& topk_weights, const TensorView& y,
                      const GpuContext& context) const {
  CallArguments call{.x = x,
                     .topk_ids = topk_ids,
                     .topk_weights = topk_weights,
                     .y = y,
                     .blocks = blocks_,
                     .workspace = context.workspace,
                     .workspace_bytes = context.workspace_bytes,
                     .stream = context.stream,
                     .cpu_kernels = kernels_};
  if (is_empty_) {
    write_zeros(call);
    return;
  }
  if (!layout().is_dense()) {
    call.addresses = {table_.get(), DType::Int64, {layout().experts(), 2}, blocks_.device};
  }
  layer_.run(layer_.check(call), call);
}

void LoadedLayer::write_zeros(const CallArguments& call) const {
  const Device device = blocks_.device;
  Batch batch;
  take_x(batch, call.x, device, layout().inputs());
  require("y", call.y, device, {batch.dtype}, {batch.tokens, layout().outputs()});
  const int64_t bytes = batch.tokens * layout().outputs() * dtype_bytes(batch.dtype);
  if (device.is_cuda()) {
    cuda::clear(device.cuda_index, call.y.data, bytes, call.stream);
  } else {
    std::fill_n(at_byte(call.y.data, 0), bytes, std::byte{0});
  }
}

}  // namespace moeq
