// What planning to write any format starts from, and what it gives.
#pragma once

#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "formats/common/reader.hpp"
#include "io/shard_writer.hpp"

namespace moeq {

// The whole model but for its experts.
struct Inventory {
  std::vector<std::string> linears;        // The quantized ones.
  std::vector<std::string> draft_linears;  // The quantized ones of draft layers, which are not run.
  std::vector<std::string> tensors;  // All that no expert or quantized linear layer is made from.
  std::vector<std::string> unused;   // Those of them that serve draft layers or a quantized cache.
  // Why a draft layer cannot be written in another format, if so. The model runs all the same.
  std::string draft_refusal;
};

// A model's blocks as they are to be written, whatever they were read from or quantized by.
class ModelBlocks {
 public:
  ModelBlocks() = default;
  ModelBlocks(const ModelBlocks&) = delete;
  ModelBlocks& operator=(const ModelBlocks&) = delete;
  virtual ~ModelBlocks() = default;

  [[nodiscard]] virtual const Folder& folder() const = 0;
  [[nodiscard]] const ModelShape& shape() const { return folder().shape; }

  [[nodiscard]] virtual StoredBlock expert(int layer, int expert) const = 0;
  [[nodiscard]] virtual StoredBlock linear(const std::string& module) const = 0;

  // Whether every code is made now, and so within the target's constraints.
  [[nodiscard]] virtual bool has_only_new_codes() const = 0;
};

// A checkpoint, planned but not yet made. Planning refuses whatever the format cannot hold, so that
// happens before any work.
struct Export {
  // Plans the tensors that are not quantized, under their own names.
  void copy_tensors(const ModelBlocks& model, const Inventory& inventory) {
    for (const std::string& name : inventory.tensors) {
      items.push_back(copy_of(model.folder().store.at(name)));
    }
  }

  // Is called for each expert in order, once its items are planned.
  void end_expert() { ends_of_experts.push_back(items.size()); }

  Json config;  // It starts as the source's, without what says how that is stored.
  std::vector<WriteItem> items;
  std::vector<std::size_t> ends_of_experts;
  ShardOptions shards;
  std::string serve_command;  // Of the engine that runs it without moeq, up to the model's name.
  std::set<std::string> warnings;
  std::mutex warnings_mutex;  // Making the items may add some.
};

}  // namespace moeq
