// The kernels of one GPU architecture, as the rest of the library sees them.
#pragma once

#include <limits>
#include <memory>
#include <string>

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

  // Queues the layer on the stream. It does not allocate, wait, or read device memory on the host.
  virtual void launch(const Call& call) const = 0;
};

// Only a Schedule's launch needs a GPU.
struct KernelFamily {
  const char* needs;  // For the error that a GPU without a family gets.
  bool (*supports)(const Gpu& gpu);
  Operand (*operand_of)(const MatrixLayout& matrix);
  // For any schedule of so many choices, which are tokens times top k.
  int64_t (*workspace_bytes)(const LayerLayout& layout, int64_t choices, DType dtype);
  std::unique_ptr<const Schedule> (*schedule)(const Problem& problem);
};

}  // namespace moeq::cuda
