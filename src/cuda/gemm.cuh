// The grouped GEMM: a persistent, warp-specialized kernel over the sort's list of token tiles.
#pragma once

#include <utility>

#include "core/error.hpp"
#include "cuda/gemm_item.cuh"

namespace moeq::cuda {

// Runs the narrowest wgmma that covers the item's rows. The planner's tile sizes are among these
// widths, so wgmma never reads past the stage.
template <class Decoder, int kShape, int kTokens = 8>
__device__ __forceinline__ void run_item(const GemmArgs& args, Ring& ring, int warpgroup,
                                         int rows) {
  if constexpr (kTokens < kShapes[kShape].max_tokens) {
    constexpr int kWider = Decoder::kHasEveryWidth && kTokens > 8 ? kTokens + 16 : 2 * kTokens;
    if (rows > kTokens) {
      run_item<Decoder, kShape, kWider>(args, ring, warpgroup, rows);
      return;
    }
  }
  Item<Decoder, kShape, kTokens>(args, ring, warpgroup).run();
}

template <class Decoder, int kShape>
__device__ __forceinline__ void multiply_items(const GemmArgs& args, Ring ring, int warpgroup) {
  constexpr int kTiles = kShapes[kShape].tiles_per_warpgroup;
  const auto next_work = [&] {
    ring.wait_full();
    return Work::of_stage(ring.stage);
  };
  // The vote lets ptxas see that the warp stays together, and keep the ring in uniform registers.
  for (Work work = next_work(); __any_sync(kAllLanes, work.rows != 0); work = next_work()) {
    if (work.first_row_tile + (warpgroup * kTiles) < args.row_tiles) {
      run_item<Decoder, kShape>(args, ring, warpgroup, work.rows);
      continue;
    }
    // Past the matrix's last rows there is nothing to do but to pass the stages on.
#pragma unroll 1
    for (int i = 0; i < args.column_tiles; ++i) {
      ring.wait_full();
      barrier_arrive(ring.empty());
      ring.advance(args.stage);
    }
  }
}

template <int kShape>
struct ShapeConstants {
  static constexpr KernelShape kValue = kShapes[kShape];
  static constexpr int kWarpgroups = kValue.warpgroups;
  static constexpr int kThreads = kValue.threads();
  static constexpr int kBlocksPerSm = kValue.blocks_per_sm;
  static constexpr int kRowTiles = kValue.row_tiles();
  static constexpr int kWeightsOffset = StageLayout::weights_offset(kValue);
  static constexpr bool kMovesRegisters = kValue.moves_registers();
  // The block's registers, a multiple of 8 per thread, less what the copying warpgroup keeps.
  static constexpr int kCopyRegisters = kWarpgroups == 2 ? 24 : 32;
  static constexpr int kMultiplyRegisters =
      ((512 / (kWarpgroups + 1) / 8 * 8 * (kWarpgroups + 1)) - kCopyRegisters) / kWarpgroups / 8 *
      8;
};

template <class Decoder, int kShape, class Shape = ShapeConstants<kShape>>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kBlocksPerSm)
    gemm_kernel(const __grid_constant__ GemmArgs args) {
  const Ring ring{first_stage() + args.stage.staging_offset - args.stage.stage_bytes};
  if (static_cast<int>(threadIdx.x) < args.stage.stages) {
    const uint32_t stage = first_stage() + (threadIdx.x * args.stage.stage_bytes);
    barrier_init(stage + StageLayout::kFull, 2);
    barrier_init(stage + StageLayout::kEmpty, 128 * Shape::kWarpgroups);
    fence_async_proxy();
  }
  __syncthreads();
  wait_for_routing(args.follows_sort);

  const int warpgroup = __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x / 128), 0);
  if (warpgroup == Shape::kWarpgroups) {
    if constexpr (Shape::kMovesRegisters) shrink_registers<Shape::kCopyRegisters>();
    if (threadIdx.x % 128 == 0) {
      copy_weights<Shape::kRowTiles, Shape::kWeightsOffset>(args, ring);
    } else if (threadIdx.x % 128 == 32) {
      copy_tokens<Shape::kRowTiles, planes_per_tile(Decoder::kOperand),
                  Decoder::kCodec == Codec::Fp8Block>(args, ring);
    }
  } else {
    if constexpr (Shape::kMovesRegisters) grow_registers<Shape::kMultiplyRegisters>();
    multiply_items<Decoder, kShape>(args, ring, Shape::kWarpgroups == 1 ? 0 : warpgroup);
  }
}

template <class Decoder, int kShape = 0>
void launch_gemm(const GemmLaunch& launch) {
  if constexpr (kShape == kShapes.size()) {
    fail("no GEMM kernel of shape ", launch.shape, " was built for this weight type");
  } else {
    if constexpr (has_kernel(Decoder::kCodec, kShape)) {
      if (launch.shape == kShape) {
        launch_dependent(reinterpret_cast<const void*>(gemm_kernel<Decoder, kShape>), &launch.args,
                         launch.blocks, kShapes[kShape].threads(), launch.args.stage.total_bytes,
                         launch.stream);
        return;
      }
    }
    launch_gemm<Decoder, kShape + 1>(launch);
  }
}

}  // namespace moeq::cuda
