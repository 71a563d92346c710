#pragma once

#include <memory>

namespace moeq::cuda {

bool is_being_captured(int device, void* stream);

// Returns once the device has done all that was queued on any stream.
void wait_for(int device);

// For work that runs beside a caller's stream.
class SideStream {
 public:
  explicit SideStream(int device);

  // The stream, on which new work starts after all that `caller` has queued so far.
  [[nodiscard]] void* after(int device, void* caller) const;

 private:
  std::shared_ptr<void> stream_;
  std::shared_ptr<void> event_;
};

}  // namespace moeq::cuda
