// Module names and "re:" patterns, as compressed-tensors spells them.
#pragma once

#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

namespace moeq {

// "re:P" matches a name that starts with a match of Python's regular expression P. Any other text
// is a full name.
class PatternSet {
 public:
  PatternSet() : PatternSet(std::vector<std::string>()) {}
  explicit PatternSet(const std::vector<std::string>& texts);

  // The text that matches: the full name, or else the first pattern in string order. Null if none.
  // Refuses patterns that backtrack too long on this name.
  [[nodiscard]] const std::string* find(const std::string& name) const;
  // The last place of that text among those given.
  [[nodiscard]] std::optional<std::size_t> place_of_match(const std::string& name) const;

  [[nodiscard]] bool has_name(const std::string& name) const;

  [[nodiscard]] std::vector<std::string> unmatched(const std::set<std::string>& names) const;

 private:
  class Matcher;
  std::shared_ptr<const Matcher> matcher_;
};

}  // namespace moeq
