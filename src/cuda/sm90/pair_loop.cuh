// The loop over the inputs for a warpgroup that has two row tiles of block FP8.
//
// Each sum is multiplied by its row's scale and its token's. A thread has sums of a quarter of the
// tokens, and loading their scales takes as much of shared memory's time as the tensor cores' reads
// of the tokens themselves. So two tiles share one load. They mostly lie in one block of weights,
// and then share the products of the scales too. A scheme does not promise that, since gate and up
// may be cut from one tensor in the middle of a block. So each stage's scales are compared first.
//
// The arithmetic is that of Item, bit for bit. On an H200 the comparison costs 2%, and a branch for
// each product in its place 5% to 8%. Loading the scales one product earlier gains up to 4%, but
// takes the registers of 16 tokens, which gain as much.
#pragma once

#include <bit>

#include "cuda/common/tile_reader.cuh"
#include "cuda/sm90/gemm_pipeline.cuh"
#include "cuda/sm90/wgmma.cuh"

namespace moeq::cuda::sm90 {

// Which of the two tiles' rows have one scale.
enum class Alike : std::uint8_t { All, GatesAndUps, None };

template <class Decoder, int kShape, int kTokens>
class PairLoop {
  static_assert(Decoder::kCodec == Codec::Fp8Block);
  static constexpr unsigned kGroupScalesOffset =
      StageLayout::group_scales_offset(kShapes[kShape], Decoder::kCodec);

  using Fragment = typename Decoder::Fragment;
  using Totals = float[2][kTokens / 2];

 public:
  __device__ __forceinline__ PairLoop(const GemmArgs& args, Ring& ring,
                                      const TileReader<Decoder>& reader)
      : args_(args), ring_(ring), reader_(reader), stages_left_(args.matrix.column_tiles) {}

  __device__ __forceinline__ void run(Totals& totals) {
    if (args_.matrix.gated) {
      multiply_while<Alike::GatesAndUps>(totals);
    } else {
      multiply_while<Alike::All>(totals);
    }
    if (stages_left_ > 0) [[unlikely]]
      multiply_while<Alike::None>(totals);
  }

 private:
  template <Alike kAlike>
  __device__ __forceinline__ void multiply_while(Totals& totals) {
    Fragment fragments[2];
    float2 scales[2];
    bool goes_on = begin_stage<kAlike>(fragments[0], scales);
#pragma unroll 1
    while (goes_on) goes_on = multiply_stage<kAlike>(fragments, scales, totals);
  }

  // Returns whether the rows are that alike. Every warp looks at all of them, since the four must
  // run the same wgmmas.
  template <Alike kAlike>
  __device__ __forceinline__ bool begin_stage(Fragment& first, float2 (&scales)[2]) const {
#pragma unroll
    for (int tile = 0; tile < 2; ++tile) {
      scales[tile] = kAlike == Alike::None ? reader_.scales(tile_address(tile))
                                           : reader_.scales_of_lane(tile_address(tile));
    }
    reader_.decode(first, tile_address(0));
    if constexpr (kAlike == Alike::None) return true;
    int in_all_lanes = 0;
    __match_all_sync(kAllLanes, std::bit_cast<std::uint64_t>(scales[0]), &in_all_lanes);
    return __all_sync(kAllLanes, in_all_lanes != 0 && scales[0].x == scales[1].x &&
                                     scales[0].y == scales[1].y &&
                                     (kAlike != Alike::All || scales[0].x == scales[0].y));
  }

  // There are no registers for all of a stage's sums. So it goes through the tokens in parts, and
  // through both tiles for each. Eight tokens have four sums in a thread, and up to four factors.
  static constexpr int eights_in_part(Alike alike) {
    constexpr int kOtherRegisters = 10;
    constexpr int kFree =
        kShapes[kShape].registers() - kTokens - (2 * Decoder::kRegisters) - kOtherRegisters;
    return kTokens / 8 / ceil_div(kTokens / 8, kFree / (alike == Alike::All ? 6 : 8));
  }

  // Returns whether it has begun another stage like this one.
  template <Alike kAlike>
  __device__ __forceinline__ bool multiply_stage(Fragment (&fragments)[2], float2 (&scales)[2],
                                                 Totals& totals) {
    constexpr int kEights = eights_in_part(kAlike);
    constexpr int kParts = kTokens / 8 / kEights;
    static_assert(8 * kEights * kParts == kTokens);
    const float2 own_scales[] = {scales[0], scales[kAlike == Alike::None ? 1 : 0]};
    bool goes_on = false;
    float sums[4 * kEights];
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      float2 tokens[kEights];
#pragma unroll
      for (int eight = 0; eight < kEights; ++eight)
        tokens[eight] = token_scales((part * kEights) + eight);
      float factors[4 * kEights];
#pragma unroll
      for (int tile = 0; tile < 2; ++tile) {
        start(sums, fragments[tile], part, tile);
        if (tile == 0 || kAlike == Alike::None)
          multiply_scales<kAlike>(own_scales[tile], tokens, factors);
        if (tile == 0 && part == 0) reader_.decode(fragments[1], tile_address(1));
        wgmma_wait();
        if (tile == 1 && part == kParts - 1) {
          // No load is pending: that wgmma overwrote sums that were added with the last scales.
          ring_.release(ring_.empty(), args_.stage);
          if (--stages_left_ > 0) {
            ring_.wait_full();
            goes_on = begin_stage<kAlike>(fragments[0], scales);
          }
        }
        pin(sums);
#pragma unroll
        for (int i = 0; i < 4 * kEights; ++i) {
          float& total = totals[tile][(4 * kEights * part) + i];
          total = fmaf(sums[i], factors[i], total);
        }
      }
    }
    return goes_on;
  }

  template <Alike kAlike, int kEights>
  static __device__ __forceinline__ void multiply_scales(float2 rows,
                                                         const float2 (&tokens)[kEights],
                                                         float (&factors)[4 * kEights]) {
#pragma unroll
    for (int i = 0; i < 4 * kEights; ++i) {
      factors[i] = (kAlike == Alike::All || i % 4 < 2 ? rows.x : rows.y) *
                   (i % 2 == 0 ? tokens[i / 4].x : tokens[i / 4].y);
    }
  }

  template <int kSums>
  __device__ __forceinline__ void start(float (&sums)[kSums], Fragment& fragment, int part,
                                        int tile) const {
    const uint32_t tokens = (ring_.stage + (part * 2 * kSums * kPlaneRowBytes)) / 16;
    if (part == 0) pin(fragment);
    wgmma_fence();
    // If ptxas knew that the stage's earlier sums are dropped, it would put the new ones into other
    // registers, put off adding the old ones, and spill.
    const bool never = part + tile > 0 && args_.matrix.column_tiles < 0;
#pragma unroll
    for (int i = 0; i < Decoder::kMmas; ++i) {
      Wgmma<2 * kSums>::run_fp8(sums, fragment + (4 * i), token_descriptor(tokens + (2 * i)),
                                i > 0 || never);
    }
    wgmma_commit();
  }

  [[nodiscard]] __device__ __forceinline__ uint32_t tile_address(int tile) const {
    return ring_.stage + (tile * args_.matrix.tile_bytes);
  }

  [[nodiscard]] __device__ __forceinline__ float2 token_scales(int eight) const {
    return load_shared_floats(ring_.stage + first_token_scales_ + (32 * eight));
  }

  const GemmArgs& args_;
  Ring& ring_;
  const TileReader<Decoder>& reader_;
  int stages_left_;
  uint32_t first_token_scales_ = keep((8 * (threadIdx.x % 4)) - kGroupScalesOffset);
};

}  // namespace moeq::cuda::sm90
