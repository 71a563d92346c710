// Stands in for digest.cu in a build without nvcc, where describe_gpu refuses.
#include "cuda/device.hpp"
#include "cuda/digest.hpp"

namespace moeq::cuda {

void add_digest(const exchange::Digest& /*digest*/, std::uint64_t* /*total*/, int device,
                void* /*stream*/) {
  describe_gpu(device);
}

}  // namespace moeq::cuda
