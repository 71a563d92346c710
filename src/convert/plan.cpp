#include "convert/plan.hpp"

#include "core/error.hpp"
#include "formats/table.hpp"

namespace moeq {
namespace {

// A draft layer that is quantized in a way that moeq does not read would lose its meaning.
Inventory inventory_to_write(const Model& model) {
  Inventory inventory = model.inventory();
  if (!inventory.draft_refusal.empty()) fail(inventory.draft_refusal);
  return inventory;
}

}  // namespace

WritePlan::WritePlan(const WriteRequest& request)
    : target(target_named(request.format)),
      model(request.source, request.quantization, request.calibration, request.open_reader) {
  if (!request.quantization && model.has_only_new_codes()) {
    fail(request.source.string(),
         ": found a float checkpoint, expected a quantized one; use `moeq quantize`");
  }
  planned.shards.shard_bytes = request.shard_bytes.value_or(planned.shards.shard_bytes);
  const Request asked{request.quantization, request.calibration.has_value()};
  planned.config = model.folder().config;
  for (const std::string& key : of_all_formats(&Format::config_keys)) planned.config.erase(key);
  if (member(planned.config, "text_config").is_object())
    planned.config["text_config"].erase("quantization_config");
  if (target.constrain != nullptr) {
    std::optional<Quantizer>& quantizer = model.quantizer();
    target.constrain(model.folder(), asked, quantizer ? &*quantizer : nullptr);
  }
  target.plan(model, inventory_to_write(model), asked, planned);
}

int64_t WritePlan::tensor_bytes() const {
  int64_t bytes = 0;
  for (const WriteItem& item : planned.items) {
    for (const auto& tensor : item.tensors) bytes += tensor.bytes;
  }
  return bytes;
}

int64_t WritePlan::expert_bytes() const {
  int64_t bytes = 0;
  for (const int layer : model.shape().sparse_layers) {
    for (int expert = 0; expert < model.shape().experts; ++expert) {
      bytes += model.expert(layer, expert).layout().bytes;
    }
  }
  return bytes;
}

double WritePlan::bits_per_weight() const {
  return 8 * static_cast<double>(expert_bytes()) /
         static_cast<double>(model.shape().expert_weights());
}

}  // namespace moeq
