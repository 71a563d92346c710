#include "core/parallel.hpp"

#include <algorithm>
#include <atomic>
#include <exception>
#include <mutex>

#include "core/crew.hpp"

// GCC's omp.h is not one that the linter can read.
extern "C" int omp_get_max_threads();
extern "C" int omp_in_parallel();

namespace moeq {

int thread_count() {
  if (const Crew* crew = Crew::of_this_thread()) return crew->size();
  return omp_in_parallel() != 0 ? 1 : omp_get_max_threads();
}

void parallel_for(int64_t count, const std::function<void(int64_t)>& body) {
  if (count == 0) return;
  if (count == 1) {
    body(0);
    return;
  }
  std::atomic<int64_t> first_failure = count;
  std::exception_ptr error;
  std::mutex mutex;
  const auto attempt = [&](int64_t i) {
    if (i > first_failure.load(std::memory_order_relaxed)) return;
    try {
      body(i);
    } catch (...) {
      const std::scoped_lock lock(mutex);
      if (i < first_failure) {
        first_failure = i;
        error = std::current_exception();
      }
    }
  };
  if (Crew* crew = Crew::of_this_thread()) {
    crew->for_each(count, attempt);
  } else {
#pragma omp parallel for schedule(dynamic) default(shared)
    for (int64_t i = 0; i < count; ++i) attempt(i);
  }
  if (error) std::rethrow_exception(error);
}

void parallel_for_ranges(int64_t count, int64_t step,
                         const std::function<void(int64_t, int64_t)>& body) {
  parallel_for(ceil_div(count, step),
               [&](int64_t index) { body(index * step, std::min(count, (index + 1) * step)); });
}

}  // namespace moeq
