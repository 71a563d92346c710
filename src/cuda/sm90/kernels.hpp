// The arguments and launchers of Hopper's kernels. They check nothing and choose nothing.
#pragma once

#include "cuda/common/product.hpp"
#include "cuda/sm90/direct_layout.hpp"

namespace moeq::cuda::sm90 {

struct GemmArgs : SortedProduct {
  int prefetch_bytes = 0;  // Of each row tile: see prefetch_likely_item.
  bool has_map = false;    // Whether wide tiles can leave through output_map.
  StageLayout stage;
  CUtensorMap output_map{};
};

struct DirectArgs : DirectProduct {
  DirectLayout layout;
  // Down would take the memory from gate and up if it fetched its weights at once, and leave it
  // idle if it waited for their end. So it waits until about then.
  std::uint32_t delay_nanoseconds = 0;
};

struct MixedArgs {
  MixedKinds kinds;
  SharedChoices shared;
  DirectArgs usual;
  std::array<DirectArgs, kWideCodecs.size()> wide;
};

void launch_uniform_direct(const DirectArgs& args, cudaStream_t stream);
void launch_mixed_direct(const MixedArgs& args, cudaStream_t stream);

struct GemmLaunch {
  GemmArgs args;
  Codec codec{};
  int shape = 0;
  int ctas = 0;
  cudaStream_t stream = nullptr;
};

// The GEMMs are spread over files by their codecs, so that they compile side by side.
void launch_int4_fp8_gemm(const GemmLaunch& launch);
void launch_fp8_gemm(const GemmLaunch& launch);
void launch_int8_gemm(const GemmLaunch& launch);
void launch_two_level_gemm(const GemmLaunch& launch);
void launch_int4_half_gemm(const GemmLaunch& launch);
void launch_fp4_gemm(const GemmLaunch& launch);
void launch_16_bit_gemm(const GemmLaunch& launch);

// Boxes of 8 rows by one tile's outputs, swizzled in shared memory. The output has 16-bit values.
CUtensorMap map_output(const GemmOutput& output, int rows, int outputs_per_tile);

}  // namespace moeq::cuda::sm90
