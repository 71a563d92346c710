// The back ends under one signature, so that one test covers them all.
#pragma once

#include <functional>
#include <optional>

#include "cuda/sm90/launcher.hpp"
#include "support/support.hpp"

namespace moeq::testing {

// The workspace starts as 0xFF bytes. Without a plan, the cost model chooses.
Output run_on_gpu(const Layer& layer, const Inputs& inputs,
                  const std::optional<cuda::sm90::Plan>& plan = std::nullopt);

struct Runner {
  std::string name;
  bool available;
  std::function<Output(const Layer&, const Inputs&)> run;

  friend std::ostream& operator<<(std::ostream& out, const Runner& runner) {
    return out << runner.name;
  }
};

// reference, portable, avx2, avx512 and gpu.
const std::vector<Runner>& all_runners();

}  // namespace moeq::testing
