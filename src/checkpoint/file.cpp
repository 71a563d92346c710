#include "checkpoint/file.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>

#include "core/error.hpp"

namespace moeq {
namespace {

[[noreturn]] void fail_with_errno(const Path& path, const char* action) {
  const std::string reason = std::generic_category().message(errno);
  fail(path.string(), ": cannot ", action, ": ", reason);
}

}  // namespace

// O_NONBLOCK keeps a named pipe from hanging the open. It means nothing for a regular file.
File::File(Path path, int flags)
    : path_(std::move(path)),
      descriptor_(::open(path_.c_str(), flags | O_CLOEXEC | O_NONBLOCK, 0666)) {
  if (descriptor_ < 0) fail_with_errno(path_, "open");
}

File File::open(const Path& path) {
  File file(path, O_RDONLY);
  if (!is_regular_file(path)) fail(path.string(), ": found a folder or device, expected a file");
  return file;
}

File File::create(const Path& path) { return {path, O_RDWR | O_CREAT | O_EXCL}; }

File File::reopen(const Path& path) { return {path, O_RDWR | O_CREAT | O_NOFOLLOW}; }

File::File(File&& other) noexcept
    : path_(std::move(other.path_)), descriptor_(std::exchange(other.descriptor_, -1)) {}

File::~File() {
  if (descriptor_ >= 0) ::close(descriptor_);
}

int64_t File::size() const {
  struct stat status{};
  if (::fstat(descriptor_, &status) != 0) fail_with_errno(path_, "read");
  return status.st_size;
}

void File::read(int64_t offset, std::span<std::byte> target) const {
  while (!target.empty()) {
    const ssize_t count = ::pread(descriptor_, target.data(), target.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail_with_errno(path_, "read");
    if (count == 0) {
      fail(path_.string(), ": truncated: found ", size(), " bytes, expected at least ",
           offset + std::ssize(target));
    }
    offset += count;
    target = target.subspan(count);
  }
}

void File::write(int64_t offset, std::span<const std::byte> source) const {
  while (!source.empty()) {
    const ssize_t count = ::pwrite(descriptor_, source.data(), source.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail_with_errno(path_, "write");
    offset += count;
    source = source.subspan(count);
  }
}

// A failure here is left for sync() to report.
void File::start_sync(int64_t offset, int64_t bytes) const {
  ::sync_file_range(descriptor_, offset, bytes, SYNC_FILE_RANGE_WRITE);
}

void File::sync() const {
  if (::fsync(descriptor_) != 0) fail_with_errno(path_, "write");
}

std::string read_text(const Path& path, int64_t max_bytes) {
  const File file = File::open(path);
  if (file.size() > max_bytes) {
    fail(path.string(), ": found ", file.size(), " bytes, expected at most ", max_bytes);
  }
  std::string text(file.size(), '\0');
  file.read(0, std::as_writable_bytes(std::span(text)));
  return text;
}

void write_text(const Path& path, const std::string& text) {
  const File file = File::create(path);
  file.write(0, std::as_bytes(std::span(text)));
  file.sync();
}

StagedFolder::StagedFolder(const Path& target) {
  if (target.empty()) fail("found an empty path, expected the folder to write");
  target_ = weakly_canonical(absolute(target));
  if (!target_.has_filename()) target_ = target_.parent_path();
  if (exists(target_) && !(is_directory(target_) && is_empty(target_))) {
    fail(target.string(), ": already exists; expected a new or empty folder");
  }
  create_directories(target_.parent_path());
  staging_ = target_.parent_path() / concat(".", target_.filename().string(), ".moeq-partial");
  if (::mkdir(staging_.c_str(), 0777) != 0 && errno != EEXIST) fail_with_errno(staging_, "create");

  // The lock ends with its process, so a folder that nobody locks is what an interrupted run left.
  lock_ = ::open(staging_.c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
  if (lock_ < 0) fail_with_errno(staging_, "open");
  if (::flock(lock_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    ::close(lock_);
    fail(target.string(), ": another moeq is writing this folder");
  }
}

StagedFolder::~StagedFolder() {
  std::error_code ignored;
  if (!is_kept_) remove_all(staging_, ignored);
  ::close(lock_);
}

void StagedFolder::commit() {
  ::fsync(lock_);
  if (::rename(staging_.c_str(), target_.c_str()) != 0) fail_with_errno(target_, "create");
  is_kept_ = true;
}

}  // namespace moeq
