// The kernels of one GPU architecture, as the rest of the library sees them.
#pragma once

#include <limits>
#include <memory>
#include <string>
#include <vector>

#include "core/batch.hpp"
#include "cuda/common/operand.hpp"
#include "cuda/runtime/device.hpp"
#include "routing/address_table.hpp"

namespace moeq::cuda {

struct Problem {
  const LayerLayout& layout;
  int64_t tokens = 0;
  int top_k = 1;
  Gpu gpu;
};

struct Call {
  const LayerLayout& layout;
  AddressTable blocks{};
  Batch batch;
  void* workspace = nullptr;
  int device = 0;
  void* stream = nullptr;
  // Benchmarks time the stages by leaving out all after this many. Those that run do not change.
  int stage_limit = std::numeric_limits<int>::max();
};

// A family's choice of kernels for one problem.
class Schedule {
 public:
  Schedule() = default;
  Schedule(const Schedule&) = delete;
  Schedule& operator=(const Schedule&) = delete;
  virtual ~Schedule() = default;

  [[nodiscard]] virtual std::string describe() const = 0;
  [[nodiscard]] virtual bool has_sort() const = 0;
  [[nodiscard]] virtual int tile_tokens() const = 0;

  // Queues the layer on the stream. It does not allocate, wait, or read device memory on the host.
  virtual void launch(const Call& call) const = 0;
};

using Schedules = std::vector<std::unique_ptr<const Schedule>>;

// Only a Schedule's launch needs a GPU.
struct KernelFamily {
  const char* name = nullptr;   // As MOEQ_GPU_KERNELS has it.
  const char* needs = nullptr;  // The compute capabilities that it supports, in words.
  bool (*supports)(const Gpu& gpu) = nullptr;
  OperandOf operand_of = nullptr;
  std::unique_ptr<const Schedule> (*schedule)(const Problem& problem) = nullptr;
  // For tests and tuning: first the direct kernel, or if that is chosen its alternative; then every
  // way to give all matrices one shape. They must all give the same bits.
  Schedules (*other_schedules)(const Problem& problem) = nullptr;
  // For benchmarks: queues a loop of nothing but the family's fp16 or int8 products, and returns
  // its number of operations. Null if PyTorch's GEMMs use the same instructions, and can be timed.
  int64_t (*run_bare_products)(bool is_int8, int device, void* stream) = nullptr;
};

// A Plan has `tile_tokens`, `is_direct` and `describe`.
template <class Plan, void (*kRun)(const Call&, const Plan&, const Gpu&)>
class PlannedSchedule final : public Schedule {
 public:
  PlannedSchedule(Plan plan, const Gpu& gpu) : plan_(std::move(plan)), gpu_(gpu) {}

  template <Plan (*kChoose)(const Problem&)>
  static std::unique_ptr<const Schedule> one(const Problem& problem) {
    return std::make_unique<PlannedSchedule>(kChoose(problem), problem.gpu);
  }

  template <std::vector<Plan> (*kList)(const Problem&)>
  static Schedules each(const Problem& problem) {
    Schedules schedules;
    for (const Plan& plan : kList(problem))
      schedules.push_back(std::make_unique<PlannedSchedule>(plan, problem.gpu));
    return schedules;
  }

  [[nodiscard]] std::string describe() const override { return plan_.describe(); }
  [[nodiscard]] bool has_sort() const override { return !plan_.is_direct; }
  [[nodiscard]] int tile_tokens() const override { return plan_.tile_tokens; }
  void launch(const Call& call) const override { kRun(call, plan_, gpu_); }

 private:
  Plan plan_;
  Gpu gpu_;
};

}  // namespace moeq::cuda
