#pragma once

struct CUctx_st;

namespace moeq::cuda {

// Makes a GPU the thread's current one for a while. Every call of the runtime that needs a context
// must be within one, or else the runtime makes a context on GPU 0, of some hundred MB.
//
// It puts back the thread's context and not its device. In a thread that has none, as in OpenMP's,
// the device reads as 0, and selecting that again would make such a context too.
class CurrentDevice {
 public:
  explicit CurrentDevice(int device);
  CurrentDevice(const CurrentDevice&) = delete;
  CurrentDevice& operator=(const CurrentDevice&) = delete;
  ~CurrentDevice();

 private:
  [[maybe_unused]] CUctx_st* previous_ = nullptr;
  [[maybe_unused]] bool has_switched_ = false;
};

}  // namespace moeq::cuda
