#include "core/text.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>

namespace moeq {
namespace {

template <class... Arguments>
std::string digits_of(Arguments... arguments) {
  std::array<char, 64> digits{};
  char* end = std::to_chars(digits.data(), digits.data() + digits.size(), arguments...).ptr;
  return {digits.data(), end};
}

std::string with_alphabet(std::string text, char from, char to) {
  for (char& c : text) {
    if (c >= from && c < from + 26) c = static_cast<char>(c - from + to);
  }
  return text;
}

}  // namespace

std::string real_text(double value) { return digits_of(value, std::chars_format::general, 6); }

std::string padded(std::uint64_t value, std::size_t width, int base) {
  const std::string digits = digits_of(value, base);
  return std::string(width - std::min(width, digits.size()), '0') + digits;
}

std::string environment_variable(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): see the header.
  return value == nullptr ? "" : value;
}

std::string lower_case(std::string text) { return with_alphabet(std::move(text), 'A', 'a'); }

std::string upper_case(std::string text) { return with_alphabet(std::move(text), 'a', 'A'); }

}  // namespace moeq
