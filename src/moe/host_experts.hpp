// Where a cache's experts lie on the host: all in pinned memory, or in their files.
#pragma once

#include <span>
#include <vector>

#include "cuda/runtime/pinned.hpp"
#include "moe/loading.hpp"

namespace moeq {

// Zeros that the device can reach. Empty if the system refuses.
cuda::Pinned memory_shared_with(Device device, int64_t bytes);

class HostExperts {
 public:
  // The caller fills each layer's blocks. Null if the system refuses to pin so much.
  static std::shared_ptr<HostExperts> pinned(std::vector<LayerLayout> layouts, Device device);
  // The layers share one pinned buffer, into which each call's misses are read. They are read and
  // not mapped, so that a file which has changed is an error and never a wrong answer.
  static std::shared_ptr<HostExperts> in_files(std::vector<LayerSource> sources, Device device);

  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] const std::vector<LayerLayout>& layouts() const { return layouts_; }
  [[nodiscard]] bool is_staged() const { return !sources_.empty(); }
  [[nodiscard]] std::span<std::byte> blocks(int layer) const;
  [[nodiscard]] const std::byte* blocks_on_device(int layer) const;

  // Afterwards these experts lie in the layer's blocks.
  void stage(int layer, const std::vector<int>& experts) const;

 private:
  HostExperts(std::vector<LayerLayout> layouts, std::vector<LayerSource> sources, Device device);
  [[nodiscard]] bool allocate();

  Device device_;
  std::vector<LayerLayout> layouts_;
  std::vector<LayerSource> sources_;
  std::vector<int64_t> offsets_;
  int64_t bytes_ = 0;
  cuda::Pinned memory_;
};

}  // namespace moeq
