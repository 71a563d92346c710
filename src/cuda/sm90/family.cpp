#include "cuda/sm90/family.hpp"

#include "cuda/sm90/launcher.hpp"
#include "cuda/sm90/workspace.hpp"

namespace moeq::cuda::sm90 {
namespace {

class ChosenPlan final : public Schedule {
 public:
  explicit ChosenPlan(const Problem& problem) : plan_(choose_plan(problem)) {}

  [[nodiscard]] std::string describe() const override { return plan_.describe(); }
  [[nodiscard]] bool has_sort() const override { return !plan_.is_direct; }
  void launch(const Call& call) const override { run_layer(call, plan_); }

 private:
  Plan plan_;
};

}  // namespace

KernelFamily family() {
  return {.needs = "9.0 (Hopper: H100, H200, H20)",
          // sm_90a runs on no later GPU.
          .supports = [](const Gpu& gpu) { return gpu.major == 9 && gpu.minor == 0; },
          .operand_of = [](const MatrixLayout& matrix) { return operand_of(codec_of(matrix)); },
          .workspace_bytes = [](const LayerLayout& layout, int64_t choices,
                                DType dtype) { return Workspace(layout, choices, dtype).bytes; },
          .schedule = [](const Problem& problem) -> std::unique_ptr<const Schedule> {
            return std::make_unique<ChosenPlan>(problem);
          }};
}

}  // namespace moeq::cuda::sm90
