#pragma once

#include "io/file.hpp"

namespace moeq {

// A folder whose files reach their target only when all are complete. Until then they lie in a
// hidden folder, with whatever an earlier run left there:
//
//   a new target:       .TARGET.moeq-partial    which is renamed
//   an existing one:    TARGET/.moeq-partial    from which the files are moved up
//
// So an existing target keeps its mode and owner, and may be a mount point or a working folder.
class StagedFolder {
 public:
  // Refuses a target that exists, unless it is an empty folder.
  explicit StagedFolder(const Path& target);
  StagedFolder(const StagedFolder&) = delete;
  StagedFolder& operator=(const StagedFolder&) = delete;
  ~StagedFolder();

  // Refuses a target as the constructor would, and keeps an interrupted run's work.
  static void require_usable(const Path& target);

  [[nodiscard]] const Path& path() const { return staging_; }
  [[nodiscard]] const Path& target() const { return target_; }

  // Otherwise it is removed.
  void keep(bool is_kept = true) { is_kept_ = is_kept; }

  // The file `last` arrives after all others. Hidden files are the writer's own, and are dropped
  // once it has. If this fails, the next StagedFolder of this target has every file again.
  void commit(const std::string& last);

 private:
  void lock(const Path& shown_target);
  void move_files_up(const std::string& last) const;
  void take_files_back() const;
  void require_empty_target(const Path& shown_target) const;

  Path target_;
  Path staging_;
  int lock_ = -1;
  bool is_kept_ = false;
};

}  // namespace moeq
