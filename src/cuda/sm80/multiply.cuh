// All the arithmetic of this family: a warp's product of one tile, and what becomes of its totals.
// Every kernel calls these, so a token's bits are the same in each.
//
// A fragment is 8 pairs of a tile's rows. With 8 tokens, it leaves four values in lane 4g + c:
//
//   0, 1    the first row of pair g, tokens 2c and 2c + 1
//   2, 3    its second row, the same tokens
#pragma once

#include "cuda/common/hidden.cuh"
#include "cuda/common/tile_reader.cuh"
#include "cuda/sm80/ptx.cuh"

namespace moeq::cuda::sm80 {

template <class Decoder>
using TotalOf = std::conditional_t<Decoder::kHasRowScales, SumOf<Decoder::kOperand>, float>;

template <class Decoder>
inline constexpr bool kHasGroupScales = Decoder::kCodec == Codec::Fp8Block;

// Beside its codes, a tile has at most an fp32 scale and a zero point for each row and step.
template <class Decoder>
constexpr int most_tile_bytes() {
  return tile_code_bytes(weight_bits(Decoder::kCodec)) +
         (kTileRows *
          (Decoder::kCodec == Codec::Nvfp4Half ? 9 : 5 * kTileColumns / Decoder::kStep));
}

// A fragment's share of a tile, decoded.
template <class Decoder>
struct Weights {
  static constexpr int kSteps = kTileColumns / Decoder::kStep;

  __device__ __forceinline__ void read(const TileReader<Decoder>& reader, uint32_t address) {
    if constexpr (Decoder::kIsGrouped) {
      const GroupedTile<Decoder> tile = reader.read_groups(address);
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        tile.decode(codes[step], step);
        scales[step] = tile.scales[step];
      }
    } else {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        scales[step] = reader.scales(address, step);
        reader.decode(codes[step], address, step);
      }
    }
  }

  typename Decoder::Fragment codes[kSteps];
  float2 scales[kSteps];
};

// One tile's products of each fragment with up to kEights times 8 tokens, kAtOnce eights at a time.
// tokens(eight, i) gives bytes 64i to 64i + 63 of them, and group_scales(eight) the lane's two
// scales if they differ by tile. It stops before the first part for which exists(eight) is false.
//
// So that the tensor cores do not run empty at that branch, a part's first tokens are loaded during
// the part before, and its last sums are added during the next.
template <int kEights, int kAtOnce, class Decoder, int kFragments, class Tokens, class GroupScales,
          class Exists>
__device__ __forceinline__ void multiply(TotalOf<Decoder> (*totals)[kFragments][4],
                                         const Weights<Decoder> (&weights)[kFragments],
                                         const Tokens& tokens, const GroupScales& group_scales,
                                         const Exists& exists) {
  constexpr int kSteps = Weights<Decoder>::kSteps;
  constexpr int kLoads = kSteps * Decoder::kMmas / 2;
  using Sums = SumOf<Decoder::kOperand>[kAtOnce][kFragments][4];
  const auto for_each = [](const auto& work) {
#pragma unroll
    for (int i = 0; i < kAtOnce * kFragments; ++i) work(i / kFragments, i % kFragments);
  };
  // `turn` counts the steps of all parts.
  const auto add = [&](const Sums& sums, int turn) {
    if constexpr (!Decoder::kHasRowScales) {
      const int first = turn / kSteps * kAtOnce;
      float2 of_tokens{};
      for_each([&](int eight, int fragment) {
        if (kHasGroupScales<Decoder> && fragment == 0) of_tokens = group_scales(first + eight);
        const float2 of_rows = weights[fragment].scales[turn % kSteps];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          float factor = i < 2 ? of_rows.x : of_rows.y;
          if (kHasGroupScales<Decoder>) factor *= i % 2 == 0 ? of_tokens.x : of_tokens.y;
          float& total = totals[first + eight][fragment][i];
          total = fmaf(static_cast<float>(sums[eight][fragment][i]), factor, total);
        }
      });
    }
  };
  uint4 inputs[2][kAtOnce];
  // `index` counts the loads of all parts.
  const auto load = [&](int index) {
    const int first = index / kLoads * kAtOnce;
#pragma unroll
    for (int eight = 0; eight < kAtOnce && first < kEights; ++eight)
      inputs[index % 2][eight] = tokens(first + eight, index % kLoads);
  };

  load(0);
  Sums sums[2];
  bool is_done =
      false;  // With a return in its place, the last addition would have a variable index.
#pragma unroll
  for (int turn = 0; turn < kEights / kAtOnce * kSteps; ++turn) {
    if (is_done) continue;
    const int first = turn / kSteps * kAtOnce;
    memset(sums[turn % 2], 0, sizeof(Sums));
#pragma unroll
    for (int i = 0; i < Decoder::kMmas; ++i) {
      const int position = (turn * Decoder::kMmas) + i;
      if (position % 2 == 0) load((position / 2) + 1);
      for_each([&](int eight, int fragment) {
        const uint4& both = inputs[position / 2 % 2][eight];
        const uint2 half = position % 2 == 0 ? uint2{both.x, both.y} : uint2{both.z, both.w};
        const uint32_t* codes = weights[fragment].codes[turn % kSteps] + (4 * i);
        if constexpr (Decoder::kHasRowScales) {
          mma<Decoder::kOperand>(totals[first + eight][fragment], codes, half);
        } else {
          mma<Decoder::kOperand>(sums[turn % 2][eight][fragment], codes, half);
        }
      });
    }
    if (turn > 0) add(sums[(turn + 1) % 2], turn - 1);
    if ((turn + 1) % kSteps == 0 && (first + kAtOnce == kEights || !exists(first + kAtOnce))) {
      add(sums[turn % 2], turn);
      is_done = true;
    }
  }
}

// Turns pairs of rows' scaled sums into outputs. Those of a gated matrix are the first of each
// pair.
template <int kCount, class Biases>
__device__ __forceinline__ void finish(float2 (&pairs)[kCount], const Epilogue& epilogue,
                                       bool gated, const Biases& biases_of) {
  const auto for_each = [&](const auto& work) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) work(pairs[i], i);
  };
  if (epilogue.is_plain) {
    if (gated) for_each([](float2& pair, int) { pair.x = swiglu(pair.x, pair.y); });
    return;
  }
  for_each([&](float2& pair, int i) {
    pair = {__fadd_rn(pair.x, biases_of(i).x), __fadd_rn(pair.y, biases_of(i).y)};
  });
  if (gated) {
    for_each([&](float2& pair, int) { pair.x = hidden_value(epilogue.function, pair.x, pair.y); });
  } else if (epilogue.squares_relu) {
    for_each([](float2& pair, int) { pair = {squared_relu(pair.x), squared_relu(pair.y)}; });
  }
}

}  // namespace moeq::cuda::sm80
