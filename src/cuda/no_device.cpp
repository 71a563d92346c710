// Stands in for device.cpp and layer.cpp in a build without nvcc.
#include "core/error.hpp"
#include "cuda/device.hpp"

namespace moeq::cuda {
namespace {

[[noreturn]] void refuse() {
  fail("this moeq was built without CUDA; to use a GPU, build it again with nvcc on the PATH");
}

}  // namespace

int device_count() { return 0; }
Gpu describe_gpu(int /*device*/) { refuse(); }
Buffer allocate(int /*device*/, int64_t /*bytes*/) { refuse(); }
void copy(int /*device*/, void* /*target*/, const void* /*source*/, int64_t /*bytes*/) { refuse(); }
void run_layer(const Call& /*call*/, const Plan& /*plan*/) { refuse(); }

}  // namespace moeq::cuda
