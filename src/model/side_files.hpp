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

  // The text of the source's model card. Empty if it has none.
  [[nodiscard]] std::string card() const;

  // Links become files. Unless `new_card` is empty it becomes README.md. The card of the first
  // source, which may be all that states its terms, then stays as README_SOURCE.md.
  void copy_to(const Path& target, const std::string& new_card) const;

  Path source;
  std::set<std::string> of_model;   // The tokenizer, templates, settings and code.
  std::set<std::string> documents;  // The model card and the licence, on which no weight depends.
  std::set<std::string> left_behind;
};

}  // namespace moeq
