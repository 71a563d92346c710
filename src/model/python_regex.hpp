// What a regular expression of Python's `re` says, on names of printable ASCII.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace moeq {

inline constexpr int kMaxLookbehindPaths = 4096;

// The same expression in the Perl syntax of Boost.Regex, with backreferences that also hold inside
// a larger one. Refuses what has no equal there, and what only Perl would read.
std::string in_perl_syntax(std::string_view python);

// The names, if the expression is no more than a list of up to `most` of them: ^(?:a\.b|c\.d)\Z
std::optional<std::vector<std::string>> listed_names(std::string_view python, std::size_t most);

}  // namespace moeq
