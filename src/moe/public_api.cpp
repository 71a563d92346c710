#include "convert/writer.hpp"
#include "core/error.hpp"
#include "cuda/runtime/device.hpp"
#include "moe/layer.hpp"
#include "moe/loading.hpp"
#include "moeq/moeq.hpp"
#include "routing/arguments.hpp"

namespace moeq {

std::vector<std::string> quantize_checkpoint(const Path& source, const Path& target,
                                             const Quantization& quantization,
                                             const WriteOptions& options) {
  return write_checkpoint({source, target, quantization, options.format, options.progress});
}

std::vector<std::string> convert_checkpoint(const Path& source, const Path& target,
                                            const WriteOptions& options) {
  return write_checkpoint({source, target, std::nullopt, options.format, options.progress});
}

struct Experts::State {
  State(const LayerSource& source, const LoadOptions& options) : layer(source.layout()) {
    const Device device = options.device;
    if (options.backend == Backend::Reference) {
      if (device.is_cuda())
        fail("found the device ", device_name(device),
             ", expected the CPU for the reference back end");
      kernels = cpu::Kernels::Reference;
    }
    const int64_t bytes = source.layout().bytes();
    memory = device.is_cuda() ? cuda::allocate(device.cuda_index, bytes) : host_buffer(bytes);
    blocks = {memory.get(), DType::UInt8, {bytes}, device};
    source.read_into(blocks);

    const auto table = std::as_bytes(std::span(source.layout().addresses()));
    if (device.is_cuda()) {
      table_memory = cuda::allocate(device.cuda_index, std::ssize(table));
      cuda::copy(device.cuda_index, table_memory.get(), table.data(), std::ssize(table));
    } else {
      table_memory = host_buffer(std::ssize(table));
      std::ranges::copy(table, table_memory.get());
    }
    addresses = {table_memory.get(), DType::Int64, {source.layout().experts(), 2}, device};
  }

  Layer layer;
  cpu::Kernels kernels = cpu::best_kernels();
  Buffer memory;
  TensorView blocks;
  Buffer table_memory;
  TensorView addresses;
};

Experts::Experts(std::shared_ptr<const State> state) : state_(std::move(state)) {}

Experts Experts::load(const Path& checkpoint, int layer, const LoadOptions& options) {
  const Model model(checkpoint, options.quantization);
  return Experts(std::make_shared<State>(LayerSource::experts(model, layer), options));
}

Experts Experts::quantize(const TensorView& gate_up, const TensorView& down,
                          const LoadOptions& options) {
  const LayerSource source =
      LayerSource::quantizing(gate_up, down, options.quantization.value_or(Quantization{}));
  require_memory("gate_up", gate_up);
  require_memory("down", down);
  return Experts(std::make_shared<State>(source, options));
}

int Experts::num_experts() const { return state_->layer.layout().experts(); }

int64_t Experts::hidden_size() const { return state_->layer.layout().inputs(); }

int64_t Experts::workspace_bytes(int64_t tokens, int top_k, DType dtype) const {
  const Device device = state_->blocks.device;
  if (!device.is_cuda()) return 0;
  return state_->layer.workspace_bytes(tokens, top_k, dtype, device.cuda_index);
}

void Experts::run(const TensorView& x, const TensorView& topk_ids, const TensorView& topk_weights,
                  const TensorView& y, const GpuContext& context) const {
  const CallArguments call{.x = x,
                           .topk_ids = topk_ids,
                           .topk_weights = topk_weights,
                           .y = y,
                           .blocks = state_->blocks,
                           .addresses = state_->addresses,
                           .workspace = context.workspace,
                           .workspace_bytes = context.workspace_bytes,
                           .stream = context.stream,
                           .cpu_kernels = state_->kernels};
  state_->layer.run(state_->layer.check(call), call);
}

}  // namespace moeq
