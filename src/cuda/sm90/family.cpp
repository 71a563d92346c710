#include "cuda/sm90/family.hpp"

#include "cuda/sm90/launcher.hpp"

namespace moeq::cuda::sm90 {

KernelFamily family() {
  using Planned = PlannedSchedule<Plan, run_layer>;
  return {.name = "sm90",
          .needs = "9.0 (Hopper)",
          // sm_90a runs on no later GPU.
          .supports = [](const Gpu& gpu) { return gpu.major == 9 && gpu.minor == 0; },
          .operand_of = operand_for,
          .schedule = Planned::one<choose_plan>,
          .other_schedules = Planned::each<other_plans>};
}

}  // namespace moeq::cuda::sm90
