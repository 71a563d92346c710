#include "cuda/sm80/family.hpp"

#include "cuda/sm80/launcher.hpp"

namespace moeq::cuda::sm80 {

KernelFamily family() {
  using Planned = PlannedSchedule<Plan, run_layer>;
  return {.name = "sm80",
          .needs = "8.0 or later (Ampere, Ada, Hopper or Blackwell)",
          .supports = [](const Gpu& gpu) { return gpu.major >= 8; },
          .operand_of = operand_for,
          .schedule = Planned::one<choose_plan>,
          .other_schedules = Planned::each<other_plans>,
          .run_bare_products = run_bare_products};
}

}  // namespace moeq::cuda::sm80
