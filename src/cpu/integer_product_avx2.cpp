// Int4 and int8 weights times int8 activations, straight from the GPU's tiles.
//
// Int8 activations are quantized as the scheme declares. FP8 and 16-bit ones, for which AVX2 has no
// product, become int8 with a scale for every 128 values.
#include "cpu/product.hpp"

#ifdef __x86_64__

#include <immintrin.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

#include "core/float_formats.hpp"
#include "core/tensor.hpp"
#include "layout/pack.hpp"
#include "quant/activations.hpp"
#include "quant/hadamard.hpp"

#define MOEQ_AVX2 __attribute__((target("avx2,fma")))

namespace moeq::cpu {
namespace {

constexpr int kRowsAtOnce = 8;  // Their totals take half of the L1 cache.
constexpr int kPrefetchBytes = 4096;

using Totals = __m256[kTileRows];

MOEQ_AVX2 __m256i load(const void* source) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(source));
}

// Memory is read in address order although the slabs are used side by side.
template <int kSlabs>
void prefetch_next(const std::byte* tile, int pair) {
  for (int i = 0; i < kSlabs; ++i) {
    __builtin_prefetch(tile + (kSlabs / 2 * kPrefetchBytes) + (((pair * kSlabs) + i) * kPairBytes));
  }
}

// vpmaddubsw wants one side unsigned, so the weights are taken as code + 8, and 8 times the sum of
// the activations comes off again. Four products of pairs stay below 2^14: nothing saturates.
struct Int4Kernel {
  struct alignas(32) Input {
    std::array<std::int8_t, kTileColumns> codes;
    std::array<std::int16_t, 16> lane_sums;
    float scale;
  };

  MOEQ_AVX2 static void arrange(const float* codes, Input& input) {
    for (int column = 0; column < kTileColumns; column += 4) {
      const int offset = code_offset(4, 0, column);
      const int position = (offset / kSlabBytes * kPairBytes) + (offset % kSlabBytes);
      for (int i = 0; i < 4; ++i)
        input.codes[position + i] = static_cast<std::int8_t>(codes[column + i]);
    }
    __m256i sums = _mm256_setzero_si256();
    for (int i = 0; i < kTileColumns; i += 32) {
      sums =
          _mm256_add_epi16(sums, _mm256_maddubs_epi16(_mm256_set1_epi8(1), load(&input.codes[i])));
    }
    std::memcpy(input.lane_sums.data(), &sums, sizeof(sums));
  }

  MOEQ_AVX2 static void add_tile(const MatrixLayout& matrix, const std::byte* tile,
                                 const float* scales, std::span<const Input> inputs,
                                 Totals* totals) {
    if (matrix.scheme.zero_points) {
      add_pairs<true>(matrix, tile, scales, inputs, totals);
    } else {
      add_pairs<false>(matrix, tile, scales, inputs, totals);
    }
  }

  template <bool kZeroPoints>
  MOEQ_AVX2 static void add_pairs(const MatrixLayout& matrix, const std::byte* tile,
                                  const float* scales, std::span<const Input> inputs,
                                  Totals* totals) {
    const __m256i plus_8 = _mm256_broadcastsi128_si256(
        matrix.zigzag() ? _mm_setr_epi8(8, 7, 9, 6, 10, 5, 11, 4, 12, 3, 13, 2, 14, 1, 15, 0)
                        : _mm_setr_epi8(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15));
    const __m256i low_nibble = _mm256_set1_epi8(15);
    const auto* zero_points = at_byte<std::int8_t>(tile, matrix.zero_points_offset);
    for (int pair = 0; pair < kTilePairs; ++pair) {
      prefetch_next<2>(tile, pair);
      __m256i weights[2][4];
      for (int i = 0; i < 4; ++i) {
        const __m256i bytes =
            load(tile + (i / 2 * kSlabBytes) + (pair * kPairBytes) + (i % 2 * 32));
        weights[0][i] = _mm256_shuffle_epi8(plus_8, bytes & low_nibble);
        weights[1][i] = _mm256_shuffle_epi8(plus_8, _mm256_srli_epi16(bytes, 4) & low_nibble);
      }
      for (std::size_t row = 0; row < inputs.size(); ++row) {
        const Input& input = inputs[row];
        for (int half = 0; half < 2; ++half) {
          const int index = (2 * pair) + half;
          __m256i excess = _mm256_slli_epi16(load(input.lane_sums.data()), 3);
          if constexpr (kZeroPoints) {
            excess =
                _mm256_mullo_epi16(load(input.lane_sums.data()),
                                   _mm256_set1_epi16(static_cast<short>(8 + zero_points[index])));
          }
          __m256i sums = _mm256_sub_epi16(
              _mm256_maddubs_epi16(weights[half][0], load(input.codes.data())), excess);
          for (std::size_t i = 1; i < 4; ++i) {
            sums = _mm256_add_epi16(
                sums, _mm256_maddubs_epi16(weights[half][i], load(&input.codes[32 * i])));
          }
          __m256& total = totals[row][pair + (half * kTilePairs)];
          total =
              _mm256_fmadd_ps(_mm256_cvtepi32_ps(_mm256_madd_epi16(sums, _mm256_set1_epi16(1))),
                              _mm256_set1_ps(scales[index]) * _mm256_set1_ps(input.scale), total);
        }
      }
    }
  }
};

// vpmaddubsw would saturate on int8 times int8, so both sides are widened to 16 bits.
struct Int8Kernel {
  struct alignas(32) Input {
    std::array<std::int16_t, kTileColumns> codes;
    float scale;
  };

  // Each 32 bytes of a pair give 16 weights of either row, in the order of their addresses.
  MOEQ_AVX2 static void arrange(const float* codes, Input& input) {
    for (int column = 0; column < kTileColumns; column += 4) {
      const int offset = code_offset(8, 0, column);
      const int position = ((offset / kSlabBytes * kPairBytes) + (offset % kSlabBytes)) / 2;
      for (int i = 0; i < 4; ++i)
        input.codes[position + i] = static_cast<std::int16_t>(codes[column + i]);
    }
  }

  MOEQ_AVX2 static void add_tile(const MatrixLayout& /*matrix*/, const std::byte* tile,
                                 const float* scales, std::span<const Input> inputs,
                                 Totals* totals) {
    for (int pair = 0; pair < kTilePairs; ++pair) {
      prefetch_next<4>(tile, pair);
      for (int half = 0; half < 2; ++half) {
        // Moves the row's bytes into the high halves of 16-bit lanes, which makes them 256 times
        // their value. Sixteen products of 2^15 and 2^7 fit into a lane of the sum.
        const __m256i widen_row =
            _mm256_add_epi16(_mm256_broadcastsi128_si256(_mm_setr_epi8(
                                 -1, 0, -1, 1, -1, 2, -1, 3, -1, 8, -1, 9, -1, 10, -1, 11)),
                             _mm256_set1_epi16(static_cast<short>(0x400 * half)));
        __m256i weights[8];
        for (int i = 0; i < 8; ++i) {
          weights[i] = _mm256_shuffle_epi8(
              load(tile + (i / 2 * kSlabBytes) + (pair * kPairBytes) + (i % 2 * 32)), widen_row);
        }
        const __m256 scale = _mm256_set1_ps(scales[(2 * pair) + half] / 256);
        for (std::size_t row = 0; row < inputs.size(); ++row) {
          __m256i sums = _mm256_madd_epi16(weights[0], load(inputs[row].codes.data()));
          for (std::size_t i = 1; i < 8; ++i) {
            sums = _mm256_add_epi32(
                sums, _mm256_madd_epi16(weights[i], load(&inputs[row].codes[16 * i])));
          }
          __m256& total = totals[row][pair + (half * kTilePairs)];
          total = _mm256_fmadd_ps(_mm256_cvtepi32_ps(sums),
                                  scale * _mm256_set1_ps(inputs[row].scale), total);
        }
      }
    }
  }
};

// The sums of eight vectors, in one.
MOEQ_AVX2 __m256 sum_each(const __m256* vectors) {
  const __m256 low = _mm256_hadd_ps(_mm256_hadd_ps(vectors[0], vectors[1]),
                                    _mm256_hadd_ps(vectors[2], vectors[3]));
  const __m256 high = _mm256_hadd_ps(_mm256_hadd_ps(vectors[4], vectors[5]),
                                     _mm256_hadd_ps(vectors[6], vectors[7]));
  return _mm256_permute2f128_ps(low, high, 0x20) + _mm256_permute2f128_ps(low, high, 0x31);
}

template <class Kernel>
class IntegerProduct final : public Product {
  using Input = typename Kernel::Input;

 public:
  explicit IntegerProduct(const ProductArgs& args)
      : matrix_(args.matrix),
        block_(args.block),
        rows_(args.rows),
        inputs_(std::make_unique_for_overwrite<Input[]>(args.rows * matrix_.column_tiles)) {}

  MOEQ_AVX2 void set_input(int64_t row, std::span<float> values) override {
    const Scheme& scheme = matrix_.scheme;
    const float static_scale = input_scale_of(matrix_, block_);
    const bool declared_int8 = scheme.activations == ActivationType::Int8;
    rotate(values, scheme.hadamard_block);
    const float row_scale = declared_int8 ? quantize_activations(values, scheme, static_scale) : 0;
    // A static FP8 scale clips, and that much of it must be kept.
    if (!declared_int8 && scheme.scaling == ActivationScaling::Static &&
        std::isfinite(largest_magnitude(values))) {
      const float limit = kFp8Max * static_scale;
      for (float& value : values) value = clamp_float(value, -limit, limit);
    }

    const auto order = input_order_of(matrix_, block_);
    for (int64_t tile = 0; tile < matrix_.column_tiles; ++tile) {
      const int64_t first = tile * kTileColumns;
      const int64_t count = std::min<int64_t>(kTileColumns, matrix_.columns - first);
      std::array<float, kTileColumns> codes{};
      if (order.empty()) std::copy_n(&values[first], count, codes.begin());
      for (int64_t i = 0; i < count && !order.empty(); ++i) codes[i] = values[order[first + i]];
      Input& input = inputs_[(tile * rows_) + row];
      input.scale = declared_int8
                        ? row_scale
                        : quantize_activations(codes, {.activations = ActivationType::Int8}, 0);
      Kernel::arrange(codes.data(), input);
    }
  }

  MOEQ_AVX2 void multiply(int64_t row_tile, float* sums) const override {
    for (int64_t first = 0; first < rows_; first += kRowsAtOnce) {
      const auto rows = static_cast<std::size_t>(std::min<int64_t>(kRowsAtOnce, rows_ - first));
      Totals totals[kRowsAtOnce];
      std::memset(static_cast<void*>(totals), 0, rows * sizeof(Totals));
      for (int64_t column_tile = 0; column_tile < matrix_.column_tiles; ++column_tile) {
        const std::byte* tile = block_ + matrix_.tile_offset(row_tile, column_tile);
        std::array<float, kTileRows> scales;  // NOLINT(*-member-init): filled next.
        read_tile_scales(matrix_, tile, scales);
        Kernel::add_tile(matrix_, tile, scales.data(),
                         {&inputs_[(column_tile * rows_) + first], rows}, totals);
      }
      for (std::size_t i = 0; i < rows * kTileRows; i += 8) {
        _mm256_storeu_ps(sums + (first * kTileRows) + i,
                         sum_each(&totals[i / kTileRows][i % kTileRows]));
      }
    }
  }

 private:
  const MatrixLayout& matrix_;
  const std::byte* block_;
  int64_t rows_;
  std::unique_ptr<Input[]> inputs_;  // [column tile][row]
};

}  // namespace

std::unique_ptr<Product> integer_product_avx2(const ProductArgs& args) {
  if (args.matrix.scheme.weights == WeightType::Int4) {
    return std::make_unique<IntegerProduct<Int4Kernel>>(args);
  }
  return std::make_unique<IntegerProduct<Int8Kernel>>(args);
}

}  // namespace moeq::cpu

#endif
