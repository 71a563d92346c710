// Loops over all cores. OpenMP is the pool that PyTorch uses too, so the two take turns on one set
// of threads, and OMP_NUM_THREADS, torch.set_num_threads and the CPU affinity apply.
#pragma once

#include <functional>

#include "core/integer.hpp"

namespace moeq {

int thread_count();

// Calls body(i) for every i below count. If calls throw, that of the lowest i is thrown on, so
// that a bad file gives the same message every time.
void parallel_for(int64_t count, const std::function<void(int64_t)>& body);

// The same with body(first, end), for ranges of `step` and a shorter last one.
void parallel_for_ranges(int64_t count, int64_t step,
                         const std::function<void(int64_t, int64_t)>& body);

}  // namespace moeq
