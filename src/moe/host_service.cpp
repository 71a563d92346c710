#include "moe/host_service.hpp"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <set>

#include "core/crew.hpp"
#include "core/error.hpp"
#include "core/parallel.hpp"
#include "core/tensor.hpp"
#include "cpu/layer.hpp"

namespace moeq {
namespace {

using ServiceClock = std::chrono::steady_clock;

// While requests keep coming it spins. Afterwards it sleeps for a small part of the pause so far.
void wait_a_little(ServiceClock::duration pause) {
  using std::chrono::milliseconds;
  if (pause < milliseconds(50)) return std::this_thread::yield();
  std::this_thread::sleep_for(std::min<ServiceClock::duration>(pause / 256, milliseconds(2)));
}

}  // namespace

HostService::HostService(const HostExperts& experts, std::optional<double> bus_nanoseconds_per_byte)
    : experts_(experts),
      bus_nanoseconds_per_byte_(bus_nanoseconds_per_byte),
      cpu_over_bus_(bus_nanoseconds_per_byte ? 1 : 0) {
  for (const LayerLayout& layout : experts.layouts())
    values_ = std::max(values_, caching::kMaxSharedTokens * layout.inputs());
  const int64_t bytes = sizeof(caching::Mailbox) + (2 * values_ * sizeof(float));
  memory_ = memory_shared_with(experts.device(), bytes);
  if (memory_.memory == nullptr)
    fail("found that the system does not pin ", bytes, " more bytes, expected it to");
  mailbox_ = at_byte<caching::Mailbox>(memory_.memory.get(), 0);
  // One core is left to the thread that feeds the GPU.
  thread_ =
      std::jthread([this, threads = std::max(thread_count() - 1, 1)](const std::stop_token& stop) {
        Crew::lead(threads, [&] { serve(stop); });
      });
}

caching::Status HostService::connect(caching::State& state) const {
  state.mailbox = at_byte<caching::Mailbox>(memory_.on_device, 0);
  state.x = at_byte<float>(memory_.on_device, sizeof(caching::Mailbox));
  state.y = state.x + values_;
  return {.cpu_over_bus = cpu_over_bus_};
}

void HostService::serve(const std::stop_token& stop) {
  caching::Mailbox& mailbox = *mailbox_;
  std::uint32_t answered = 0;
  for (auto last = ServiceClock::now(); !stop.stop_requested();) {
    const std::uint32_t request = std::atomic_ref(mailbox.posted);
    if (request == answered) {
      wait_a_little(ServiceClock::now() - last);
      continue;
    }
    // Once it has its answer, the device may write the next request.
    const int layer = mailbox.layer;
    const int tokens = mailbox.tokens;
    if (experts_.is_staged()) {
      attempt([&] { stage(layer); });
      std::atomic_ref(mailbox.staged) = request;
    }
    if (tokens > 0) {
      attempt([&] { compute(layer, tokens, mailbox.top_k); });
      mailbox.cpu_over_bus = cpu_over_bus_;
      std::atomic_ref(mailbox.computed) = request;
    }
    answered = request;
    last = ServiceClock::now();
  }
}

// No caller waits for this thread, and the device can only say that something failed.
void HostService::attempt(const std::function<void()>& work) {
  try {
    work();
  } catch (const std::exception& error) {
    std::fputs(concat("moeq: error: ", printable(error.what()), "\n").c_str(), stderr);
    mailbox_->has_failed = true;
  }
}

void HostService::stage(int layer) const {
  std::vector<int> missing;
  for (int expert = 0; expert < experts_.layouts()[layer].experts(); ++expert) {
    if (mailbox_->is_missing[expert]) missing.push_back(expert);
  }
  experts_.stage(layer, missing);
}

void HostService::compute(int layer, int tokens, int top_k) {
  const auto start = ServiceClock::now();
  const LayerLayout& layout = experts_.layouts()[layer];
  auto* x = at_byte<float>(mailbox_, sizeof(caching::Mailbox));
  const Batch batch{.tokens = tokens,
                    .top_k = top_k,
                    .dtype = DType::Float32,
                    .x = x,
                    .y = x + values_,
                    .ids = mailbox_->ids,
                    .weights = mailbox_->weights};
  cpu::run_layer(layout, AddressTable::as_loaded(layout, experts_.blocks(layer).data()), batch,
                 kernels_);
  if (!bus_nanoseconds_per_byte_) return;

  double bus_nanoseconds = 0;
  for (const int expert : std::set(mailbox_->ids, mailbox_->ids + batch.choices())) {
    if (expert >= 0)
      bus_nanoseconds +=
          static_cast<double>(layout.block(expert).bytes) * *bus_nanoseconds_per_byte_;
  }
  const std::chrono::duration<double, std::nano> taken = ServiceClock::now() - start;
  // A call that had to wake the threads says little about the next.
  const float ratio =
      std::min(static_cast<float>(taken.count() / bus_nanoseconds), 3 * cpu_over_bus_);
  cpu_over_bus_ += (ratio - cpu_over_bus_) / 16;
}

}  // namespace moeq
