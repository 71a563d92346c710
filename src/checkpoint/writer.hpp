// Writing a model in some format. A new format is one Export.
#pragma once

#include <string>
#include <vector>

#include "checkpoint/model.hpp"
#include "checkpoint/shard_writer.hpp"

namespace moeq {

// The quantized part of a checkpoint, planned but not yet made. Planning refuses whatever the
// format cannot hold, so that happens before any work.
struct Export {
  Json quantization_config;
  std::vector<WriteItem> items;
  // Making the items may add some.
  std::shared_ptr<std::set<std::string>> warnings = std::make_shared<std::set<std::string>>();
};

Export plan_packed(const Model& model, const Inventory& inventory);
Export plan_compressed_tensors(const Model& model, const Inventory& inventory);

// Quantizes if there is a quantization, and otherwise keeps every number. `format` is "moeq" or
// "compressed-tensors". Returns warnings.
std::vector<std::string> write_checkpoint(const Path& source, const Path& target,
                                          const std::optional<Quantization>& quantization,
                                          const std::string& format, const Progress& progress);

}  // namespace moeq
