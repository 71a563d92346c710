#include "moe/expert_cache.hpp"

#include <chrono>

#include "core/error.hpp"
#include "core/tensor.hpp"
#include "cpu/cache.hpp"
#include "cuda/common/cache.hpp"
#include "cuda/families.hpp"
#include "moe/memory.hpp"

namespace moeq {
namespace {

// In passes through all layers. On Zipf's and on Granite's routing it misses less than shorter ones
// do, and than evicting the least recently used.
constexpr float kHalfLife = 64;

// From so many choices for each expert on, a call is taken to need them all.
constexpr int64_t kChoicesOfLongCall = 64;

}  // namespace

template <class T>
T* ExpertCache::to_device(const std::vector<T>& values) {
  const auto bytes = static_cast<int64_t>(values.size() * sizeof(T));
  std::byte* target = memory_.emplace_back(allocate_on(device_, bytes)).get();
  copy_with(device_, target, values.data(), bytes);
  return at_byte<T>(target, 0);
}

ExpertCache::ExpertCache(std::shared_ptr<const HostExperts> host, int64_t bytes, Misses misses)
    : host_(std::move(host)), device_(host_->device()), misses_(misses) {
  if (device_.is_cuda()) {
    cuda::family_for(device_.cuda_index);
    side_stream_.emplace(device_.cuda_index);
  }
  const CacheRooms rooms(host_->layouts(), bytes);
  state_.base = memory_.emplace_back(allocate_on(device_, rooms.bytes)).get();
  std::vector<ExpertAddress> homes;
  for (const LayerLayout& layout : host_->layouts()) {
    const int64_t start = host_->blocks_on_device(static_cast<int>(layers_.size())) - state_.base;
    first_experts_.push_back(static_cast<int>(homes.size()));
    for (const auto& [offset, kind] : layout.addresses()) homes.push_back({start + offset, kind});
    layers_.emplace_back(layout);
  }
  const double nanoseconds_per_byte = fill(rooms);

  if (misses != Misses::Fetched || host_->is_staged()) {
    service_.emplace(*host_,
                     misses == Misses::OnCpu ? std::nullopt : std::optional(nanoseconds_per_byte));
  }
  state_.status = to_device(std::vector{service_ ? service_->connect(state_) : caching::Status()});
  state_.entries = to_device(rooms.entries);
  state_.homes = to_device(homes);
  state_.rooms = to_device(rooms.rooms);
  state_.copies = to_device(std::vector<caching::Copy>(kMaxExperts));
  state_.table = to_device(std::vector<ExpertAddress>(kMaxExperts));
  state_.own_ids = to_device(std::vector<std::int32_t>(caching::kMaxSharedChoices));
  state_.experts = static_cast<int>(homes.size());
  state_.fading = 1 / (kHalfLife * static_cast<float>(layers_.size()));
}

// Queued kernels may still read the host's memory, or wait for its thread.
ExpertCache::~ExpertCache() {
  try {
    if (device_.is_cuda()) cuda::wait_for(device_.cuda_index);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): then no kernel runs any more
  }
}

double ExpertCache::fill(const CacheRooms& rooms) {
  std::chrono::duration<double, std::nano> taken{};
  for (int index = 0; index < std::ssize(layers_); ++index) {
    const LayerLayout& layout = layers_[index].layout();
    const auto entries = std::span(rooms.entries).subspan(first_experts_[index], layout.experts());
    std::vector<int> residents;
    for (int expert = 0; expert < layout.experts(); ++expert) {
      if (entries[expert].room >= 0) residents.push_back(expert);
    }
    host_->stage(index, residents);
    const auto start = std::chrono::steady_clock::now();
    for (const int expert : residents) {
      const caching::Rooms& own = rooms.rooms[entries[expert].size];
      copy_with(device_, state_.base + own.offset_of(entries[expert].room),
                host_->blocks(index).data() + layout.offset(expert), own.bytes);
    }
    taken += std::chrono::steady_clock::now() - start;
  }
  return taken.count() / static_cast<double>(rooms.bytes);
}

void ExpertCache::lend_weights(int index, CallArguments& arguments) const {
  const LayerLayout& layout = layer(index).layout();
  // The kernels go by the addresses alone, so the size is only for the check.
  arguments.blocks = {state_.base, DType::UInt8, {layout.bytes()}, device_};
  arguments.addresses = {state_.table, DType::Int64, {layout.experts(), 2}, device_};
}

caching::Plan ExpertCache::plan_for(int index, const Batch& batch) const {
  const LayerLayout& layout = layer(index).layout();
  return {.state = state_,
          .batch = batch,
          .layer = index,
          .first = first_experts_[index],
          .experts = layout.experts(),
          .columns = static_cast<int>(layout.inputs()),
          .first_running = first_experts_[index],
          .is_long = batch.choices() >= kChoicesOfLongCall * layout.experts(),
          .is_staged = host_->is_staged()};
}

void ExpertCache::queue(const caching::Step& step, void* stream) const {
  if (device_.is_cuda()) {
    cuda::run_step(step, device_.cuda_index, stream);
  } else {
    cpu::run_step(step);
  }
}

void ExpertCache::run(int index, Batch batch, const CallArguments& arguments) {
  if (batch.tokens == 0) return;
  const std::scoped_lock lock(mutex_);
  void* stream = arguments.stream;
  caching::Plan plan = plan_for(index, batch);
  plan.is_shared = misses_ != Misses::Fetched && !plan.is_long &&
                   batch.tokens <= caching::kMaxSharedTokens &&
                   batch.choices() <= caching::kMaxSharedChoices;
  const bool looks_ahead =
      plan.is_long && index + 1 < std::ssize(layers_) && !plan.is_staged &&
      !(device_.is_cuda() && cuda::is_being_captured(device_.cuda_index, stream));
  queue(plan, stream);
  queue(caching::Fetch{state_}, stream);
  if (looks_ahead) {
    caching::Plan next = plan_for(index + 1, batch);
    next.first_running = plan.first;
    next.is_ahead = true;
    queue(next, stream);
    queue(caching::Fetch{state_, true},
          side_stream_ ? side_stream_->after(device_.cuda_index, stream) : nullptr);
  }
  if (plan.is_shared) {
    batch.ids = state_.own_ids;
    batch.id_type = DType::Int32;
  }
  layer(index).run(batch, arguments);
  queue(caching::Finish{state_, batch.y, batch.dtype, batch.tokens * plan.columns}, stream);
}

caching::Counts ExpertCache::counts() const {
  if (device_.is_cuda()) cuda::wait_for(device_.cuda_index);
  caching::Status status;
  copy_with(device_, &status, state_.status, sizeof(status));
  return status.counts;
}

}  // namespace moeq
