#include "core/error.hpp"

namespace moeq {

std::string printable(std::string text) {
  unsigned char previous = 0;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const auto byte = static_cast<unsigned char>(text[i]);
    if (byte < 0x20 || byte == 0x7F) text[i] = '?';
    // U+0080 to U+009F are control characters too.
    if (previous == 0xC2 && byte >= 0x80 && byte <= 0x9F) text[i - 1] = text[i] = '?';
    previous = byte;
  }
  return text;
}

}  // namespace moeq
