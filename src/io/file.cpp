#include "io/file.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>

#include "core/error.hpp"

namespace moeq {
namespace {

FileStamp stamp_of(const struct stat& status) {
  const auto nanoseconds = [](const timespec& time) {
    // Unsigned, since a file may claim a date past 2262.
    return static_cast<int64_t>((std::uint64_t(time.tv_sec) * 1'000'000'000) + time.tv_nsec);
  };
  return {status.st_size, nanoseconds(status.st_mtim), nanoseconds(status.st_ctim)};
}

}  // namespace

void fail_with_errno(const Path& path, const char* action) {
  const std::string reason = std::generic_category().message(errno);
  throw FileError(printable(concat(path.string(), ": cannot ", action, ": ", reason)));
}

FileStamp FileStamp::of(const Path& path) {
  struct stat status{};
  if (::stat(path.c_str(), &status) != 0) fail_with_errno(path, "read");
  return stamp_of(status);
}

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

FileStamp File::stamp() const {
  struct stat status{};
  if (::fstat(descriptor_, &status) != 0) fail_with_errno(path_, "read");
  return stamp_of(status);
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

}  // namespace moeq
