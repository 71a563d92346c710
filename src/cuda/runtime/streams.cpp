#include "cuda/runtime/streams.hpp"

#include "cuda/runtime/current_device.hpp"
#include "cuda/runtime/launch.hpp"

namespace moeq::cuda {

bool is_being_captured(int device, void* stream) {
  const CurrentDevice current(device);
  cudaStreamCaptureStatus status{};
  check(cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &status), "asking for a capture");
  return status != cudaStreamCaptureStatusNone;
}

void wait_for(int device) {
  const CurrentDevice current(device);
  check(cudaDeviceSynchronize(), "waiting for the GPU");
}

SideStream::SideStream(int device) {
  const CurrentDevice current(device);
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
  stream_.reset(stream, cudaStreamDestroy);
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "creating an event");
  event_.reset(event, cudaEventDestroy);
}

void* SideStream::after(int device, void* caller) const {
  const CurrentDevice current(device);
  auto* event = static_cast<cudaEvent_t>(event_.get());
  check(cudaEventRecord(event, static_cast<cudaStream_t>(caller)), "ordering streams");
  check(cudaStreamWaitEvent(static_cast<cudaStream_t>(stream_.get()), event), "ordering streams");
  return stream_.get();
}

}  // namespace moeq::cuda
