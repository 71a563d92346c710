#include "checkpoint/tensor_store.hpp"

#include <set>

#include "checkpoint/json.hpp"
#include "core/error.hpp"

namespace moeq {
namespace {

void require_few_tensors(std::size_t count) {
  if (count > kMaxTensors) fail("found ", count, " tensors, expected at most ", kMaxTensors);
}

}  // namespace

TensorStore::TensorStore(Path folder) : folder_(std::move(folder)) {
  const Path index = folder_ / kIndexFile;
  // A broken link counts as present, so that the error names it.
  const auto present = [](const Path& path) { return exists(symlink_status(path)); };
  // With both there, transformers takes the single file, and so must we.
  if (present(folder_ / kSingleFile)) {
    for (const auto& [name, tensor] : shard(kSingleFile)) shard_of_.emplace(name, kSingleFile);
    return;
  }
  if (!present(index)) {
    fail(folder_.string(), ": found no weights, expected ", kSingleFile, " or ", kIndexFile);
  }
  const Json json = read_json_object(index);
  in_context(index.string(), [&] {
    const Json& weight_map = object_at(json, "weight_map");
    require_few_tensors(weight_map.size());
    for (const auto& item : weight_map.items()) {
      check_tensor_name(item.key());
      const std::string file = string_at(weight_map, item.key());
      if (file.empty() || file.find_first_of(std::string("/\\\0", 3)) != std::string::npos) {
        fail(item.key(), ": found the path ", excerpt(file), ", expected a file in this folder");
      }
      shard_of_.emplace(item.key(), file);
    }
  });
}

std::vector<std::string> TensorStore::names_starting_with(const std::string& prefix) const {
  std::vector<std::string> names;
  for (auto entry = shard_of_.lower_bound(prefix);
       entry != shard_of_.end() && entry->first.starts_with(prefix); ++entry) {
    names.push_back(entry->first);
  }
  return names;
}

const StoredTensor& TensorStore::at(const std::string& name) const {
  const auto entry = shard_of_.find(name);
  if (entry == shard_of_.end()) fail(folder_.string(), ": the tensor ", name, " is missing");
  const auto& tensors = shard(entry->second);
  const auto tensor = tensors.find(name);
  if (tensor == tensors.end()) {
    fail((folder_ / entry->second).string(), ": the tensor ", name,
         " is missing, though the index puts it here");
  }
  return tensor->second;
}

void TensorStore::show_instead(std::map<std::string, StoredTensor> views) {
  require_complete_index();
  shard_of_.clear();
  for (const auto& [name, view] : views) shard_of_.emplace(name, "views");
  shards_ = {{"views", std::move(views)}};
  shows_views_ = true;
}

void TensorStore::require_complete_index() const {
  if (shows_views_) return;
  std::set<std::string> files;
  for (const auto& [name, file] : shard_of_) files.insert(at(name).file->path().filename());
  for (const std::string& file : files) {
    for (const auto& [name, tensor] : shard(file)) {
      if (!contains(name) || shard_of_.at(name) != file) {
        fail(tensor.where(), ": found in this shard, but ", kIndexFile, " does not put it here");
      }
    }
  }
}

const std::map<std::string, StoredTensor>& TensorStore::shard(const std::string& name) const {
  const std::scoped_lock lock(mutex_);
  if (!shards_.contains(name)) {
    auto tensors = read_safetensors(folder_ / name);
    in_context(concat(folder_.string(), ": in the shards up to ", name),
               [&] { require_few_tensors(opened_tensors_ + tensors.size()); });
    opened_tensors_ += tensors.size();
    shards_.emplace(name, std::move(tensors));
  }
  return shards_.at(name);
}

}  // namespace moeq
