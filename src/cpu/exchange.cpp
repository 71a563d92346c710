#include "cpu/exchange.hpp"

#include <atomic>

#include "core/parallel.hpp"

namespace moeq::cpu {
namespace {

constexpr int64_t kRowsAtOnce = 16;

struct Thread {
  static constexpr int kLanes = 1;

  [[nodiscard]] int64_t largest(int64_t value) const { return value; }
  [[nodiscard]] float sum(float value) const { return value; }
  void sync() const {}
  int64_t count(int64_t* counter) const {
    return std::atomic_ref(*counter).fetch_add(1, std::memory_order_relaxed);
  }

  int lane = 0;
};

template <class Step>
void run_rows(const Step& step) {
  parallel_for_ranges(step.rows(), kRowsAtOnce, [&](int64_t first, int64_t end) {
    for (int64_t row = first; row < end; ++row) step(row, Thread{});
  });
}

}  // namespace

void run_step(const exchange::Step& step) {
  std::visit([](const auto& chosen) { run_rows(chosen); }, step);
}

}  // namespace moeq::cpu
