#include "core/parallel.hpp"

#include <atomic>
#include <exception>
#include <mutex>

namespace moeq {

int thread_count() {
  int count = 0;
#pragma omp parallel reduction(+ : count)
  count += 1;
  return count;
}

void parallel_for(int64_t count, const std::function<void(int64_t)>& body) {
  if (count == 1) {
    body(0);
    return;
  }
  std::atomic<int64_t> first_failure = count;
  std::exception_ptr error;
  std::mutex mutex;
#pragma omp parallel for schedule(dynamic) default(shared)
  for (int64_t i = 0; i < count; ++i) {
    if (i > first_failure.load(std::memory_order_relaxed)) continue;
    try {
      body(i);
    } catch (...) {
      const std::scoped_lock lock(mutex);
      if (i < first_failure) {
        first_failure = i;
        error = std::current_exception();
      }
    }
  }
  if (error) std::rethrow_exception(error);
}

}  // namespace moeq
