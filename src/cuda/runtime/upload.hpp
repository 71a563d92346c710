#pragma once

#include <cstddef>
#include <functional>
#include <mutex>
#include <span>

#include "core/integer.hpp"
#include "cuda/runtime/current_device.hpp"

namespace moeq::cuda {

// Copies to a GPU through a few pinned buffers, so that each is filled while others are under way.
// Pinning is slow, so the buffers are kept for the next upload; uploads to one GPU take turns.
class Upload {
 public:
  using Fill = std::function<void(std::span<std::byte>)>;

  Upload(int device, int threads);
  Upload(const Upload&) = delete;
  Upload& operator=(const Upload&) = delete;
  // Waits, so that no copy outlives its target when a load fails.
  ~Upload();

  // Asks `fill` for the bytes, piece by piece and in order. Many threads may send at once.
  void send(std::byte* target, int64_t bytes, const Fill& fill);

  [[nodiscard]] int device() const;
  // Work that is queued here sees what was sent before.
  [[nodiscard]] void* stream() const;

  // Returns once everything has arrived.
  void finish();

 private:
  class Channel;

  CurrentDevice current_;  // For the thread that makes and ends the upload.
  Channel* channel_ = nullptr;
  std::unique_lock<std::mutex> turn_;
};

}  // namespace moeq::cuda
