// What a checkpoint's folder has beside its config and weights. An output gets uploaded, and a
// source is often a training folder with logs, data and secrets. So only what is known comes along.
#pragma once

#include <set>
#include <string>

#include "io/json.hpp"

namespace moeq {

// Paths within the source.
struct SideFiles {
  // `used` are the files that the checkpoint is read from, which are in no list.
  SideFiles(const Path& source, const Json& config, const std::set<std::string>& used);

  // Links become files.
  void copy_to(const Path& target) const;

  Path source;
  std::set<std::string> of_model;   // The tokenizer, templates, settings and code.
  std::set<std::string> documents;  // The model card and the licence, on which no weight depends.
  std::set<std::string> left_behind;
};

}  // namespace moeq
