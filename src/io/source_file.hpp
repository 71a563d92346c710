#pragma once

#include <memory>

#include "io/file.hpp"

namespace moeq {

// A file as it was when it was opened. A read fails if it has changed since, so that nothing is
// ever made of two versions. Only the few that were opened last hold a descriptor: a checkpoint may
// have more shards than a process has of those.
class SourceFile {
 public:
  explicit SourceFile(Path path);
  SourceFile(const SourceFile&) = delete;
  SourceFile& operator=(const SourceFile&) = delete;
  ~SourceFile();

  [[nodiscard]] const Path& path() const { return path_; }
  [[nodiscard]] const FileStamp& stamp() const { return stamp_; }
  [[nodiscard]] int64_t size() const { return stamp_.size; }

  // Fills the target from `runs` places that lie `stride` bytes apart. Safe to call from many
  // threads.
  void read(int64_t offset, std::span<std::byte> target, int64_t runs = 1,
            int64_t stride = 0) const;

  // Also refuses if the path now leads to another file.
  void require_unchanged() const { require(FileStamp::of(absolute_path_)); }

 private:
  [[nodiscard]] std::shared_ptr<const File> descriptor() const;
  void require(const FileStamp& found) const;

  Path path_;
  Path absolute_path_;  // The program may change its working folder.
  FileStamp stamp_;
};

}  // namespace moeq
