// Writing a model in some format. A new format is one Export.
#pragma once

#include <mutex>
#include <string>
#include <vector>

#include "checkpoint/model.hpp"
#include "checkpoint/shard_writer.hpp"

namespace moeq {

// A checkpoint, planned but not yet made. Planning refuses whatever the format cannot hold, so that
// happens before any work.
struct Export {
  Json config;
  std::vector<WriteItem> items;
  ShardOptions shards;
  std::set<std::string> warnings;
  std::mutex warnings_mutex;  // Making the items may add some.
};

// The first two plan what is quantized, and leave the other tensors to be copied.
void plan_packed(const Model& model, const Inventory& inventory, Export& result);
void plan_compressed_tensors(const Model& model, const Inventory& inventory, Export& result);
// Of `settings` it takes is_permuted, and a dense type that is to be applied at load.
void plan_fastdeploy(const Model& model, const Inventory& inventory, MixQuant settings,
                     Export& result);

struct WriteRequest {
  Path source;
  Path target;
  std::optional<Quantization> quantization;  // Without it, every number is kept.
  std::string format;
  Progress progress;
  std::optional<Calibration> calibration;        // Starts once all is planned.
  std::function<void(const std::string&)> warn;  // Is told of all that is known before the work.
};

// Returns the warnings that `warn` was not told of.
std::vector<std::string> write_checkpoint(const WriteRequest& request);

}  // namespace moeq
