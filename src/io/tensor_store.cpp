#include "io/tensor_store.hpp"

#include <algorithm>
#include <atomic>
#include <ranges>

#include "core/error.hpp"
#include "core/parallel.hpp"
#include "io/json.hpp"

namespace moeq {
namespace {

void require_few_tensors(std::size_t count) {
  if (count > kMaxTensors) fail("found ", count, " tensors, expected at most ", kMaxTensors);
}

// The shard of each tensor.
Json parse_weight_map(const std::string& text) {
  // Merged indexes repeat names, and Python keeps the last.
  Json index = parse_json_object(text, RepeatedKeys::KeepLast);
  const Json& weight_map = object_at(index, "weight_map");
  require_few_tensors(weight_map.size());
  for (const auto& item : weight_map.items()) {
    check_tensor_name(item.key());
    const std::string file = string_at(weight_map, item.key());
    if (file.empty() || file.find_first_of(std::string("/\\\0", 3)) != std::string::npos) {
      fail(item.key(), ": found the path ", excerpt(file), ", expected a file in this folder");
    }
  }
  return std::move(index["weight_map"]);
}

}  // namespace

TensorStore::TensorStore(Path folder) : folder_(std::move(folder)) {
  // With both there, transformers takes the single file, and so must we.
  if (is_present(folder_ / kSingleFile)) {
    add(read_safetensors(folder_ / kSingleFile));
    return;
  }
  const Path index = folder_ / kIndexFile;
  if (!is_present(index)) {
    fail(folder_.string(), ": found no weights, expected ", kSingleFile, " or ", kIndexFile);
  }
  files_.push_back(std::make_shared<const SourceFile>(index));
  const std::string text = read_text(index, kMaxJsonBytes);
  const Json weight_map = in_context(index.string(), [&] { return parse_weight_map(text); });
  open_shards({weight_map.begin(), weight_map.end()});
  for (const auto& item : weight_map.items()) {
    const auto& shard = item.value().get_ref<const std::string&>();
    if (error_of_shard_.contains(shard)) entries_[item.key()].unreadable_shard = shard;
  }
}

void TensorStore::open_shards(const std::set<std::string>& names) {
  const std::vector<std::string> listed(names.begin(), names.end());
  std::vector<SafetensorsFile> shards(listed.size());
  std::vector<std::string> errors(listed.size());
  std::atomic<std::size_t> tensors = 0;
  parallel_for(std::ssize(listed), [&](int64_t i) {
    try {
      shards[i] = read_safetensors(folder_ / listed[i]);
    } catch (const Error& error) {
      errors[i] = error.what();
    }
    in_context(folder_.string(), [&] { require_few_tensors(tensors += shards[i].tensors.size()); });
  });
  for (std::size_t i = 0; i < listed.size(); ++i) {
    if (errors[i].empty()) {
      add(std::move(shards[i]));
    } else {
      error_of_shard_[listed[i]] = errors[i];
    }
  }
}

void TensorStore::add(SafetensorsFile shard) {
  files_.push_back(shard.file);
  for (auto& [name, tensor] : shard.tensors) {
    Entry& entry = entries_.try_emplace(entries_.end(), name)->second;
    if (entry.tensor.file == nullptr) {
      entry.tensor = std::move(tensor);
    } else {
      entry.copies.push_back(std::move(tensor));
    }
  }
}

void TensorStore::adopt_other_files(const NameTest& belongs) {
  std::set<Path> others;
  for (const auto& entry : std::filesystem::directory_iterator(folder_)) {
    if (entry.path().extension() == ".safetensors") others.insert(entry.path());
  }
  for (const auto& file : files_) others.erase(file->path());
  for (const Path& path : others) {
    SafetensorsFile other;
    try {
      other = read_safetensors(path);
    } catch (const Error&) {
      // It is not known to be a part of the checkpoint, and a writer lists it as left behind.
      continue;
    }
    const auto is_wanted = [&](const std::string& name) {
      return belongs(name) && !contains(name);
    };
    if (!other.tensors.empty() && std::ranges::all_of(std::views::keys(other.tensors), is_wanted)) {
      add(std::move(other));
    }
  }
}

void TensorStore::forget_absent_shards(const NameTest& is_optional) {
  if (error_of_shard_.empty()) return;
  std::set<std::string> absent;
  for (const auto& [shard, error] : error_of_shard_) {
    if (!is_present(folder_ / shard)) absent.insert(shard);
  }
  for (const auto& [name, entry] : entries_) {
    if (!is_optional(name)) absent.erase(entry.unreadable_shard);
  }
  std::erase_if(entries_,
                [&](const auto& item) { return absent.contains(item.second.unreadable_shard); });
}

std::vector<std::string> TensorStore::names_starting_with(const std::string& prefix) const {
  std::vector<std::string> names;
  for (auto entry = entries_.lower_bound(prefix);
       entry != entries_.end() && entry->first.starts_with(prefix); ++entry) {
    names.push_back(entry->first);
  }
  return names;
}

const StoredTensor& TensorStore::at(const std::string& name) const {
  const auto found = entries_.find(name);
  if (found == entries_.end()) fail(folder_.string(), ": the tensor ", name, " is missing");
  const Entry& entry = found->second;
  if (!entry.unreadable_shard.empty()) fail(error_of_shard_.at(entry.unreadable_shard));
  // Some programs take the copy that the index names, and others the last that they read.
  const std::scoped_lock lock(copies_mutex_);
  for (; !entry.copies.empty(); entry.copies.pop_back()) {
    if (!are_equal(entry.tensor, entry.copies.back())) {
      fail(entry.tensor.where(), ": found other values under this name in ",
           entry.copies.back().file->path().filename().string(), ", expected one version of it");
    }
  }
  return entry.tensor;
}

bool TensorStore::has_any(const std::function<bool(const StoredTensor&)>& test) const {
  return std::ranges::any_of(std::views::values(entries_), [&](const Entry& entry) {
    return entry.tensor.file != nullptr && test(entry.tensor);
  });
}

void TensorStore::require_all_tensors() const {
  for (const auto& [name, entry] : entries_) static_cast<void>(at(name));
}

void TensorStore::show_instead(std::map<std::string, StoredTensor> views) {
  require_all_tensors();
  entries_.clear();
  for (auto& [name, view] : views) entries_[name].tensor = std::move(view);
}

}  // namespace moeq
