// The back ends under one signature, so that one test covers them all.
#pragma once

#include <functional>

#include "cuda/families.hpp"
#include "support/support.hpp"

namespace moeq::testing {

// The workspace starts as 0xFF bytes. Without a schedule, the cost model chooses.
Output run_on_gpu(const Layer& layer, const Inputs& inputs,
                  const cuda::Schedule* schedule = nullptr);

cuda::Problem problem_on_gpu(const Layer& layer, const Inputs& inputs);

// Of the GPU's family: see KernelFamily::other_schedules.
void expect_the_same_from_other_schedules(const Layer& layer, const Inputs& inputs,
                                          const Output& chosen);

struct Runner {
  std::string name;
  bool available;
  std::function<Output(const Layer&, const Inputs&)> run;
  bool has_integer_kernels = false;  // A CPU's, which take int8 terms for other activations.

  friend std::ostream& operator<<(std::ostream& out, const Runner& runner) {
    return out << runner.name;
  }
};

// reference, portable, avx2, avx512, amx and gpu.
const std::vector<Runner>& all_runners();

}  // namespace moeq::testing
