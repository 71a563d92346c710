#include "cpu/product.hpp"

#include <algorithm>
#include <cstring>
#include <vector>

#include "core/cpu_features.hpp"
#include "core/tensor.hpp"
#include "layout/pack.hpp"
#include "quant/activations.hpp"
#include "quant/hadamard.hpp"

namespace moeq::cpu {
namespace {

// Puts a row into the order of the packed columns.
void reorder(std::span<float> row, std::span<const std::int32_t> order) {
  if (order.empty()) return;
  const std::vector<float> plain(row.begin(), row.end());
  for (std::size_t i = 0; i < row.size(); ++i) row[i] = plain[order[i]];
}

template <class Code, int kSums>
MOEQ_VECTORIZED void store_codes(std::span<const float> codes, float scale, int groups,
                                 IntegerInput<Code, kSums>* input) {
  for (std::size_t first = 0; first < codes.size(); first += kTileColumns, ++input) {
    const float* __restrict tile = &codes[first];
    for (int i = 0; i < kTileColumns; ++i) input->codes[i] = static_cast<Code>(tile[i]);
    input->add_up(groups);
    input->scale = scale;
  }
}

MOEQ_VECTORIZED void apply_row_scales(const std::byte* stored, std::span<StripSums> sums) {
  StripSums scales{};
  for (int pair = 0; pair < kTilePairs; ++pair) {
    const auto both = at_byte<std::uint32_t>(stored, 0)[pair];
    scales[pair] = std::bit_cast<float>(both << 16);
    scales[pair + kTilePairs] = std::bit_cast<float>(both & 0xFFFF0000);
  }
  for (StripSums& of_input : sums) {
    for (int row = 0; row < kTileRows; ++row) of_input[row] *= scales[row];
  }
}

// For a known size GCC would inline a string instruction, which is slower to start than the call.
[[gnu::noinline]] void clear(StripSums* sums, std::size_t count) {
  std::memset(static_cast<void*>(sums), 0, count * sizeof(StripSums));
}

}  // namespace

Product::Product(const MatrixLayout& matrix, Kernels kernels, [[maybe_unused]] bool without_terms)
    : matrix_(matrix), groups_(matrix.groups_per_tile) {
  if (kernels == Kernels::Reference) {
    form_ = Form::PlainFloats;
    kernel_ = multiply_reference;
  }
#ifdef __x86_64__
  const bool avx2 = kernels == Kernels::Avx2;
  if (kernels == Kernels::Reference || kernels == Kernels::Portable) return;
  if (!multiplies_integers(matrix.scheme, kernels) ||
      (without_terms && matrix.scheme.activations != ActivationType::Int8)) {
    kernel_ = avx2 ? multiply_floats_avx2 : multiply_floats_avx512;
  } else if (matrix.scheme.weight_bits() == 4) {
    form_ = Form::Int8;
    kernel_ = avx2 ? multiply_nibbles_avx2 : multiply_nibbles_avx512;
    if (!avx2) groups_ = groups_once_multiplied(matrix);
    if (avx2 && matrix.groups_per_tile == 1) stream_ = stream_int4_avx2;
  } else {
    form_ = avx2 ? Form::Int16 : Form::Int8;
    kernel_ = avx2 ? multiply_int8_avx2 : multiply_int8_avx512;
    if (avx2) stream_ = stream_int8_avx2;
  }
  has_amx_ = kernels == Kernels::Amx && takes_integers() && matrix.groups_per_tile <= kMaxAmxGroups;
#endif
}

TermFormat Product::term_format() const {
  // Of Gaussian values, 7% are below four steps. FP8 has coarser steps of its own.
  const float few_steps = matrix_.scheme.activations == ActivationType::Fp8 ? 2 : 4;
  return {matrix_.column_tiles,
          {groups_, form_ == Form::Int16},
          matrix_.ends_in_function ? few_steps : 0};
}

int64_t Product::input_bytes() const {
  const int64_t bytes =
      takes_integers() ? term_format().bytes() : padded_columns() * int64_t{sizeof(float)};
  // An odd number of lines, so that the inputs of a strip do not compete for one set of the cache.
  return 64 * (ceil_div(bytes, 64) | 1);
}

void Product::prepare(const std::byte* block, std::span<float> values, std::byte* input) const {
  const Scheme& scheme = matrix_.scheme;
  const float static_scale = input_scale_of(matrix_, block);
  const auto row = values.first(matrix_.columns);
  const auto padded = values.first(padded_columns());
  std::ranges::fill(padded.subspan(row.size()), 0.0F);
  if (takes_integers() && !has_terms()) {
    rotate(row, scheme.hadamard_block);
    const float scale = quantize_activations(row, scheme, static_scale);
    reorder(row, input_order_of(matrix_, block));
    term_format().type.visit([&]<class Input>(Input*) {
      store_codes(padded, scale, groups_, at_byte<Input>(input, 0));
    });
    return;
  }
  simulate_input(row, scheme, static_scale);
  if (form_ != Form::PlainFloats) reorder(row, input_order_of(matrix_, block));
  if (has_terms()) {
    term_format().take(padded, nullptr, input);
  } else {
    std::ranges::copy(padded, at_byte<float>(input, 0));
  }
}

Buffer Product::interleave([[maybe_unused]] std::span<const std::byte* const> inputs) const {
#ifdef __x86_64__
  // With fewer, memory is the bound anyway.
  if (has_amx_ && inputs.size() > 4) return interleave_for_amx(matrix_, inputs);
#endif
  return nullptr;
}

void Product::run(const Strip& strip) const {
  clear(strip.sums, strip.inputs.size());
#ifdef __x86_64__
  if (strip.interleaved != nullptr) return multiply_amx(strip);
#endif
  if (strip.inputs.size() == 1 && has_streams()) {
    stream_({&strip, 1});
  } else {
    kernel_(strip);
  }
}

void Product::multiply(const std::byte* block, int64_t row_tile,
                       std::span<const std::byte* const> inputs, const Buffer& interleaved,
                       StripSums* sums, StripSums* largest_scales) const {
  if (has_terms()) clear(largest_scales, 1);
  run({matrix_, block, row_tile, inputs, sums, has_terms() ? largest_scales : nullptr,
       interleaved.get()});
  if (matrix_.scheme.has_two_levels() && form_ != Form::PlainFloats)
    apply_row_scales(block + matrix_.row_scales_offset(row_tile), {sums, inputs.size()});
}

void Product::multiply_tile(const std::byte* block, int64_t row_tile, int64_t column_tile,
                            std::span<const std::byte* const> inputs, StripSums* sums) const {
  MatrixLayout tile = matrix_;
  tile.offset = matrix_.tile_offset(row_tile, column_tile);
  tile.column_tiles = 1;
  run({tile, block, 0, inputs, sums});
}

void Product::multiply_streams(const std::byte* block, int64_t first, int64_t step,
                               std::span<const std::byte* const> inputs, StripSums* sums,
                               StripSums* largest_scales) const {
  clear(sums, kStreams);
  if (has_terms()) clear(largest_scales, kStreams);
  const auto strip = [&](int i) {
    return Strip{matrix_, block,    first + (i * step),
                 inputs,  sums + i, has_terms() ? largest_scales + i : nullptr};
  };
  stream_(std::array<Strip, kStreams>{strip(0), strip(1), strip(2)});
}

}  // namespace moeq::cpu
