// Module names and "re:" patterns, as compressed-tensors spells them.
#pragma once

#include <functional>
#include <set>
#include <string>
#include <vector>

namespace moeq {

inline constexpr std::size_t kMaxPatternLength = 4096;
inline constexpr std::size_t kMaxPatternsInASet = 1024;
inline constexpr std::size_t kMaxModuleNameLength = 512;

// "re:P" matches a name that starts with a match of P. Any other text is a full name.
class Pattern {
 public:
  explicit Pattern(std::string text);

  [[nodiscard]] const std::string& text() const { return text_; }
  [[nodiscard]] bool is_regex() const { return static_cast<bool>(regex_); }

  // Refuses a pattern that backtracks too long on this name.
  [[nodiscard]] bool matches(const std::string& name) const;

 private:
  std::string text_;
  std::function<bool(const std::string&)> regex_;
};

// Lists of full names can be as long as the model, so those are looked up and not tried in turn.
class PatternSet {
 public:
  PatternSet() = default;
  explicit PatternSet(const std::vector<std::string>& texts);

  // The text that matches: the full name, or else the first pattern in string order. Null if none.
  [[nodiscard]] const std::string* find(const std::string& name) const;

  [[nodiscard]] bool has_name(const std::string& name) const { return names_.contains(name); }

  [[nodiscard]] std::vector<std::string> unmatched(const std::set<std::string>& names) const;

 private:
  std::set<std::string> names_;
  std::vector<Pattern> patterns_;
};

}  // namespace moeq
