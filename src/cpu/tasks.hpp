// Cutting the work of a step for the threads.
#pragma once

#include <span>
#include <vector>

#include "core/integer.hpp"

namespace moeq::cpu {

// One matrix, and the number of inputs that it is multiplied with.
struct MatrixWork {
  int64_t row_tiles = 0;
  int64_t inputs = 0;
};

struct Task {
  int64_t matrix = 0;
  int64_t first_row_tile = 0;
  int64_t row_tiles = 0;
  int64_t first_input = 0;
  int64_t inputs = 0;  // At most kMaxStripInputs.
};

// For threads that take the tasks in order. The first are long, so that a thread reads on where its
// prefetches went. The last are short, so that all threads end together.
std::vector<Task> cut_into_tasks(std::span<const MatrixWork> matrices, int threads);

}  // namespace moeq::cpu
