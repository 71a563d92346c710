// Layers whose experts lie on the host, with those in use in one cache on the device.
#pragma once

#include <deque>

#include "cuda/runtime/streams.hpp"
#include "moe/host_service.hpp"
#include "moe/layer.hpp"
#include "parallel/cache_rooms.hpp"
#include "routing/cache_steps.hpp"

namespace moeq {

// What becomes of the experts that a call of a few tokens misses.
enum class Misses : std::uint8_t {
  Fetched,  // Results are those of resident layers, bit for bit.
  Shared,   // The CPU computes some while the others are fetched.
  OnCpu,    // The CPU computes all. This is a fixed split, which benchmarks compare with.
};

// Calls must not overlap on the device: they share a stream, or their streams wait for each other.
// One that does stops the device.
class ExpertCache {
 public:
  // Takes at most so many bytes of the device for blocks, and fills them.
  ExpertCache(std::shared_ptr<const HostExperts> host, int64_t bytes, Misses misses);
  ExpertCache(const ExpertCache&) = delete;
  ExpertCache& operator=(const ExpertCache&) = delete;
  ~ExpertCache();

  [[nodiscard]] const Layer& layer(int index) const { return layers_.at(index); }
  // Sets the blocks and the addresses, for that layer's `check`.
  void lend_weights(int index, CallArguments& arguments) const;
  // As Layer::run.
  void run(int index, Batch batch, const CallArguments& arguments);

  // Waits for the device.
  [[nodiscard]] caching::Counts counts() const;

 private:
  template <class T>
  T* to_device(const std::vector<T>& values);
  // Returns the nanoseconds that a byte took.
  double fill(const CacheRooms& rooms);
  [[nodiscard]] caching::Plan plan_for(int index, const Batch& batch) const;
  void queue(const caching::Step& step, void* stream) const;

  std::shared_ptr<const HostExperts> host_;
  Device device_;
  Misses misses_;
  std::deque<Layer> layers_;
  std::vector<int> first_experts_;
  std::vector<Buffer> memory_;
  caching::State state_;
  std::optional<cuda::SideStream> side_stream_;
  std::optional<HostService> service_;
  std::mutex mutex_;
};

}  // namespace moeq
