#pragma once

#include "routing/digest.hpp"

namespace moeq::cuda {

// Queues one kernel, which adds the digest to `total`.
void add_digest(const exchange::Digest& digest, std::uint64_t* total, int device, void* stream);

// Queues one kernel, which fails an assertion unless all the digests are equal. In a CUDA graph,
// that also ends the process soon after.
void assert_equal_digests(const int64_t* digests, int count, int device, void* stream);

}  // namespace moeq::cuda
