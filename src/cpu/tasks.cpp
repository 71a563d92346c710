#include "cpu/tasks.hpp"

#include <algorithm>

#include "cpu/strip.hpp"

namespace moeq::cpu {

std::vector<Task> cut_into_tasks(std::span<const MatrixWork> matrices, int threads) {
  // Reading and decoding a strip take about as long as multiplying it with so many inputs.
  constexpr int64_t kStripCost = 6;
  const auto parts_of = [](const MatrixWork& work) {
    return ceil_div(work.inputs, kMaxStripInputs);
  };
  int64_t cost_left = 0;
  for (const MatrixWork& work : matrices) {
    cost_left += work.row_tiles * (work.inputs + (parts_of(work) * kStripCost));
  }

  std::vector<Task> tasks;
  for (int64_t matrix = 0; matrix < std::ssize(matrices); ++matrix) {
    const MatrixWork& work = matrices[matrix];
    const int64_t parts = parts_of(work);
    for (int64_t part = 0; part < parts; ++part) {
      const int64_t first_input = work.inputs * part / parts;
      const int64_t inputs = (work.inputs * (part + 1) / parts) - first_input;
      const int64_t cost = inputs + kStripCost;
      for (int64_t first = 0; first < work.row_tiles; first += tasks.back().row_tiles) {
        const int64_t count =
            std::clamp<int64_t>(cost_left / (2 * threads) / cost, 1, work.row_tiles - first);
        tasks.push_back({matrix, first, count, first_input, inputs});
        cost_left -= count * cost;
      }
    }
  }
  return tasks;
}

}  // namespace moeq::cpu
