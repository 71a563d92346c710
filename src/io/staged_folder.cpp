#include "io/staged_folder.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <vector>

#include "core/error.hpp"

namespace moeq {
namespace {

constexpr const char* kStagingName = ".moeq-partial";
// In the staging folder. It has an empty file for each that is being moved up.
constexpr const char* kMovingName = ".moving";

std::vector<std::string> names_in(const Path& folder) {
  std::vector<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    names.push_back(entry.path().filename());
  }
  std::ranges::sort(names);
  return names;
}

void move(const Path& from, const Path& to) {
  if (::rename(from.c_str(), to.c_str()) != 0) fail_with_errno(to, "create");
}

[[noreturn]] void refuse_target(const Path& target, const std::string& detail = "") {
  fail(target.string(), ": already exists", detail, "; expected a new or empty folder");
}

}  // namespace

StagedFolder::StagedFolder(const Path& target) {
  if (target.empty()) fail("found an empty path, expected the folder to write");
  target_ = weakly_canonical(absolute(target));
  if (!target_.has_filename()) target_ = target_.parent_path();
  const bool is_new = !is_present(target_);
  if (!is_new && !is_directory(target_)) refuse_target(target);
  const Path inside = target_ / kStagingName;
  if (!is_new && !is_present(inside / kMovingName)) require_empty_target(target);

  const Path beside =
      target_.parent_path() / concat(".", target_.filename().string(), kStagingName);
  staging_ = is_new || (is_present(beside) && !is_present(inside)) ? beside : inside;
  create_directories(target_.parent_path());
  try {
    lock(target);
    if (is_new) return;
    // The target was made after a run that began without it. Its work cannot follow to another
    // disk.
    if (staging_ == beside) {
      staging_ = inside;
      if (::rename(beside.c_str(), inside.c_str()) != 0) lock(target);
    }
    take_files_back();
    require_empty_target(target);
  } catch (...) {
    ::close(lock_);
    throw;
  }
}

StagedFolder::~StagedFolder() {
  std::error_code ignored;
  if (!is_kept_) remove_all(staging_, ignored);
  ::close(lock_);
}

void StagedFolder::require_usable(const Path& target) try {
  StagedFolder staged(target);
  staged.keep();
  staged.keep(!is_empty(staged.path()));
} catch (const std::filesystem::filesystem_error& error) {
  fail(error.path1().string(), ": ", error.code().message());
}

// The lock ends with its process, so a folder that nobody locks is what an interrupted run left.
void StagedFolder::lock(const Path& shown_target) {
  if (::mkdir(staging_.c_str(), 0777) != 0 && errno != EEXIST) fail_with_errno(staging_, "create");
  if (lock_ >= 0) ::close(lock_);
  lock_ = ::open(staging_.c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
  if (lock_ < 0) fail_with_errno(staging_, "open");
  if (::flock(lock_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    fail(shown_target.string(), ": another moeq is writing this folder");
  }
}

// A fresh volume has a lost+found.
void StagedFolder::require_empty_target(const Path& shown_target) const {
  for (const std::string& name : names_in(target_)) {
    if (name != kStagingName && name != "lost+found") refuse_target(shown_target, " with " + name);
  }
}

void StagedFolder::take_files_back() const {
  const Path moving = staging_ / kMovingName;
  if (!is_directory(moving)) return;
  for (const std::string& name : names_in(moving)) {
    if (is_present(target_ / name) && !is_present(staging_ / name)) {
      move(target_ / name, staging_ / name);
    }
  }
  remove_all(moving);
}

void StagedFolder::move_files_up(const std::string& last) const {
  std::vector<std::string> names = names_in(staging_);
  std::erase_if(names, [](const std::string& name) { return name.starts_with('.'); });
  std::ranges::stable_partition(names, [&](const std::string& name) { return name != last; });
  create_directory(staging_ / kMovingName);
  for (const std::string& name : names) {
    if (is_present(target_ / name)) refuse_target(target_, " with " + name);
    File::create(staging_ / kMovingName / name);
  }
  for (const std::string& name : names) move(staging_ / name, target_ / name);
}

void StagedFolder::commit(const std::string& last) {
  is_kept_ = true;
  ::fsync(lock_);
  if (is_directory(target_)) {
    if (staging_.parent_path() != target_) require_empty_target(target_);
    move_files_up(last);
    is_kept_ = false;
    return;
  }
  move(staging_, target_);
  for (const std::string& name : names_in(target_)) {
    if (name.starts_with('.')) remove_all(target_ / name);
  }
}

}  // namespace moeq
