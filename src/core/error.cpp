#include "core/error.hpp"

#include <algorithm>
#include <array>
#include <bit>

namespace moeq {
namespace {

// The length of the UTF-8 character that starts the text. Zero for a control character or other
// bytes.
std::size_t printable_length(std::string_view text) {
  const auto byte = [&](std::size_t i) { return static_cast<unsigned char>(text[i]); };
  const auto length = static_cast<std::size_t>(std::countl_one(byte(0)));
  if (length == 0) return byte(0) >= 0x20 && byte(0) != 0x7F ? 1 : 0;
  if (length == 1 || length > std::min<std::size_t>(4, text.size())) return 0;
  std::uint32_t code = byte(0) & (0x7F >> length);
  for (std::size_t i = 1; i < length; ++i) {
    if (byte(i) >> 6 != 2) return 0;
    code = (code << 6) | (byte(i) & 0x3F);
  }
  // U+0080 to U+009F are control characters too.
  constexpr std::array<std::uint32_t, 3> kLeast = {0xA0, 0x800, 0x10000};
  const bool is_surrogate = code >> 11 == 0xD800 >> 11;
  return code >= kLeast[length - 2] && code <= 0x10FFFF && !is_surrogate ? length : 0;
}

}  // namespace

std::string printable(std::string text) {
  for (std::size_t i = 0; i < text.size();) {
    const std::size_t length = printable_length(std::string_view(text).substr(i));
    if (length == 0) text[i] = '?';
    i += std::max<std::size_t>(length, 1);
  }
  return text;
}

}  // namespace moeq
