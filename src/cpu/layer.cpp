#include "cpu/layer.hpp"

#include <algorithm>
#include <atomic>
#include <optional>
#include <vector>

#include "core/buffer.hpp"
#include "core/cpu_features.hpp"
#include "core/parallel.hpp"
#include "core/tensor.hpp"
#include "cpu/activation.hpp"
#include "cpu/product.hpp"
#include "cpu/refiner.hpp"
#include "cpu/tasks.hpp"

namespace moeq::cpu {
namespace {

// Tokens are taken in batches, so that the scratch memory has a bound.
constexpr int64_t kScratchFloats = int64_t{1} << 26;

// Fewer values than this are not worth a thread.
constexpr int64_t kValuesPerThread = 3072;

// An expert that has choices, and its rows of the scratch memory.
struct Job {
  int expert = 0;
  int64_t first_row = 0;
  int64_t rows = 0;
};

struct Inputs {
  Buffer memory;
  std::vector<const std::byte*> of_row;
};

MOEQ_VECTORIZED void add_scaled(std::span<float> sum, float weight, const float* row) {
  for (std::size_t i = 0; i < sum.size(); ++i) sum[i] += weight * row[i];
}

// Calls work(row, values) for every row, with `width` floats to work in.
template <class Work>
void for_each_row(int64_t rows, int64_t width, const Work& work) {
  parallel_for_ranges(rows, ceil_div(kValuesPerThread, width), [&](int64_t first, int64_t end) {
    std::vector<float> values(width);
    for (int64_t row = first; row < end; ++row) work(row, std::span(values));
  });
}

// Runs the layer on some of the tokens. Each step is one parallel loop over all experts' work, so
// that even one token keeps every core busy.
class Pass {
 public:
  Pass(const LayerLayout& layout, const AddressTable& blocks, const Batch& batch, Kernels kernels,
       bool without_terms, int64_t first_token, int64_t tokens)
      : layout_(layout),
        blocks_(blocks),
        batch_(batch),
        kernels_(kernels),
        without_terms_(without_terms),
        first_token_(first_token),
        tokens_(tokens) {}

  void run() {
    compute([](int64_t /*choice*/) { return true; });
    redo_magnified_choices();
    for_each_row(tokens_, layout_.outputs(), [&](int64_t token, auto sum) { combine(token, sum); });
  }

 private:
  // Sets the outputs of the choices that are `wanted`.
  template <class Wanted>
  void compute(const Wanted& wanted) {
    sort_choices(wanted);
    const int64_t rows = std::ssize(token_of_row_);
    const int64_t width = layout_.is_dense() ? 0 : layout_.intermediate();
    scratch_ = scratch_buffer(rows * (layout_.outputs() + width) * int64_t{sizeof(float)});
    outputs_ = at_byte<float>(scratch_.get(), 0);
    hidden_ = outputs_ + (rows * layout_.outputs());
    magnifying_strips_.assign(rows, 0);
    if (!layout_.is_dense()) {
      multiply(kGate, hidden_);
      multiply(kUp, hidden_);
    }
    multiply(kDown, outputs_);
  }

  // The hidden values are only as precise as an ordinary down needs them. Where down ignores or
  // cancels most of them, the choice is computed again in floats.
  void redo_magnified_choices() {
    const int64_t strips = layout_.block(0).last().row_tiles;
    const auto is_magnified = [&](int count) { return 3 * count > strips; };
    if (std::ranges::none_of(magnifying_strips_, is_magnified)) return;
    Pass again(layout_, blocks_, batch_, kernels_, true, first_token_, tokens_);
    again.compute(
        [&](int64_t choice) { return is_magnified(magnifying_strips_[row_of_choice_[choice]]); });
    const int64_t width = layout_.outputs();
    for (std::size_t choice = 0; choice < row_of_choice_.size(); ++choice) {
      if (const int64_t row = again.row_of_choice_[choice]; row >= 0) {
        std::copy_n(again.outputs_ + (row * width), width,
                    outputs_ + (row_of_choice_[choice] * width));
      }
    }
  }

  template <class Wanted>
  void sort_choices(const Wanted& wanted) {
    std::vector<std::vector<int64_t>> choices_of_expert(layout_.experts());
    row_of_choice_.assign(tokens_ * batch_.top_k, -1);
    for (int64_t choice = 0; choice < std::ssize(row_of_choice_); ++choice) {
      const int expert =
          batch_.expert_of((first_token_ * batch_.top_k) + choice, layout_.experts());
      if (expert >= 0 && wanted(choice)) choices_of_expert[expert].push_back(choice);
    }
    for (int expert = 0; expert < layout_.experts(); ++expert) {
      const std::vector<int64_t>& choices = choices_of_expert[expert];
      if (!choices.empty())
        jobs_.push_back({expert, std::ssize(token_of_row_), std::ssize(choices)});
      for (const int64_t choice : choices) {
        row_of_choice_[choice] = std::ssize(token_of_row_);
        expert_of_row_.push_back(expert);
        choice_of_row_.push_back(choice);
        token_of_row_.push_back(first_token_ + (choice / batch_.top_k));
      }
    }
  }

  void read_x(int64_t token, std::span<float> values) const {
    widen(at_byte(batch_.x, token * layout_.inputs() * dtype_bytes(batch_.dtype)), batch_.dtype,
          values);
  }

  [[nodiscard]] float weight_of(int64_t choice) const {
    float weight = 1.0F;
    if (batch_.weights != nullptr) {
      const int64_t index = (first_token_ * batch_.top_k) + choice;
      widen(at_byte(batch_.weights, index * dtype_bytes(batch_.weight_type)), batch_.weight_type,
            {&weight, 1});
    }
    return weight;
  }

  [[nodiscard]] bool takes_x(Projection projection) const {
    return projection != kDown || layout_.is_dense();
  }

  void read_input(Projection projection, int64_t row, std::span<float> values) const {
    if (takes_x(projection)) {
      read_x(token_of_row_[row], values);
      if (!layout_.function().weighs_input) return;
      const float weight = weight_of(choice_of_row_[row]);
      for (float& value : values) value *= weight;
    } else {
      std::copy_n(hidden_ + (row * std::ssize(values)), values.size(), values.begin());
    }
  }

  [[nodiscard]] const std::byte* block_of(int expert) const {
    return blocks_.base + blocks_.address_of(expert).offset;
  }

  [[nodiscard]] const BlockLayout& kind_of(int expert) const {
    return layout_.kinds().at(blocks_.address_of(expert).kind);
  }

  [[nodiscard]] const float* biases_of(int expert, Projection projection) const {
    return at_byte<float>(block_of(expert), 0) + kind_of(expert).first_bias(projection);
  }

  [[nodiscard]] Product product_of(int expert, Projection projection) const {
    return {kind_of(expert).matrix_of(projection), kernels_, without_terms_};
  }

  [[nodiscard]] Role role_of(Projection projection, const MatrixLayout& matrix) const {
    if (projection == kDown) return layout_.is_dense() ? Role::Dense : Role::Down;
    if (matrix.ends_in_swiglu) return Role::GateAndUp;
    return matrix.ends_in_function ? Role::OtherFunction : Role::LoneFactor;
  }

  // An expert that is fused, or has no gate, has nothing left to do for up.
  [[nodiscard]] bool needs(int expert, Projection projection) const {
    return projection != kUp || !kind_of(expert).matrices.front().ends_in_function;
  }

  // Prepares a token once for all its experts if they take it alike, and otherwise once for each.
  [[nodiscard]] Inputs prepare_inputs(Projection projection) const {
    const MatrixLayout& any = layout_.block(0).matrix_of(projection);
    const bool by_token = takes_x(projection) && !layout_.is_mixed() &&
                          !layout_.function().weighs_input && !any.scheme.has_own_input() &&
                          tokens_ < std::ssize(token_of_row_);
    int64_t stride = 0;
    for (const BlockLayout& kind : layout_.kinds()) {
      stride = std::max(
          stride, Product(kind.matrix_of(projection), kernels_, without_terms_).input_bytes());
    }
    const int64_t count = by_token ? tokens_ : std::ssize(token_of_row_);
    Inputs inputs{host_buffer(count * stride), {}};
    for (int64_t row = 0; row < std::ssize(token_of_row_); ++row) {
      const int64_t index = by_token ? token_of_row_[row] - first_token_ : row;
      inputs.of_row.push_back(inputs.memory.get() + (index * stride));
    }
    for_each_row(count, any.column_tiles * kTileColumns,
                 [&](int64_t index, std::span<float> values) {
                   const int expert = by_token ? jobs_.front().expert : expert_of_row_[index];
                   if (!needs(expert, projection)) return;
                   if (by_token) {
                     read_x(first_token_ + index, values.first(any.columns));
                   } else {
                     read_input(projection, index, values.first(any.columns));
                   }
                   product_of(expert, projection)
                       .prepare(block_of(expert), values, inputs.memory.get() + (index * stride));
                 });
    return inputs;
  }

  // After gate and up, `output` holds the hidden values.
  void multiply(Projection projection, float* output) {
    std::vector<MatrixWork> work;
    work.reserve(jobs_.size());
    for (const Job& job : jobs_) {
      work.push_back({kind_of(job.expert).matrix_of(projection).row_tiles,
                      needs(job.expert, projection) ? job.rows : 0});
    }
    const std::vector<Task> tasks = cut_into_tasks(work, thread_count());
    if (tasks.empty()) return;
    const Inputs inputs = prepare_inputs(projection);
    parallel_for(std::ssize(tasks),
                 [&](int64_t index) { run_task(tasks[index], projection, inputs, output); });
  }

  void run_task(const Task& task, Projection projection, const Inputs& all, float* output) {
    const Job& job = jobs_[task.matrix];
    const Product product = product_of(job.expert, projection);
    const MatrixLayout& matrix = product.matrix();
    const int64_t first_row = job.first_row + task.first_input;
    const auto inputs = std::span(all.of_row).subspan(first_row, task.inputs);
    const auto store = [&](StripSums& sums, int64_t input, int64_t tile) {
      const int64_t first = tile * matrix.outputs_per_tile();
      const int64_t count = std::min<int64_t>(matrix.outputs_per_tile(), matrix.rows - first);
      const std::span to(output + ((first_row + input) * matrix.rows) + first, count);
      if (!matrix.ends_in_function && projection != kUp) {
        std::copy_n(sums.data(), count, to.begin());
        return;
      }
      const std::span gate = matrix.ends_in_function ? std::span(sums.data(), count) : to;
      const std::span up(sums.data() + (matrix.gated ? kTilePairs : 0), count);
      if (layout_.function().has_biases) {
        add_scaled(gate, 1, biases_of(job.expert, kGate) + first);
        add_scaled(up, 1, biases_of(job.expert, kUp) + first);
      }
      activate(layout_.function(), gate.data(), up.data(), to, kernels_);
    };

    std::optional<Refiner> refiner;
    if (product.has_terms()) {
      refiner.emplace(
          product, block_of(job.expert), inputs,
          ErrorCheck(matrix, block_of(job.expert), role_of(projection, matrix), layout_.function()),
          [&](int64_t input, std::span<float> values) {
            read_input(projection, first_row + input, values);
          });
    }
    std::array<StripSums, kMaxStripInputs> sums;  // NOLINT(*-member-init): multiply sets them.
    std::array<StripSums, kStreams> scales;       // NOLINT(*-member-init)
    const int64_t first = task.first_row_tile;
    const bool in_streams = task.inputs == 1 && product.has_streams();
    const int64_t step = in_streams ? task.row_tiles / kStreams : 0;
    for (int64_t tile = first; tile < first + step; ++tile) {
      product.multiply_streams(block_of(job.expert), tile, step, inputs, sums.data(),
                               scales.data());
      for (int i = 0; i < kStreams; ++i) {
        if (refiner) refiner->refine(tile + (i * step), scales[i], &sums[i]);
        store(sums[i], 0, tile + (i * step));
      }
    }
    const Buffer interleaved = product.interleave(inputs);
    for (int64_t tile = first + (kStreams * step); tile < first + task.row_tiles; ++tile) {
      product.multiply(block_of(job.expert), tile, inputs, interleaved, sums.data(), scales.data());
      if (refiner) refiner->refine(tile, scales[0], sums.data());
      for (int64_t i = 0; i < task.inputs; ++i) store(sums[i], i, tile);
    }
    for (int64_t i = 0; refiner && i < task.inputs; ++i) {
      if (const int count = refiner->magnifying_strips(i); count > 0) {
        std::atomic_ref(magnifying_strips_[first_row + i]) += count;
      }
    }
  }

  void combine(int64_t token, std::span<float> sum) const {
    const int64_t width = layout_.outputs();
    std::ranges::fill(sum, 0.0F);
    for (int64_t choice = token * batch_.top_k; choice < (token + 1) * batch_.top_k; ++choice) {
      if (row_of_choice_[choice] < 0) continue;
      const float weight = layout_.function().weighs_input ? 1.0F : weight_of(choice);
      add_scaled(sum, weight, outputs_ + (row_of_choice_[choice] * width));
      if (layout_.function().has_biases) {
        add_scaled(sum, weight, biases_of(expert_of_row_[row_of_choice_[choice]], kDown));
      }
    }
    narrow(sum, batch_.dtype,
           at_byte(batch_.y, (first_token_ + token) * width * dtype_bytes(batch_.dtype)));
  }

  const LayerLayout& layout_;
  const AddressTable& blocks_;
  const Batch& batch_;
  Kernels kernels_;
  bool without_terms_;
  int64_t first_token_;
  int64_t tokens_;
  std::vector<Job> jobs_;
  std::vector<int64_t> row_of_choice_;
  std::vector<int64_t> choice_of_row_;
  std::vector<int64_t> token_of_row_;
  std::vector<int> expert_of_row_;
  std::vector<int> magnifying_strips_;  // Of down, by row.
  Buffer scratch_;
  float* hidden_ = nullptr;
  float* outputs_ = nullptr;
};

}  // namespace

void run_layer(const LayerLayout& layout, const AddressTable& blocks, const Batch& batch,
               Kernels kernels, bool without_terms) {
  const int64_t floats_per_token =
      std::max(batch.top_k, 1) * (layout.inputs() + layout.intermediate() + layout.outputs());
  const int64_t step = std::max<int64_t>(1, kScratchFloats / floats_per_token);
  for (int64_t first = 0; first < batch.tokens; first += step) {
    Pass(layout, blocks, batch, kernels, without_terms, first, std::min(step, batch.tokens - first))
        .run();
  }
}

}  // namespace moeq::cpu
