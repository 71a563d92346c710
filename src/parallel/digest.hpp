#pragma once

#include "core/tensor.hpp"

namespace moeq {

// Adds the digest of `bytes`, uint8 [any], to `total`, int64 [1] on the same device. On a GPU this
// is queued on the stream.
void add_digest(const TensorView& bytes, std::uint32_t seed, const TensorView& total, void* stream);

}  // namespace moeq
