// Between Scheme and a config group of compressed-tensors.
#pragma once

#include <string>

#include "core/scheme.hpp"
#include "io/json.hpp"

namespace moeq::compressed_tensors {

inline constexpr const char* kPacked = "pack-quantized";
inline constexpr const char* kMixed = "mixed-precision";

// Without weights, the result is unquantized. Refuses by name what moeq does not apply.
Scheme parse_group(const Json& group);
// Beside FP4 weights, those stay at 16 bits.
bool has_fp4_inputs(const Json& group);

// The group that a preset of the short form stands for.
Json preset_group(const std::string& name);

// Without targets. The library rejects keys that it does not know, so there are no others.
Json group_of(const Scheme& scheme);

// How the library stores the scheme's codes.
std::string format_of(const Scheme& scheme);

}  // namespace moeq::compressed_tensors
