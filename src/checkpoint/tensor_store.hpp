#pragma once

#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "checkpoint/safetensors.hpp"

namespace moeq {

// The tensors of a checkpoint folder: model.safetensors, or the shards that the index names. No
// other file counts. A shard is opened when one of its tensors is first needed.
class TensorStore {
 public:
  explicit TensorStore(Path folder);

  [[nodiscard]] const Path& folder() const { return folder_; }
  [[nodiscard]] bool contains(const std::string& name) const { return shard_of_.contains(name); }
  [[nodiscard]] std::vector<std::string> names_starting_with(const std::string& prefix) const;

  // The reference lasts as long as the store.
  [[nodiscard]] const StoredTensor& at(const std::string& name) const;

  // Opens every shard, and refuses a tensor that the index leaves out.
  void require_complete_index() const;

  // From now on the store shows these views of its tensors in their place.
  void show_instead(std::map<std::string, StoredTensor> views);
  [[nodiscard]] bool shows_views() const { return shows_views_; }

 private:
  const std::map<std::string, StoredTensor>& shard(const std::string& name) const;

  Path folder_;
  std::map<std::string, std::string> shard_of_;
  bool shows_views_ = false;
  mutable std::mutex mutex_;
  mutable std::map<std::string, std::map<std::string, StoredTensor>> shards_;
  mutable std::size_t opened_tensors_ = 0;
};

}  // namespace moeq
