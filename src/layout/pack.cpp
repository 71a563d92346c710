#include "layout/pack.hpp"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "core/cpu_features.hpp"
#include "core/error.hpp"
#include "core/float_formats.hpp"
#include "core/parallel.hpp"
#include "core/tensor.hpp"
#include "layout/tile_rows.hpp"

namespace moeq {
namespace {

// One row of one tile, in the plain form.
using TileRow = std::array<std::uint8_t, std::size_t{2} * kTileColumns>;

// Calls move(plain offset, tile offset, bytes) for each piece that is contiguous in both.
template <int kBits, class Move>
void for_each_piece(int row, const Move& move) {
  constexpr int kColumns = kBits == 16 ? 1 : 4;
  constexpr int kBytesPerColumn = kBits == 16 ? 2 : 1;
  const int start = code_offset(kBits, row, 0);
#pragma GCC unroll 32
  for (int column = 0; column < kTileColumns; column += kColumns) {
    move(column * kBytesPerColumn, start + code_offset(kBits, 0, column),
         kColumns * kBytesPerColumn);
  }
}

// Adds nibbles to what is there, so the tile must start as zeros.
MOEQ_VECTORIZED void put_row(const MatrixLayout& layout, int row, TileRow& codes, std::byte* tile) {
  const auto copy = [&](int plain, int packed, int bytes) {
    std::memcpy(tile + packed, &codes[plain], bytes);
  };
  const int bits = layout.scheme.weight_bits();
  if (bits == 16) for_each_piece<16>(row, copy);
  if (bits == 8) for_each_piece<8>(row, copy);
  if (bits != 4) return;
  const NibbleEncoding encoding = layout.nibbles;
  for (int i = 0; i < kTileColumns; ++i) {
    codes[i] =
        static_cast<std::uint8_t>(encode_nibble(static_cast<std::int8_t>(codes[i]), encoding));
  }
  for_each_piece<4>(row, [&](int plain, int packed, int bytes) {
    std::uint32_t word = 0;
    std::uint32_t nibbles = 0;
    std::memcpy(&word, tile + packed, bytes);
    std::memcpy(&nibbles, &codes[plain], bytes);
    word |= nibbles << (4 * (row / kTilePairs));
    std::memcpy(tile + packed, &word, bytes);
  });
}

MOEQ_VECTORIZED void get_row(const MatrixLayout& layout, int row, const std::byte* tile,
                             TileRow& codes) {
  const auto copy = [&](int plain, int packed, int bytes) {
    std::memcpy(&codes[plain], tile + packed, bytes);
  };
  const int bits = layout.scheme.weight_bits();
  if (bits == 16) for_each_piece<16>(row, copy);
  if (bits == 8) for_each_piece<8>(row, copy);
  if (bits != 4) return;
  for_each_piece<4>(row, copy);
  const NibbleEncoding encoding = layout.nibbles;
  const int shift = 4 * (row / kTilePairs);
  for (int i = 0; i < kTileColumns; ++i) {
    codes[i] = static_cast<std::uint8_t>(decode_nibble((codes[i] >> shift) & 15, encoding));
  }
}

// `scales` are a tile's, which start as zeros.
void put_scale(DType type, int row, int group, float scale, std::byte* scales) {
  std::byte* stored = scales + (scale_index(row, group) * dtype_bytes(type));
  if (type == DType::Int8) {
    const int bit = multiplier_bit(row, group);
    scales[bit / 8] |=
        static_cast<std::byte>(encode_multiplier(static_cast<int>(scale)) << (bit % 8));
  } else if (dtype_bytes(type) == 1) {
    *stored = std::byte{float_to_byte_scale(type, scale)};
  } else {
    narrow({&scale, 1}, type, stored);
  }
}

float get_scale(DType type, int row, int group, const std::byte* scales) {
  if (type == DType::Int8) {
    const int bit = multiplier_bit(row, group);
    return static_cast<float>(
        decode_multiplier((static_cast<int>(scales[bit / 8]) >> (bit % 8)) & 15));
  }
  const std::byte* stored = scales + (scale_index(row, group) * dtype_bytes(type));
  if (dtype_bytes(type) == 1) return byte_scale_to_float(type, static_cast<std::uint8_t>(*stored));
  float scale = 0;
  widen(stored, type, {&scale, 1});
  return scale;
}

void pack_row(const QuantizedRows& band, int64_t index, const TileRows& place, int64_t row,
              std::byte* block) {
  const MatrixLayout& layout = place.layout;
  const auto order = input_order_of(layout, block);
  const int64_t width = band.row_bytes() / band.columns;
  if (layout.scheme.has_two_levels()) {
    const auto scale = static_cast<float>(band.tensor_scales[index]);
    narrow({&scale, 1}, DType::BFloat16, block + place.row_scale_offset(row));
  }
  for (int64_t column_tile = 0; column_tile < layout.column_tiles; ++column_tile) {
    const int64_t first = column_tile * kTileColumns;
    const int64_t count = std::min<int64_t>(kTileColumns, layout.columns - first);
    TileRow codes{};
    if (order.empty()) {
      std::memcpy(codes.data(), band.row(index) + (first * width), count * width);
    } else {
      for (int64_t i = 0; i < count; ++i) codes[i] = band.row(index)[order[first + i]];
    }
    std::byte* tile = block + place.tile_offset(row, column_tile);
    put_row(layout, place.tile_row(row), codes, tile);
    if (layout.scheme.has_tensor_scale()) {
      at_byte<double>(tile, layout.tensor_scales_offset)[place.tile_row(row) / kTilePairs] =
          band.tensor_scales[index];
    }

    for (int group = 0; group < layout.groups_per_tile; ++group) {
      if (first + (group * kTileColumns / layout.groups_per_tile) >= layout.columns) break;
      const int64_t from = (index * band.groups) + place.group(column_tile, group);
      const int to = scale_index(place.tile_row(row), group);
      put_scale(layout.stored_scale_type, place.tile_row(row), group,
                static_cast<float>(band.scales[from]), tile + layout.scales_offset);
      if (layout.scheme.zero_points) {
        *at_byte<std::int8_t>(tile, layout.zero_points_offset + to) = band.zero_points[from];
      }
    }
  }
}

void unpack_row(const std::byte* block, const TileRows& place, int64_t row, QuantizedRows& band,
                int64_t index) {
  const MatrixLayout& layout = place.layout;
  const auto order = input_order_of(layout, block);
  const int64_t width = band.row_bytes() / band.columns;
  if (layout.scheme.has_two_levels())
    band.tensor_scales[index] =
        bf16_to_float(*at_byte<std::uint16_t>(block, place.row_scale_offset(row)));
  for (int64_t column_tile = 0; column_tile < layout.column_tiles; ++column_tile) {
    const int64_t first = column_tile * kTileColumns;
    const int64_t count = std::min<int64_t>(kTileColumns, layout.columns - first);
    const std::byte* tile = block + place.tile_offset(row, column_tile);
    TileRow codes{};
    get_row(layout, place.tile_row(row), tile, codes);
    if (layout.scheme.has_tensor_scale()) {
      band.tensor_scales[index] =
          at_byte<double>(tile, layout.tensor_scales_offset)[place.tile_row(row) / kTilePairs];
    }
    if (order.empty()) {
      std::memcpy(band.row(index) + (first * width), codes.data(), count * width);
    } else {
      for (int64_t i = 0; i < count; ++i) band.row(index)[order[first + i]] = codes[i];
    }

    for (int group = 0; group < layout.groups_per_tile; ++group) {
      if (first + (group * kTileColumns / layout.groups_per_tile) >= layout.columns) break;
      const int64_t to = (index * band.groups) + place.group(column_tile, group);
      const int from = scale_index(place.tile_row(row), group);
      band.scales[to] = get_scale(layout.stored_scale_type, place.tile_row(row), group,
                                  tile + layout.scales_offset);
      if (layout.scheme.zero_points) {
        band.zero_points[to] = *at_byte<std::int8_t>(tile, layout.zero_points_offset + from);
      }
    }
  }
}

void require_shared_tensor_scales(const QuantizedRows& band, const std::string& name) {
  if (!band.scheme.has_tensor_scale()) return;
  for (int64_t row = 0; row < std::ssize(band.tensor_scales); ++row) {
    if (band.tensor_scales[row] == band.tensor_scales[row / kTilePairs * kTilePairs]) continue;
    fail(name, ": found fused modules with different tensor scales, expected each to have a ",
         "multiple of ", kTilePairs, " outputs");
  }
}

// Everything from the end of the tiles to the start of the next matrix.
void pack_input_data(const MatrixSource& source, const MatrixLayout& layout, std::byte* block) {
  std::fill(block + layout.row_scales_offset(0), block + round_up(layout.end, kBlockAlignment),
            std::byte{0});
  if (layout.scheme.scaling == ActivationScaling::Static) {
    *at_byte<float>(block, layout.input_scale_offset) = static_cast<float>(source.input_scale);
  }
  if (layout.scheme.reordered) {
    const std::span order(at_byte<std::int32_t>(block, layout.input_order_offset), layout.columns);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {}, [&](int input) { return source.group_of_input[input]; });
  }
}

}  // namespace

BlockLayout layout_of(const BlockSource& source, const ExpertFunction& function) {
  for (const MatrixSource& matrix : source) {
    in_context(matrix.name,
               [&] { return lay_out_newest(matrix.scheme, matrix.rows, matrix.columns, false); });
  }
  const MatrixSource& gate = source[function.has_gate ? kGate : kUp];
  if (source.size() == 1) return BlockLayout::dense(gate.scheme, gate.rows, gate.columns);
  const MatrixSource& up = source[kUp];
  const bool fused = function.has_gate && gate.scheme == up.scheme &&
                     static_cast<float>(gate.input_scale) == static_cast<float>(up.input_scale) &&
                     gate.group_of_input == up.group_of_input;
  return BlockLayout::expert({gate.scheme, up.scheme, source[kDown].scheme}, gate.columns,
                             gate.rows, fused, function);
}

void pack_block(const BlockSource& source, const BlockLayout& layout, std::byte* block,
                std::span<const float> biases) {
  if (std::ssize(biases) != layout.biases()) {
    fail(source.front().name, ": found ", biases.size(), " biases, expected ", layout.biases());
  }
  std::fill_n(block, layout.matrices.front().offset, std::byte{0});
  std::ranges::copy(std::as_bytes(biases), block);
  // A gated matrix's two sources share bytes, so one task packs the same band of both.
  std::vector<std::pair<std::size_t, int64_t>> tasks;
  for (std::size_t index = layout.function.has_gate ? kGate : kUp; index < source.size(); ++index) {
    const TileRows place = tile_rows_of(layout, index);
    if (place.first_tile_row != 0) continue;
    pack_input_data(source[index], place.layout, block);
    for (int64_t band = 0; band < source[index].bands(); ++band) tasks.emplace_back(index, band);
  }
  parallel_for(std::ssize(tasks), [&](int64_t task) {
    const auto [first_index, band] = tasks[task];
    const MatrixLayout& matrix = tile_rows_of(layout, first_index).layout;
    const int64_t tiles_per_band = kBandRows / matrix.outputs_per_tile();
    std::fill(
        block + matrix.tile_offset(band * tiles_per_band, 0),
        block + matrix.tile_offset(std::min((band + 1) * tiles_per_band, matrix.row_tiles), 0),
        std::byte{0});
    for (std::size_t index = first_index; index <= first_index + (matrix.gated ? 1 : 0); ++index) {
      const QuantizedRows rows = source[index].read_band(band);
      require_shared_tensor_scales(rows, source[index].name);
      for (int64_t row = 0; row < rows.rows; ++row) {
        pack_row(rows, row, tile_rows_of(layout, index), (band * kBandRows) + row, block);
      }
    }
  });
}

std::vector<MatrixSource> unpack_matrix(const MatrixLayout& layout, const std::byte* block,
                                        const std::string& name) {
  MatrixSource source{.name = name,
                      .scheme = layout.scheme,
                      .rows = layout.rows,
                      .columns = layout.columns,
                      .input_scale = input_scale_of(layout, block)};
  const auto order = input_order_of(layout, block);
  source.group_of_input.resize(order.size());
  for (int position = 0; position < std::ssize(order); ++position) {
    source.group_of_input[order[position]] = position / layout.scheme.group_size;
  }
  std::vector<MatrixSource> sources;
  for (int tile_row = 0; tile_row < kTileRows; tile_row += layout.outputs_per_tile()) {
    source.read = [layout, block, tile_row](int64_t first, int64_t count) {
      QuantizedRows band(layout.scheme, count, layout.columns);
      for (int64_t row = 0; row < count; ++row) {
        unpack_row(block, {layout, tile_row}, first + row, band, row);
      }
      return band;
    };
    sources.push_back(source);
  }
  return sources;
}

BlockSource unpack_block(const BlockLayout& layout, const std::byte* block,
                         const std::string& name) {
  BlockSource sources;
  for (const MatrixLayout& matrix : layout.matrices) {
    std::ranges::move(unpack_matrix(matrix, block, name), std::back_inserter(sources));
  }
  if (!layout.function.has_gate) sources.insert(sources.begin(), MatrixSource(sources.front()));
  return sources;
}

BlockSource describe_block(const BlockLayout& layout, const std::string& name,
                           const decltype(MatrixSource::read)& read) {
  BlockSource sources;
  for (const Projection projection : std::span(kProjections).last(layout.is_dense() ? 1 : 3)) {
    const MatrixLayout& matrix = layout.matrix_of(projection);
    sources.push_back({.name = name,
                       .scheme = matrix.scheme,
                       .rows = matrix.rows,
                       .columns = matrix.columns,
                       .input_scale = 1,
                       .read = read});
  }
  return sources;
}

float input_scale_of(const MatrixLayout& layout, const std::byte* block) {
  const bool is_static = layout.scheme.scaling == ActivationScaling::Static;
  return is_static ? *at_byte<float>(block, layout.input_scale_offset) : 0.0F;
}

std::span<const std::int32_t> input_order_of(const MatrixLayout& layout, const std::byte* block) {
  if (!layout.scheme.reordered) return {};
  return {at_byte<std::int32_t>(block, layout.input_order_offset),
          static_cast<std::size_t>(layout.columns)};
}

void check_block(const BlockLayout& layout, const std::byte* block) {
  for (const MatrixLayout& matrix : layout.matrices) {
    const auto order = input_order_of(matrix, block);
    std::vector<bool> seen(order.size());
    for (const std::int32_t input : order) {
      if (input < 0 || input >= matrix.columns || seen[input]) {
        fail("found input ", input, " in the input order, expected each of 0 to ",
             matrix.columns - 1, " once");
      }
      seen[input] = true;
    }
  }
}

}  // namespace moeq
