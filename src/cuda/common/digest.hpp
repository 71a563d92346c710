#pragma once

#include "routing/digest.hpp"

namespace moeq::cuda {

// Queues one kernel, which adds the digest to `total`.
void add_digest(const exchange::Digest& digest, std::uint64_t* total, int device, void* stream);

}  // namespace moeq::cuda
