// What has been written into a staged folder, so that an interrupted job can go on. It is a file of
// JSON lines: the job, and then what each round added. Nothing in it is taken on trust, for a crash
// can lose bytes that it lists: a tensor counts as written if its checksum is still the same.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "io/json.hpp"

namespace moeq {

class Journal {
 public:
  // `job` is all that decides the bytes. The shards of the same job stay in the folder, and all
  // else is removed. `warnings` gets those that earlier runs met on their way, and is recorded with
  // every round.
  Journal(const Path& folder, const Json& job, std::set<std::string>& warnings);

  [[nodiscard]] bool replaces_another_job() const { return replaces_another_job_; }
  [[nodiscard]] bool resumes() const { return !earlier_.empty(); }
  [[nodiscard]] bool has_work() const { return resumes() || has_added_; }
  [[nodiscard]] std::optional<std::uint32_t> earlier_checksum(const std::string& tensor) const;

  void add(const std::map<std::string, std::uint32_t>& checksums);

 private:
  void read_rounds(std::string_view text);
  void append(const std::string& line);

  std::set<std::string>& warnings_;
  std::map<std::string, std::uint32_t> earlier_;
  std::unique_ptr<File> file_;
  int64_t end_ = 0;
  bool has_added_ = false;
  bool replaces_another_job_ = false;
};

}  // namespace moeq
