// Files by offset. Reads go through pread and not a mapping, so that a checkpoint's size never
// counts as memory, and a file that shrinks gives an error and not a signal.
#pragma once

#include <cstddef>
#include <filesystem>
#include <span>
#include <string>

#include "core/integer.hpp"
#include "moeq/types.hpp"

namespace moeq {

using Path = std::filesystem::path;

// The system refused, as with a full disk. Unlike a bad input, that may be over at the next try.
class FileError : public Error {
 public:
  using Error::Error;
};

[[noreturn]] void fail_with_errno(const Path& path, const char* action);

// Differs once a file has been written to or replaced. The time of the last change of status is the
// one that `cp -p` and `rsync -t` cannot set back.
struct FileStamp {
  static FileStamp of(const Path& path);
  bool operator==(const FileStamp&) const = default;

  int64_t size = 0;
  int64_t modified = 0;  // Nanoseconds.
  int64_t changed = 0;
};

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
  [[nodiscard]] FileStamp stamp() const;
  [[nodiscard]] int64_t size() const { return stamp().size; }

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

// A broken link counts, so that the error of opening it names it.
inline bool is_present(const Path& path) { return exists(symlink_status(path)); }

}  // namespace moeq
