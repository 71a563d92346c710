#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace moeq {

// CRC-32C (Castagnoli). To continue a checksum, pass it as `previous`.
std::uint32_t crc32c(std::span<const std::byte> bytes, std::uint32_t previous = 0);

// That of two runs of bytes end to end, from the checksum of each.
std::uint32_t crc32c_of_both(std::uint32_t first, std::uint32_t second, std::int64_t second_bytes);

}  // namespace moeq
