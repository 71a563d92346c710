#include "cuda/runtime/pinned.hpp"

#include "cuda/runtime/current_device.hpp"
#include "cuda/runtime/launch.hpp"

namespace moeq::cuda {

std::optional<Pinned> pin(int device, const Buffer& pages, int64_t bytes) {
  const CurrentDevice current(device);
  if (cudaHostRegister(pages.get(), bytes, cudaHostRegisterMapped) != cudaSuccess) {
    cudaGetLastError();
    return std::nullopt;
  }
  const Buffer pinned(pages.get(), [device, pages](std::byte* memory) {
    release_on(device, [&] { cudaHostUnregister(memory); });
  });
  void* on_device = nullptr;
  check(cudaHostGetDevicePointer(&on_device, pinned.get(), 0), "pinning memory");
  return Pinned{pinned, static_cast<std::byte*>(on_device)};
}

}  // namespace moeq::cuda
