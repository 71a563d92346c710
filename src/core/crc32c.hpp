#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace moeq {

// CRC-32C (Castagnoli). To continue a checksum, pass it as `previous`.
std::uint32_t crc32c(std::span<const std::byte> bytes, std::uint32_t previous = 0);

}  // namespace moeq
