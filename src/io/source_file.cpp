#include "io/source_file.hpp"

#include <algorithm>
#include <mutex>
#include <vector>

#include "core/error.hpp"

namespace moeq {
namespace {

// The descriptors that all source files share. A read keeps its own until it is done.
class OpenFiles {
 public:
  // Never destroyed, since static objects may hold source files.
  static OpenFiles& all() {
    static auto* files = new OpenFiles;
    return *files;
  }

  std::shared_ptr<const File> find(const SourceFile* owner) {
    const std::scoped_lock lock(mutex_);
    const auto found = std::ranges::find(entries_, owner, &Entry::owner);
    return found == entries_.end() ? nullptr : found->file;
  }

  std::shared_ptr<const File> add(const SourceFile* owner, File file) {
    const std::scoped_lock lock(mutex_);
    if (entries_.size() == kMost) entries_.erase(entries_.begin());
    entries_.push_back({owner, std::make_shared<const File>(std::move(file))});
    return entries_.back().file;
  }

  void remove(const SourceFile* owner) {
    const std::scoped_lock lock(mutex_);
    std::erase_if(entries_, [&](const Entry& entry) { return entry.owner == owner; });
  }

 private:
  static constexpr std::size_t kMost = 16;

  struct Entry {
    const SourceFile* owner;
    std::shared_ptr<const File> file;
  };

  std::mutex mutex_;
  std::vector<Entry> entries_;
};

}  // namespace

SourceFile::SourceFile(Path path) : path_(std::move(path)), absolute_path_(absolute(path_)) {
  File file = File::open(path_);
  stamp_ = file.stamp();
  OpenFiles::all().add(this, std::move(file));
}

SourceFile::~SourceFile() { OpenFiles::all().remove(this); }

std::shared_ptr<const File> SourceFile::descriptor() const {
  std::shared_ptr<const File> file = OpenFiles::all().find(this);
  return file != nullptr ? file : OpenFiles::all().add(this, File::open(absolute_path_));
}

void SourceFile::require(const FileStamp& found) const {
  if (found != stamp_) {
    fail(path_.string(),
         ": found this file changed since it was opened, expected it to stay as it ",
         "was while it is read");
  }
}

void SourceFile::read(int64_t offset, std::span<std::byte> target, int64_t runs,
                      int64_t stride) const {
  const std::shared_ptr<const File> file = descriptor();
  const int64_t length = std::ssize(target) / runs;
  try {
    for (int64_t run = 0; run < runs; ++run) {
      file->read(offset + (run * stride), target.subspan(run * length, length));
    }
  } catch (const Error&) {
    require(file->stamp());
    throw;
  }
  // Afterwards, since a write stamps the file before its bytes can be seen.
  require(file->stamp());
}

}  // namespace moeq
