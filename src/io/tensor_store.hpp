#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "io/safetensors.hpp"

namespace moeq {

// The tensors of a checkpoint folder: those of model.safetensors, or of the shards that the index
// names. As in transformers, the shards tell which tensors there are, since tools that add, drop or
// move one often leave the index as it was. A shard that cannot be read is an error only for
// whoever needs one of the tensors that the index puts there.
class TensorStore {
 public:
  using NameTest = std::function<bool(const std::string&)>;

  explicit TensorStore(Path folder);

  // Takes in the folder's other safetensors files whose tensors are all new and pass the test.
  void adopt_other_files(const NameTest& belongs);
  // Forgets the shards that are not there, if all their tensors pass the test.
  void forget_absent_shards(const NameTest& is_optional);

  [[nodiscard]] const Path& folder() const { return folder_; }
  [[nodiscard]] bool contains(const std::string& name) const { return entries_.contains(name); }
  [[nodiscard]] std::vector<std::string> names_starting_with(const std::string& prefix) const;

  // The reference lasts as long as the store.
  [[nodiscard]] const StoredTensor& at(const std::string& name) const;

  // Whether it is so for any tensor of the shards that can be read.
  [[nodiscard]] bool has_any(const std::function<bool(const StoredTensor&)>& test) const;

  // Refuses if at() would for any tensor.
  void require_all_tensors() const;

  // The index, if it counts, and the shards.
  [[nodiscard]] const std::vector<std::shared_ptr<const SourceFile>>& files() const {
    return files_;
  }

  // From now on the store shows these views of its tensors in their place.
  void show_instead(std::map<std::string, StoredTensor> views);

 private:
  struct Entry {
    StoredTensor tensor;
    std::string unreadable_shard;  // In place of the tensor.
    // Its copies in other shards, until they have been found equal.
    mutable std::vector<StoredTensor> copies;
  };

  void open_shards(const std::set<std::string>& names);
  void add(SafetensorsFile shard);

  Path folder_;
  std::map<std::string, Entry> entries_;
  std::map<std::string, std::string> error_of_shard_;
  std::vector<std::shared_ptr<const SourceFile>> files_;
  mutable std::mutex copies_mutex_;
};

}  // namespace moeq
