// What has been written into a staged folder, so that an interrupted job can go on. It is a file of
// JSON lines: the job, and then what each round added. Nothing in it is taken on trust, for a crash
// can lose bytes that it lists: a tensor counts as written if its checksum is still the same.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>

#include "checkpoint/json.hpp"
#include "checkpoint/safetensors.hpp"

namespace moeq {

class Journal {
 public:
  // `job` is all that decides the bytes. The shards of the same job stay in the folder, and all
  // else is removed. `warnings` gets those of earlier runs, and is recorded with every round.
  Journal(const Path& folder, const Json& job, std::set<std::string>& warnings);

  [[nodiscard]] bool resumes() const { return !earlier_.empty(); }
  [[nodiscard]] bool has_work() const { return resumes() || has_added_; }
  [[nodiscard]] std::optional<std::uint32_t> earlier_checksum(const std::string& tensor) const;

  void add(std::span<const StoredTensor> tensors);

  // Once all is written.
  void remove() const;

 private:
  void read_rounds(std::string_view text);
  void append(const std::string& line);

  std::set<std::string>& warnings_;
  std::map<std::string, std::uint32_t> earlier_;
  std::unique_ptr<File> file_;
  int64_t end_ = 0;
  bool has_added_ = false;
};

}  // namespace moeq
