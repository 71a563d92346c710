#pragma once

#include "core/tensor.hpp"

namespace moeq {

// Adds the digest of `bytes`, uint8 [any], to `total`, int64 [1] on the same device. On a GPU this
// is queued on the stream.
void add_digest(const TensorView& bytes, std::uint32_t seed, const TensorView& total, void* stream);

// On a GPU, without waiting for it: see cuda/common/digest.hpp.
void assert_equal_digests(const TensorView& digests, void* stream);

}  // namespace moeq
