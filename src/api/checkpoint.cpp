#include <algorithm>

#include "api/stored_layer.hpp"
#include "convert/writer.hpp"

namespace moeq {
namespace {

std::vector<std::string> write(const Path& source, const Path& target,
                               const std::optional<Quantization>& quantization,
                               const WriteOptions& options) {
  CheckpointWriter writer({.source = source,
                           .target = target,
                           .quantization = quantization,
                           .format = options.format,
                           .progress = options.progress,
                           .shard_bytes = options.shard_bytes});
  return writer.finish();
}

}  // namespace

std::vector<std::string> quantize_checkpoint(const Path& source, const Path& target,
                                             const Quantization& quantization,
                                             const WriteOptions& options) {
  return write(source, target, quantization, options);
}

std::vector<std::string> convert_checkpoint(const Path& source, const Path& target,
                                            const WriteOptions& options) {
  return write(source, target, std::nullopt, options);
}

StoredLayer::StoredLayer(std::shared_ptr<const State> state) : state_(std::move(state)) {}

std::vector<std::string> StoredLayer::schemes() const { return state_->source.layout().schemes(); }

int64_t StoredLayer::bytes() const {
  return state_->is_empty ? 0 : state_->source.layout().bytes();
}

Checkpoint::Checkpoint(const Path& folder, const std::optional<Quantization>& quantization)
    : model_(std::make_shared<Model>(folder, quantization)) {}

std::string Checkpoint::config() const { return json_text(model_->folder().config); }

int Checkpoint::num_experts() const { return model_->shape().experts; }

std::vector<int> Checkpoint::expert_layers() const { return model_->shape().sparse_layers; }

std::vector<std::string> Checkpoint::quantized_linears() const {
  return model_->inventory().linears;
}

std::vector<std::string> Checkpoint::float_tensors() const {
  Inventory inventory = model_->inventory();
  const std::set<std::string> unused(inventory.unused.begin(), inventory.unused.end());
  std::erase_if(inventory.tensors, [&](const std::string& name) { return unused.contains(name); });
  return inventory.tensors;
}

StoredLayer Checkpoint::experts(int layer, Shard shard,
                                const std::optional<std::vector<int>>& subset) const {
  const LayerSource whole = LayerSource::experts(*model_, layer);
  // The cuts are those of the whole layer, so that they are the same for every subset.
  const std::optional<LayerSource> own = whole.shard(shard.rank, shard.ranks);
  const LayerSource& source = own ? *own : whole;
  return StoredLayer(std::make_shared<StoredLayer::State>(
      model_, subset ? source.subset(*subset) : source, !own.has_value()));
}

StoredLayer Checkpoint::linear(const std::vector<std::string>& modules, Shard shard,
                               Split split) const {
  return StoredLayer(std::make_shared<StoredLayer::State>(
      model_, LayerSource::linear_shard(*model_, modules, shard, split)));
}

Tensor Checkpoint::read_tensor(const std::string& name) const {
  const StoredTensor& stored = model_->folder().store.at(name);
  Tensor tensor{Folder::dtype_of(stored), stored.shape, std::vector<std::byte>(stored.bytes)};
  stored.read_whole(tensor.bytes);
  return tensor;
}

}  // namespace moeq
