// Names and messages. Nothing here follows the program's locale, under which a stream could write
// expert 1000 as "1.000", and the lower case of "I" need not be "i".
#pragma once

#include <concepts>
#include <cstdint>
#include <string>
#include <string_view>
#include <type_traits>

namespace moeq {

// With six digits.
std::string real_text(double value);

// With zeros in front, up to `width` digits.
std::string padded(std::uint64_t value, std::size_t width, int base = 10);

// Only ASCII letters change.
std::string lower_case(std::string text);
std::string upper_case(std::string text);

// Empty if it is not set. Read it once: another thread may change the environment.
std::string environment_variable(const char* name);

// Each part is text, a character, a number or an address.
template <class... Parts>
std::string concat(const Parts&... parts) {
  std::string text;
  const auto append = [&text]<class Part>(const Part& part) {
    if constexpr (std::floating_point<Part>) {
      text += real_text(part);
    } else if constexpr (std::integral<Part> && !std::same_as<Part, char>) {
      text += std::to_string(part);
    } else if constexpr (std::same_as<Part, void*> || std::same_as<Part, const void*>) {
      text += "0x" + padded(reinterpret_cast<std::uintptr_t>(part), 1, 16);
    } else {
      static_assert(!std::is_enum_v<Part>, "it would turn into a character");
      text += part;
    }
  };
  (append(parts), ...);
  return text;
}

}  // namespace moeq
