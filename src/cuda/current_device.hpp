#pragma once

#include "cuda/kernels.hpp"

namespace moeq::cuda {

// Makes a GPU the thread's current one for a while.
class CurrentDevice {
 public:
  explicit CurrentDevice(int device) : device_(device) {
    check(cudaGetDevice(&previous_), "finding the current GPU");
    if (device_ != previous_) check(cudaSetDevice(device_), "selecting a GPU");
  }
  CurrentDevice(const CurrentDevice&) = delete;
  CurrentDevice& operator=(const CurrentDevice&) = delete;
  ~CurrentDevice() {
    if (device_ != previous_) cudaSetDevice(previous_);
  }

 private:
  int device_;
  int previous_ = 0;
};

}  // namespace moeq::cuda
