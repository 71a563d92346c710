// The host's thread of a cache of experts. It polls the mailbox, reads misses from their files, and
// computes the CPU's share. It never calls CUDA, so a waiting kernel cannot hold it up.
#pragma once

#include <thread>

#include "cpu/kernels.hpp"
#include "moe/host_experts.hpp"
#include "routing/cache_state.hpp"

namespace moeq {

class HostService {
 public:
  // Without `bus_nanoseconds_per_byte`, the CPU claims to be faster than any bus.
  HostService(const HostExperts& experts, std::optional<double> bus_nanoseconds_per_byte);

  // Enters the mailbox, as the device sees it. Returns the status that the cache starts with.
  caching::Status connect(caching::State& state) const;

 private:
  void serve(const std::stop_token& stop);
  void stage(int layer) const;
  void compute(int layer, int tokens, int top_k);
  void attempt(const std::function<void()>& work);

  const HostExperts& experts_;
  std::optional<double> bus_nanoseconds_per_byte_;
  float cpu_over_bus_;
  cpu::Kernels kernels_ = cpu::best_kernels();
  int64_t values_ = 0;  // Of x, and of y.
  cuda::Pinned memory_;
  caching::Mailbox* mailbox_ = nullptr;
  std::jthread thread_;
};

}  // namespace moeq
