#include <cstring>

#include "api/loaded_layer.hpp"
#include "api/stored_layer.hpp"
#include "core/error.hpp"
#include "cuda/runtime/device.hpp"
#include "routing/arguments.hpp"

namespace moeq {
namespace {

std::shared_ptr<LoadedLayer> load_stored(const StoredLayer::State& stored,
                                         const LoadOptions& options, bool as_dense) {
  if (stored.source.layout().is_dense() != as_dense) {
    fail(as_dense ? "found experts, expected a dense layer"
                  : "found a dense layer, expected experts");
  }
  if (options.quantization) {
    fail("found a quantization for a stored layer, expected it for its checkpoint");
  }
  return std::make_shared<LoadedLayer>(stored.source, options, stored.is_empty);
}

}  // namespace

Experts::Experts(std::shared_ptr<const LoadedLayer> layer) : layer_(std::move(layer)) {}

Experts Experts::load(const StoredLayer& layer, const LoadOptions& options) {
  return Experts(load_stored(*layer.state_, options, false));
}

Experts Experts::load(const Path& checkpoint, int layer, const LoadOptions& options) {
  const Model model(checkpoint, options.quantization);
  return Experts(std::make_shared<LoadedLayer>(LayerSource::experts(model, layer), options));
}

Experts Experts::quantize(const TensorView& gate_up, const TensorView& down,
                          const LoadOptions& options) {
  const LayerSource source =
      LayerSource::quantizing(gate_up, down, options.quantization.value_or(Quantization{}));
  require_memory("gate_up", gate_up);
  require_memory("down", down);
  return Experts(std::make_shared<LoadedLayer>(source, options));
}

int Experts::num_experts() const { return layer_->layout().experts(); }

int64_t Experts::hidden_size() const { return layer_->layout().inputs(); }

int64_t Experts::workspace_bytes(int64_t tokens, int top_k, DType dtype) const {
  return layer_->workspace_bytes(tokens, top_k, dtype);
}

void Experts::run(const TensorView& x, const TensorView& topk_ids, const TensorView& topk_weights,
                  const TensorView& y, const GpuContext& context) const {
  layer_->run(x, topk_ids, topk_weights, y, context);
}

TensorView Experts::block(int place) const { return layer_->block(place); }

void Experts::update(int place, const Experts& source, int expert, void* stream) {
  static_cast<void>(layer_->layout().offset_for(place, source.layer_->layout(), expert));
  const TensorView to = block(place);
  const TensorView from = source.block(expert);
  const int64_t bytes = to.shape[0];
  if (from.shape[0] != bytes) fail("found one empty shard, expected two or none");
  if (bytes == 0 || to.data == from.data) return;
  if (const Device device = to.device.is_cuda() ? to.device : from.device; device.is_cuda()) {
    cuda::copy(device.cuda_index, to.data, from.data, bytes, stream);
  } else {
    std::memcpy(to.data, from.data, bytes);
  }
}

Linear::Linear(std::shared_ptr<const LoadedLayer> layer) : layer_(std::move(layer)) {}

Linear Linear::load(const StoredLayer& layer, const LoadOptions& options) {
  return Linear(load_stored(*layer.state_, options, true));
}

int64_t Linear::in_features() const { return layer_->layout().inputs(); }

int64_t Linear::out_features() const { return layer_->layout().outputs(); }

int64_t Linear::workspace_bytes(int64_t tokens, DType dtype) const {
  return layer_->workspace_bytes(tokens, 1, dtype);
}

void Linear::run(const TensorView& x, const TensorView& y, const GpuContext& context) const {
  layer_->run(x, std::nullopt, std::nullopt, y, context);
}

}  // namespace moeq
