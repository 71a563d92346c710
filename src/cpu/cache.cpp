#include "cpu/cache.hpp"

#include <atomic>
#include <chrono>
#include <cstring>
#include <span>
#include <thread>

#include "core/error.hpp"

namespace moeq::cpu {
namespace {

struct LoneThread {
  static constexpr int kLanes = 1;

  [[nodiscard]] int64_t largest(int64_t value) const { return value; }
  void sync() const {}
  int add(int* counter) const { return (*counter)++; }
  void post(std::uint32_t* flag, std::uint32_t value) const { std::atomic_ref{* flag} = value; }
  bool await(std::uint32_t* flag, std::uint32_t value) const {
    using Clock = std::chrono::steady_clock;
    const auto end = Clock::now() + std::chrono::seconds(caching::kMostSecondsToWait);
    while (std::atomic_ref(*flag) != value) {
      if (Clock::now() > end) return false;
      std::this_thread::yield();
    }
    return true;
  }
  [[noreturn]] void stop(const char* reason) const { fail(reason); }

  int lane = 0;
};

void run_one(const caching::Fetch& fetch) {
  const caching::State& state = fetch.state;
  for (const caching::Copy& copy : std::span(state.copies, state.status->copies))
    std::memcpy(state.base + copy.to, state.base + copy.from, copy.bytes);
  state.status->is_fetching_ahead = 0;
}

void run_one(const auto& step) {
  caching::Scratch scratch;  // NOLINT(*-member-init)
  step(LoneThread{}, scratch);
}

}  // namespace

void run_step(const caching::Step& step) {
  std::visit([](const auto& chosen) { run_one(chosen); }, step);
}

}  // namespace moeq::cpu
