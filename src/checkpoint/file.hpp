// Files by offset. Reads go through pread and not a mapping, so that a checkpoint's size never
// counts as memory, and a file that shrinks gives an error and not a signal.
#pragma once

#include <cstddef>
#include <filesystem>
#include <span>
#include <string>

#include "core/integer.hpp"

namespace moeq {

using Path = std::filesystem::path;

class File {
 public:
  static File open(const Path& path);
  static File create(const Path& path);
  // For writing, with whatever it holds already.
  static File reopen(const Path& path);

  File(File&& other) noexcept;
  File& operator=(File&&) = delete;
  ~File();

  [[nodiscard]] const Path& path() const { return path_; }
  [[nodiscard]] int64_t size() const;

  // Both are safe to call from many threads.
  void read(int64_t offset, std::span<std::byte> target) const;
  void write(int64_t offset, std::span<const std::byte> source) const;

  // Lets the disk begin on these bytes, so that sync() has less to wait for.
  void start_sync(int64_t offset, int64_t bytes) const;
  // Returns once the contents are on the disk.
  void sync() const;

 private:
  File(Path path, int flags);

  Path path_;
  int descriptor_;
};

std::string read_text(const Path& path, int64_t max_bytes);
void write_text(const Path& path, const std::string& text);

// A folder that gets its name only when it is complete. Until then it lies beside the target under
// a hidden name, with whatever an earlier run left there.
class StagedFolder {
 public:
  // Refuses a target that exists, unless it is an empty folder.
  explicit StagedFolder(const Path& target);
  StagedFolder(const StagedFolder&) = delete;
  StagedFolder& operator=(const StagedFolder&) = delete;
  ~StagedFolder();

  [[nodiscard]] const Path& path() const { return staging_; }
  // Otherwise it is removed, unless it is committed.
  void keep() { is_kept_ = true; }
  void commit();

 private:
  Path target_;
  Path staging_;
  int lock_ = -1;
  bool is_kept_ = false;
};

}  // namespace moeq
