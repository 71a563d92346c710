// Quantizes weights at load. A CTA takes one row, and keeps it in shared memory:
//
//   | the row, as floats | each group's step |
//
// A step's scale first holds the group's largest magnitude.
#include "cuda/rounding/round_weights.hpp"
#include "cuda/runtime/launch.hpp"
#include "layout/tile_rows.hpp"

namespace moeq::cuda {
namespace {

constexpr int kThreads = 128;

// Neighbouring threads, which all end with the same result.
struct ThreadLanes {
  using Floats = float;
  using Ints = std::int32_t;

  static __device__ unsigned lane() { return threadIdx.x % kSearchLanes; }

  static __device__ unsigned team() {
    return ((1U << kSearchLanes) - 1) << ((threadIdx.x % 32) - lane());
  }

  template <class Value, class Join>
  static __device__ Value join_lanes(Value value, const Join& join) {
    for (int distance = kSearchLanes / 2; distance > 0; distance /= 2)
      value = join(value, __shfl_xor_sync(team(), value, distance));
    return value;
  }

  static __device__ auto load(std::span<const float> weights) {
    std::array<float, kSearchChunk / kSearchLanes> chunk{};
    for (unsigned i = 0; i < chunk.size(); ++i) {
      const unsigned index = (i * kSearchLanes) + lane();
      if (index < weights.size()) chunk[i] = weights[index];
    }
    return chunk;
  }

  static __device__ float sum_of(float value) {
    return join_lanes(value, [](float a, float b) { return a + b; });
  }

  static __device__ Range range_of(std::span<const float> group) {
    Range range;
    for (unsigned i = lane(); i < group.size(); i += kSearchLanes)
      range = {fminf(range.low, group[i]), fmaxf(range.high, group[i])};
    return {join_lanes(range.low, [](float a, float b) { return fminf(a, b); }),
            join_lanes(range.high, [](float a, float b) { return fmaxf(a, b); })};
  }
};

class Row {
 public:
  __device__ explicit Row(const RoundingArgs& args)
      : args_(args),
        place_{args.layout, args.first_tile_row},
        row_(args.first_row + static_cast<int>(blockIdx.x)),
        columns_(static_cast<int>(args.layout.columns)),
        length_(static_cast<int>(args.rule.scheme.group_length(columns_))),
        groups_((columns_ + length_ - 1) / length_) {
    extern __shared__ float memory[];
    weights_ = memory;
    steps_ = reinterpret_cast<Step*>(memory + columns_);
    load();
    rotate(args.rule.scheme.hadamard_block);
    find_largest();
  }

  __device__ void share_largest() const {
    for_each(groups_, [&](int group) { atomicMax(shared_largest(group), *largest_bits(group)); });
  }

  __device__ void choose_steps() const {
    constexpr int kTeams = kThreads / kSearchLanes;
    for (auto group = static_cast<int>(threadIdx.x / kSearchLanes); group < groups_;
         group += kTeams) {
      const int bits =
          args_.rule.scheme.group_rows > 1 ? *shared_largest(group) : *largest_bits(group);
      __syncwarp(ThreadLanes::team());  // All have read what the step overwrites.
      const int first = group * length_;
      const Step step = args_.rule.choose_step<ThreadLanes>(
          {weights_ + first, weights_ + min(first + length_, columns_)}, __int_as_float(bits));
      if (ThreadLanes::lane() == 0) steps_[group] = step;
    }
    __syncthreads();
  }

  // Four inputs fill a word, or half of each of its bytes. Padding holds the code 0.
  __device__ void store_codes() const {
    const MatrixLayout& layout = args_.layout;
    const bool is_int4 = args_.rule.scheme.weights == WeightType::Int4;
    const int tile_row = place_.tile_row(row_);
    std::byte* tiles = args_.block + place_.tile_offset(row_, 0);
    for_each(static_cast<int>(layout.column_tiles) * (kTileColumns / 4), [&](int four) {
      const int first = 4 * four;
      float weights[4] = {};
      std::uint8_t codes[4] = {};
      for (int i = 0; i < 4; ++i) weights[i] = weights_[min(first + i, columns_ - 1)];
      args_.rule.round(weights, steps_[min(first, columns_ - 1) / length_], codes);
      std::uint32_t word = 0;
      for (int i = 0; i < 4; ++i) {
        int code = first + i < columns_ ? codes[i] : 0;
        if (is_int4) code = encode_nibble(static_cast<std::int8_t>(code), layout.nibbles);
        word |= static_cast<std::uint32_t>(code) << (8 * i);
      }
      auto* target = reinterpret_cast<std::uint32_t*>(
          tiles + (first / kTileColumns * layout.tile_bytes) +
          code_offset(is_int4 ? 4 : 8, tile_row, first % kTileColumns));
      if (is_int4) {
        atomicOr(target, word << (4 * (tile_row / kTilePairs)));
      } else {
        *target = word;
      }
    });
  }

  __device__ void store_steps() const {
    const MatrixLayout& layout = args_.layout;
    const int span = kTileColumns / layout.groups_per_tile;
    for_each((columns_ + span - 1) / span, [&](int part) {
      const Step step = steps_[part * span / length_];
      const auto scale = static_cast<float>(args_.rule.scale_of(step));
      if (!is_finite(scale)) *args_.failed = 1;
      std::byte* tile = args_.block + place_.tile_offset(row_, part / layout.groups_per_tile);
      const int index = scale_index(place_.tile_row(row_), part % layout.groups_per_tile);
      if (layout.stored_scale_type == DType::Float32) {
        reinterpret_cast<float*>(tile + layout.scales_offset)[index] = scale;
      } else {
        reinterpret_cast<std::uint16_t*>(tile + layout.scales_offset)[index] = float_to_bf16(scale);
      }
      if (layout.scheme.zero_points) {
        reinterpret_cast<std::int8_t*>(tile + layout.zero_points_offset)[index] =
            static_cast<std::int8_t>(step.zero_point);
      }
    });
  }

 private:
  template <class Body>
  static __device__ void for_each(int count, const Body& body) {
    for (auto i = static_cast<int>(threadIdx.x); i < count; i += kThreads) body(i);
    __syncthreads();
  }

  [[nodiscard]] __device__ int* largest_bits(int group) const {
    return reinterpret_cast<int*>(&steps_[group].scale);
  }

  [[nodiscard]] __device__ int* shared_largest(int group) const {
    return args_.shared_largest + (blockIdx.x / args_.rule.scheme.group_rows * groups_) + group;
  }

  __device__ void load() const {
    const int64_t start = int64_t{blockIdx.x} * columns_;
    const auto from = [&](const auto* values, const auto& widen) {
      for_each(columns_, [&](int column) {
        weights_[column] = widen(__ldg(values + start + column));
        if (!is_finite(weights_[column])) *args_.failed = 1;
      });
    };
    const auto* halves = reinterpret_cast<const std::uint16_t*>(args_.floats);
    if (args_.dtype == DType::BFloat16) {
      from(halves, [](std::uint16_t bits) { return bf16_to_float(bits); });
    } else if (args_.dtype == DType::Float16) {
      from(halves, [](std::uint16_t bits) { return fp16_to_float(bits); });
    } else {
      from(reinterpret_cast<const float*>(args_.floats), [](float value) { return value; });
    }
  }

  // The operations of moeq::rotate, in its order.
  __device__ void rotate(int block) const {
    if (block == 1) return;
    const float normalizer = 1.0F / sqrtf(static_cast<float>(block));
    for_each(columns_, [&](int column) { weights_[column] *= normalizer; });
    for (int distance = 1; distance < block; distance *= 2) {
      for_each(columns_ / 2, [&](int pair) {
        float* low = weights_ + (2 * pair) - (pair & (distance - 1));
        const float sum = low[0] + low[distance];
        low[distance] = low[0] - low[distance];
        low[0] = sum;
      });
    }
  }

  // No group is shorter than a run of 16.
  __device__ void find_largest() const {
    constexpr int kRun = 16;
    for_each(groups_, [&](int group) { *largest_bits(group) = 0; });
    for_each((columns_ + kRun - 1) / kRun, [&](int run) {
      int largest = 0;
      for (int i = 0; i < kRun; ++i) {
        // Each thread starts at another column, and so in another bank.
        const int column = (run * kRun) + ((i + (run / 2)) % kRun);
        if (column < columns_) largest = max(largest, magnitude_bits(weights_[column]));
      }
      atomicMax(largest_bits(run * kRun / length_), largest);
    });
  }

  const RoundingArgs& args_;
  TileRows place_;
  int row_;
  int columns_;
  int length_;  // Of a group.
  int groups_;
  float* weights_ = nullptr;
  Step* steps_ = nullptr;
};

__global__ void __launch_bounds__(kThreads)
    share_largest_kernel(const __grid_constant__ RoundingArgs args) {
  Row(args).share_largest();
}

__global__ void __launch_bounds__(kThreads)
    rounding_kernel(const __grid_constant__ RoundingArgs args) {
  const Row row(args);
  row.choose_steps();
  row.store_codes();
  row.store_steps();
}

}  // namespace

void launch_rounding(const RoundingArgs& args, int rows, cudaStream_t stream) {
  const int64_t columns = args.layout.columns;
  const auto shared_bytes = static_cast<int>((columns * sizeof(float)) +
                                             (args.rule.scheme.groups(columns) * sizeof(Step)));
  const auto run = [&](auto* kernel) {
    launch_in_order(reinterpret_cast<const void*>(kernel), &args, rows, kThreads, shared_bytes,
                    stream);
  };
  if (args.rule.scheme.group_rows > 1) run(share_largest_kernel);
  run(rounding_kernel);
}

}  // namespace moeq::cuda
