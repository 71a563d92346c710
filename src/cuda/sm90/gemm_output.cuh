// The GEMM's epilogue: from one warpgroup's totals to memory.
//
// wgmma leaves four values in a thread for every 8 tokens, with p = thread / 4 and c = thread % 4:
//
//   values[4j + 0], values[4j + 1]    row p,      tokens 8j + 2c and 8j + 2c + 1
//   values[4j + 2], values[4j + 3]    row p + 32, the same tokens
#pragma once

#include "cuda/common/biases.cuh"
#include "cuda/common/hidden.cuh"
#include "cuda/sm90/gemm_pipeline.cuh"

namespace moeq::cuda::sm90 {

// Volatile, or the addresses that come from it would be computed once and spilled.
__device__ __forceinline__ int thread_in_warpgroup() {
  uint32_t thread = 0;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return static_cast<int>(thread % 128);
}

// `stage` is the item's first.
__device__ __forceinline__ const std::byte* block_of(const GemmArgs& args, uint32_t stage) {
  return args.blocks.base +
         std::bit_cast<int64_t>(load_shared_floats(stage - StageLayout::kBlockOffset));
}

template <int kTokens, bool kHasTokenScales>
class ItemOutput {
  static constexpr bool kIsStaged = kTokens > kMaxUnstagedTokens;
  static constexpr int kEights = kTokens / 8;

 public:
  using Values = float[kTokens / 2];

  // Asks for the biases and the token scales, which arrive while the item is multiplied. `stage` is
  // its first, and `row_tile` the warpgroup's first.
  __device__ __forceinline__ ItemOutput(const GemmArgs& args, const Work& work, int warpgroup,
                                        uint32_t stage, int row_tile)
      : args_(args), work_(work), warpgroup_(warpgroup) {
    if (!args.scales_tokens) return;
    if (args.epilogue.first_bias >= 0) {
      const int thread = thread_in_warpgroup();
      bias_ = load_bias(args.epilogue, args.matrix.gated, block_of(args, stage),
                        row_tile + (thread / 2 % 2), thread / 4, thread % 2 != 0);
    }
    if constexpr (!kHasTokenScales) return;
    const float* scales = args.input.scales + work.first_row;
    if constexpr (kIsStaged) {
      const int token = 4 * thread_in_warpgroup();
      start_copy_16_if(token < work.rows, scales_address() + (4 * token), scales + token);
    } else {
#pragma unroll
      for (int eight = 0; eight < kEights; ++eight) {
        const int token = (8 * eight) + first_token();
        if (token >= work.rows) break;
        few_scales_[eight] = __ldcg(reinterpret_cast<const float2*>(scales + token));
      }
    }
  }

  // `tile` counts the warpgroup's row tiles.
  __device__ __forceinline__ void store(Values& values, int row_tile, int tile) const {
    if constexpr (kIsStaged) {
      finish_copies_16();
      wait_for_boxes();
      sync_threads(1 + warpgroup_, 128);
    }
    // Each jump is a miss of the instruction cache, and a few more cost up to 4%. Nested like this,
    // the code of plain layers has one.
    if (args_.scales_tokens) {
      scale(values);
      if (!args_.epilogue.is_plain) prepare(values, tile);
      if (args_.matrix.gated) {
        if constexpr (kIsStaged) {
          stage_gated(values);
          send_staged(row_tile);
        } else {
          store_gated(values, row_tile);
        }
        return;
      }
    }
    if (!kIsStaged || !args_.has_map) {
      store_plain(values, row_tile);
    } else if (args_.output.dtype == DType::Float16) {
      stage_plain(values, [](float low, float high) { return pack_fp16(low, high); });
    } else {
      stage_plain(values, [](float low, float high) { return pack_bf16(low, high); });
    }
    if constexpr (kIsStaged) send_staged(row_tile);
  }

 private:
  static __device__ __forceinline__ int first_token() { return 2 * (thread_in_warpgroup() % 4); }

  [[nodiscard]] __device__ __forceinline__ uint32_t staging_address() const {
    const StageLayout& layout = args_.stage;
    return shared_start() + layout.ring_bytes + (warpgroup_ * layout.staging_bytes);
  }

  [[nodiscard]] __device__ __forceinline__ uint32_t scales_address() const {
    const StageLayout& layout = args_.stage;
    return shared_start() + layout.total_bytes - ((warpgroup_ + 1) * layout.scales_bytes);
  }

  __device__ __forceinline__ void scale(Values& values) const {
    if constexpr (kHasTokenScales) {
#pragma unroll
      for (int eight = 0; eight < kEights; ++eight) {
        const float2 scales =
            kIsStaged ? load_shared_floats(scales_address() + (4 * ((8 * eight) + first_token())))
                      : few_scales_[eight % 2];
#pragma unroll
        for (int i = 0; i < 4; ++i) values[(4 * eight) + i] *= i % 2 == 0 ? scales.x : scales.y;
      }
    }
  }

  // Applies biases and any function, and leaves what the plain code turns into those outputs.
  __device__ __forceinline__ void prepare(Values& values, int tile) const {
    const float first = __shfl_sync(kAllLanes, bias_, 2 * tile, 4);
    const float second = __shfl_sync(kAllLanes, bias_, (2 * tile) + 1, 4);
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i)
      values[i] = __fadd_rn(values[i], i % 4 < 2 ? first : second);
    if (args_.epilogue.squares_relu) {
#pragma unroll
      for (float& value : values) value = squared_relu(value);
    }
    if (!args_.matrix.gated) return;
    constexpr float kOpenGate = 64;  // Its sigmoid is exactly 1.
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) {
      if (i % 4 >= 2) continue;
      values[i + 2] =
          hidden_value(args_.epilogue.function, values[i], values[i + 2]) * (1 / kOpenGate);
      values[i] = kOpenGate;
    }
  }

  // Calls put(exists, target, index) for the first kPerEight of each four values.
  template <class Element, int kPerEight, class Put>
  __device__ __forceinline__ void for_each_target(int first_column, const Put& put) const {
    const GemmOutput& output = args_.output;
    const int column = first_column + (thread_in_warpgroup() / 4);
    Element* target = static_cast<Element*>(output.data) +
                      (int64_t{work_.first_row + first_token()} * output.pitch) + column;
    const int rows = work_.rows - first_token();
    const int low_rows = column < output.columns ? rows : 0;
    const int high_rows = column + kTilePairs < output.columns ? rows : 0;
#pragma unroll
    for (int eight = 0; eight < kEights; ++eight, target += 8 * output.pitch) {
#pragma unroll
      for (int i = 0; i < kPerEight; ++i) {
        put((8 * eight) + (i % 2) < (i < 2 ? low_rows : high_rows),
            target + (i % 2 * output.pitch) + (i / 2 * kTilePairs), (4 * eight) + i);
      }
    }
  }

  __device__ __forceinline__ void store_gated(const Values& values, int row_tile) const {
    const std::uint64_t policy = store_policy(args_.output.stays_in_cache);
    for_each_target<std::uint16_t, 2>(
        row_tile * kTilePairs, [&](bool exists, std::uint16_t* target, int i) {
          const uint32_t bits = pack_bf16(swiglu(values[i], values[i + 2]), 0.0F);
          store_global_if(exists, target, static_cast<std::uint16_t>(bits), policy);
        });
  }

  __device__ __forceinline__ void store_plain(const Values& values, int row_tile) const {
    const DType dtype = args_.output.dtype;
    if (dtype == DType::Float32) {
      for_each_target<float, 4>(row_tile * kTileRows, [&](bool exists, float* target, int i) {
        store_global_if(exists, target, values[i]);
      });
      return;
    }
    const std::uint64_t policy = store_policy(args_.output.stays_in_cache);
    for_each_target<std::uint16_t, 4>(
        row_tile * kTileRows, [&](bool exists, std::uint16_t* target, int i) {
          const uint32_t bits =
              dtype == DType::Float16 ? pack_fp16(values[i], 0.0F) : pack_bf16(values[i], 0.0F);
          store_global_if(exists, target, static_cast<std::uint16_t>(bits), policy);
        });
  }

  // The output is token by token, but a thread has few outputs of many tokens. So it is transposed
  // through shared memory, 16 tokens at a time, into chunks of 8 outputs that the tensor map
  // unswizzles. Gated, a token has 4 chunks, and chunk i of token t is at i ^ (t / 2 % 4).
  __device__ __forceinline__ void stage_gated(const Values& values) const {
    const int token = thread_in_warpgroup() % 16;
    const uint32_t target =
        staging_address() + (64 * token) + (16 * ((thread_in_warpgroup() / 32) ^ (token / 2 % 4)));
    const auto matrix = [&](int eight) {
      const float* four = values + (4 * eight);
      return pack_bf16(swiglu(four[0], four[2]), swiglu(four[1], four[3]));
    };
#pragma unroll
    for (int eight = 0; eight < kEights; eight += 2) {
      store_transposed(target + (512 * eight), uint2{matrix(eight), matrix(eight + 1)});
    }
  }

  // A token has 8 chunks, and chunk i of token t is at i ^ (t % 8).
  template <class Pack>
  __device__ __forceinline__ void stage_plain(const Values& values, const Pack& pack) const {
    if constexpr (kIsStaged) {
      const int thread = thread_in_warpgroup();
      const int token = (thread % 8) + (thread / 16 % 2 * 8);
      const int chunk = (thread / 32) + (thread / 8 % 2 * 4);
      const uint32_t target = staging_address() + (128 * token) + (16 * (chunk ^ (token % 8)));
#pragma unroll
      for (int eight = 0; eight < kEights; eight += 2) {
        const float* v = values + (4 * eight);
        store_transposed(target + (1024 * eight), uint4{pack(v[0], v[1]), pack(v[2], v[3]),
                                                        pack(v[4], v[5]), pack(v[6], v[7])});
      }
    }
  }

  // The copy engine stores while the next item is multiplied. A box may end in padding rows.
  __device__ __forceinline__ void send_staged(int row_tile) const {
    fence_async_proxy();
    sync_threads(1 + warpgroup_, 128);
    const int first = 8 * __shfl_sync(kAllLanes, thread_in_warpgroup() / 32, 0);
    if (!args_.has_map || !is_elected()) return;
    const std::uint64_t policy = store_policy(args_.output.stays_in_cache);
    const int outputs = args_.matrix.gated ? kTilePairs : kTileRows;
#pragma unroll 1
    for (int token = first; token < work_.rows; token += 32) {
      store_box(&args_.output_map, row_tile * outputs, work_.first_row + token,
                staging_address() + (2 * outputs * token), policy);
    }
  }

  const GemmArgs& args_;
  const Work& work_;
  int warpgroup_;
  float2 few_scales_[2] = {};
  float bias_ = 0;  // The four threads of a pair hold those of its two rows in two tiles.
};

}  // namespace moeq::cuda::sm90
