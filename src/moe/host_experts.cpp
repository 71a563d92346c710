#include "moe/host_experts.hpp"

#include <algorithm>

#include "core/error.hpp"

namespace moeq {

cuda::Pinned memory_shared_with(Device device, int64_t bytes) {
  const Buffer pages = zeroed_pages(bytes);
  if (pages == nullptr) return {};
  if (device.is_cuda()) return cuda::pin(device.cuda_index, pages, bytes).value_or(cuda::Pinned());
  return {pages, pages.get()};
}

HostExperts::HostExperts(std::vector<LayerLayout> layouts, std::vector<LayerSource> sources,
                         Device device)
    : device_(device), layouts_(std::move(layouts)), sources_(std::move(sources)) {
  if (layouts_.empty() || std::ranges::any_of(layouts_, &LayerLayout::is_dense))
    fail("found no layer or a dense one, expected layers of experts");
  for (const LayerLayout& layout : layouts_) {
    offsets_.push_back(is_staged() ? 0 : bytes_);
    bytes_ = std::max(bytes_, offsets_.back() + layout.bytes());
  }
}

bool HostExperts::allocate() {
  memory_ = memory_shared_with(device_, bytes_);
  return memory_.memory != nullptr;
}

std::shared_ptr<HostExperts> HostExperts::pinned(std::vector<LayerLayout> layouts, Device device) {
  HostExperts experts(std::move(layouts), {}, device);
  return experts.allocate() ? std::make_shared<HostExperts>(std::move(experts)) : nullptr;
}

std::shared_ptr<HostExperts> HostExperts::in_files(std::vector<LayerSource> sources,
                                                   Device device) {
  std::vector<LayerLayout> layouts;
  std::ranges::transform(sources, std::back_inserter(layouts), &LayerSource::layout);
  HostExperts experts(std::move(layouts), std::move(sources), device);
  if (!experts.allocate())
    fail("found that the system does not pin ", experts.bytes_,
         " bytes, expected it to hold one layer's experts");
  return std::make_shared<HostExperts>(std::move(experts));
}

std::span<std::byte> HostExperts::blocks(int layer) const {
  return {memory_.memory.get() + offsets_.at(layer),
          static_cast<std::size_t>(layouts_[layer].bytes())};
}

const std::byte* HostExperts::blocks_on_device(int layer) const {
  return memory_.on_device + offsets_.at(layer);
}

void HostExperts::stage(int layer, const std::vector<int>& experts) const {
  if (!is_staged()) return;
  const LayerLayout& layout = layouts_[layer];
  std::vector<int64_t> offsets(experts.size());
  std::ranges::transform(experts, offsets.begin(),
                         [&](int expert) { return layout.offset(expert); });
  sources_[layer].read_experts(experts, offsets,
                               {blocks(layer).data(), DType::UInt8, {layout.bytes()}});
}

}  // namespace moeq
