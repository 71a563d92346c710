#pragma once

#include <span>

#include "core/integer.hpp"

namespace moeq {

// Multiplies each run of `block` values by Sylvester's Hadamard matrix over sqrt(block). That is
// orthogonal, so rotating both a weight row and its input leaves their product as it was, while an
// outlier is spread over the block.
void rotate(std::span<float> values, int block);

// The largest power of two that divides `columns`, up to one scale group of 128.
int default_hadamard_block(int64_t columns);

}  // namespace moeq
