#include "cpu/layer.hpp"

#include <algorithm>
#include <cmath>
#include <vector>

#include "core/cpu_features.hpp"
#include "core/parallel.hpp"
#include "core/tensor.hpp"
#include "cpu/product.hpp"

namespace moeq::cpu {
namespace {

// Tokens are taken in batches, so that the scratch memory has a bound.
constexpr int64_t kScratchFloats = int64_t{1} << 25;

// An expert that has slots, and its rows of the scratch memory.
struct Job {
  int expert = 0;
  int64_t first_row = 0;
  int64_t rows = 0;
};

float swiglu(float gate, float up) { return gate / (1.0F + std::exp(-gate)) * up; }

// Runs the layer on some of the tokens. Each step is one parallel loop over all experts' work, so
// that even one token keeps every core busy.
class Pass {
 public:
  Pass(const LayerLayout& layout, const std::byte* blocks, const Batch& batch, Kernels kernels,
       int64_t first_token, int64_t tokens)
      : layout_(layout),
        blocks_(blocks),
        batch_(batch),
        kernels_(kernels),
        first_token_(first_token),
        tokens_(tokens) {}

  void run(std::span<InputRange> ranges) {
    sort_slots();
    const int64_t x_bytes = layout_.inputs() * dtype_bytes(batch_.dtype);
    const auto read_x = [&](int64_t row, std::span<float> values) {
      widen(at_byte(batch_.x, token_of_row_[row] * x_bytes), batch_.dtype, values);
    };
    const int64_t rows = std::ssize(token_of_row_);
    const auto outputs = std::make_unique_for_overwrite<float[]>(rows * layout_.outputs());
    if (layout_.is_dense()) {
      multiply(kDown, read_x, outputs.get());
    } else {
      const int64_t width = layout_.intermediate();
      const auto hidden = std::make_unique_for_overwrite<float[]>(rows * width);
      multiply(kGate, read_x, hidden.get());
      multiply(kUp, read_x, hidden.get());
      const auto read_hidden = [&](int64_t row, std::span<float> values) {
        std::copy_n(&hidden[row * width], width, values.begin());
      };
      if (!ranges.empty()) observe(read_x, hidden.get(), ranges);
      multiply(kDown, read_hidden, outputs.get());
    }
    parallel_for(tokens_, [&](int64_t token) { combine(token, outputs.get()); });
  }

 private:
  void sort_slots() {
    std::vector<std::vector<int64_t>> slots_of_expert(layout_.experts());
    row_of_slot_.assign(tokens_ * batch_.top_k, -1);
    for (int64_t slot = 0; slot < std::ssize(row_of_slot_); ++slot) {
      const int expert = batch_.expert_of((first_token_ * batch_.top_k) + slot, layout_.experts());
      if (expert >= 0) slots_of_expert[expert].push_back(slot);
    }
    for (int expert = 0; expert < layout_.experts(); ++expert) {
      const std::vector<int64_t>& slots = slots_of_expert[expert];
      if (!slots.empty()) jobs_.push_back({expert, std::ssize(token_of_row_), std::ssize(slots)});
      for (const int64_t slot : slots) {
        row_of_slot_[slot] = std::ssize(token_of_row_);
        token_of_row_.push_back(first_token_ + (slot / batch_.top_k));
      }
    }
  }

  [[nodiscard]] std::unique_ptr<Product> product_for(const ProductArgs& args) const {
    if (kernels_ == Kernels::Reference) return reference_product(args);
#ifdef __x86_64__
    if (kernels_ == Kernels::Avx2 && has_integer_product(args.matrix.scheme)) {
      return integer_product_avx2(args);
    }
#endif
    return float_product(args, kernels_ == Kernels::Avx2);
  }

  // After gate and up, `output` holds SwiGLU. A fused expert has nothing left to do for up.
  template <class ReadInput>
  void multiply(Projection projection, const ReadInput& read_input, float* output) const {
    struct Task {
      const Job& job;
      const MatrixLayout& matrix;
      Product& product;
      int64_t index;
    };
    std::vector<std::unique_ptr<Product>> products;
    std::vector<Task> rows;
    std::vector<Task> tiles;
    for (const Job& job : jobs_) {
      const BlockLayout& block = layout_.block(job.expert);
      if (projection == kUp && block.is_fused()) continue;
      const MatrixLayout& matrix = block.matrix_of(projection);
      Product& product = *products.emplace_back(
          product_for({matrix, blocks_ + layout_.offset(job.expert), job.rows}));
      for (int64_t i = 0; i < job.rows; ++i) rows.push_back({job, matrix, product, i});
      for (int64_t i = 0; i < matrix.row_tiles; ++i) tiles.push_back({job, matrix, product, i});
    }
    if (products.empty()) return;

    parallel_for(std::ssize(rows), [&](int64_t i) {
      const Task& task = rows[i];
      std::vector<float> values(task.matrix.columns);
      read_input(task.job.first_row + task.index, values);
      task.product.set_input(task.index, values);
    });
    parallel_for(std::ssize(tiles), [&](int64_t i) {
      const Task& task = tiles[i];
      std::vector<float> sums(task.job.rows * kTileRows);
      task.product.multiply(task.index, sums.data());
      const int64_t first = task.index * task.matrix.outputs_per_tile();
      const int64_t count =
          std::min<int64_t>(task.matrix.outputs_per_tile(), task.matrix.rows - first);
      for (int64_t row = 0; row < task.job.rows; ++row) {
        const float* from = &sums[row * kTileRows];
        float* to = output + ((task.job.first_row + row) * task.matrix.rows) + first;
        if (task.matrix.gated) {
          std::transform(from, from + count, from + kTilePairs, to, swiglu);
        } else if (projection == kUp) {
          std::transform(to, to + count, from, to, swiglu);
        } else {
          std::copy_n(from, count, to);
        }
      }
    });
  }

  template <class ReadInput>
  void observe(const ReadInput& read_x, const float* hidden, std::span<InputRange> ranges) const {
    const int64_t width = layout_.intermediate();
    parallel_for(std::ssize(jobs_), [&](int64_t index) {
      const Job& job = jobs_[index];
      std::vector<float> x(layout_.inputs());
      for (int64_t row = job.first_row; row < job.first_row + job.rows; ++row) {
        read_x(row, x);
        ranges[job.expert].observe_input(x);
        ranges[job.expert].observe_hidden(std::span(hidden + (row * width), width));
      }
    });
  }

  void combine(int64_t token, const float* outputs) const {
    const int64_t width = layout_.outputs();
    std::vector<float> sum(width);
    for (int64_t slot = token * batch_.top_k; slot < (token + 1) * batch_.top_k; ++slot) {
      if (row_of_slot_[slot] < 0) continue;
      float weight = 1.0F;
      if (batch_.weights != nullptr) {
        const int64_t index = (first_token_ * batch_.top_k) + slot;
        widen(at_byte(batch_.weights, index * dtype_bytes(batch_.weight_type)), batch_.weight_type,
              {&weight, 1});
      }
      const float* row = outputs + (row_of_slot_[slot] * width);
      for (int64_t i = 0; i < width; ++i) sum[i] += weight * row[i];
    }
    narrow(sum, batch_.dtype,
           at_byte(batch_.y, (first_token_ + token) * width * dtype_bytes(batch_.dtype)));
  }

  const LayerLayout& layout_;
  const std::byte* blocks_;
  const Batch& batch_;
  Kernels kernels_;
  int64_t first_token_;
  int64_t tokens_;
  std::vector<Job> jobs_;
  std::vector<int64_t> row_of_slot_;
  std::vector<int64_t> token_of_row_;
};

}  // namespace

Kernels best_kernels() { return cpu_has_avx2() ? Kernels::Avx2 : Kernels::Portable; }

Scheme as_computed(Scheme scheme, Kernels kernels) {
  if (kernels == Kernels::Avx2 && has_integer_product(scheme) &&
      scheme.activations != ActivationType::Int8) {
    scheme.activations = ActivationType::Int8;
    scheme.scaling = ActivationScaling::PerGroup;
  }
  return scheme;
}

void run_layer(const LayerLayout& layout, const std::byte* blocks, const Batch& batch,
               Kernels kernels, std::span<InputRange> ranges) {
  const int64_t floats_per_token =
      std::max(batch.top_k, 1) * (layout.inputs() + layout.intermediate() + layout.outputs());
  const int64_t step = std::max<int64_t>(1, kScratchFloats / floats_per_token);
  for (int64_t first = 0; first < batch.tokens; first += step) {
    Pass(layout, blocks, batch, kernels, first, std::min(step, batch.tokens - first)).run(ranges);
  }
}

}  // namespace moeq::cpu
