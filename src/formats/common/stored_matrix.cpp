#include "formats/common/stored_matrix.hpp"

#include <algorithm>
#include <cmath>

#include "core/error.hpp"
#include "core/float_formats.hpp"
#include "core/lazy.hpp"
#include "layout/layout.hpp"

namespace moeq {
namespace {

// Some writers drop the dimensions of size 1.
Shape squeezed(Shape shape) {
  std::erase(shape, 1);
  return shape;
}

// A tensor that is a grid over the module's slices and rows.
struct Grid {
  Grid() = default;
  Grid(const StoredTensor& tensor, const Module& module, int64_t rows_per_line, int64_t width)
      : tensor(&tensor),
        rows_per_line(rows_per_line),
        width(width),
        first_row(module.first_row),
        first_line(module.slice * ceil_div(module.slice_rows, rows_per_line)) {
    if (const int64_t lines = ceil_div(module.rows, rows_per_line);
        module.may_be_joined &&
        (squeezed(tensor.shape) == squeezed({module.slices, 2 * lines, width}) ||
         (lines == 1 && tensor.shape == Shape{module.slices, 2 * width}))) {
      first_line = ((2 * module.slice) + (first_row / module.rows)) * lines;
      first_row = 0;
      return;
    }
    Shape expected = {ceil_div(module.slice_rows, rows_per_line), width};
    if (module.slices > 0) expected.insert(expected.begin(), module.slices);
    if (tensor.shape.size() >= expected.size() || squeezed(tensor.shape) != squeezed(expected)) {
      tensor.require_shape(expected);
    }
  }

  [[nodiscard]] int64_t line(int64_t row) const {
    return first_line + ((first_row + row) / rows_per_line);
  }
  [[nodiscard]] int64_t start(int64_t row) const { return line(row) * width; }
  [[nodiscard]] int64_t elements(int64_t row, int64_t count) const {
    return start(row + count - 1) + width - start(row);
  }

  const StoredTensor* tensor = nullptr;
  int64_t rows_per_line = 1;
  int64_t width = 0;
  int64_t first_row = 0;
  int64_t first_line = 0;
};

// One-byte scales are bare exponents.
bool holds_exponents(const StoredTensor& scales) {
  return scales.type == "F8_E8M0" || scales.is(DType::UInt8);
}

class BandReader {
 public:
  BandReader(const TensorStore& store, const Module& module, const Storage& storage)
      : scheme_(storage.scheme), packing_(storage.packing), columns_(module.columns) {
    const int bits = scheme_.weight_bits();
    const int64_t groups = scheme_.groups(columns_);
    const int64_t rows_per_scale = scheme_.group_rows == 0 ? module.slice_rows : scheme_.group_rows;

    const StoredTensor& codes = store.at(storage.codes);
    int64_t width = columns_;
    if (packing_ == Packing::Int32Offset) {
      codes.require_dtype({DType::Int32});
      width = ceil_div(columns_ * bits, 32);
    } else if (packing_ == Packing::Int8Pairs) {
      codes.require_dtype({DType::Int8, DType::UInt8});
      width = ceil_div(columns_, 2);
    } else if (holds_floats()) {
      float_type_ = codes.require_dtype(kFloatTypes);
      if (scheme_.reordered)
        fail(codes.where(), ": found floats in reordered groups, expected codes");
    } else {
      codes.require_dtype({scheme_.weights == WeightType::Fp8 ? DType::Float8 : DType::Int8});
    }
    codes_ = Grid(codes, module, 1, width);

    const StoredTensor& scales = store.at(storage.scales);
    const bool exponents = scheme_.weights == WeightType::Fp8 && holds_exponents(scales);
    scheme_.scale_type = exponents ? DType::Float32 : scales.require_dtype(kFloatTypes);
    scales_ = Grid(scales, module, rows_per_scale, groups);

    if (scheme_.zero_points) {
      const StoredTensor& zero_points = store.at(storage.zero_points);
      // Older files have them unpacked beside packed codes.
      const bool packed = packing_ == Packing::Int32Offset && scheme_.group_rows == 1 &&
                          zero_points.is(DType::Int32);
      if (!packed) zero_points.require_dtype({DType::Int8});
      zero_points_ = Grid(zero_points, module, packed ? 32 / bits : rows_per_scale, groups);
    }
  }

  [[nodiscard]] const Scheme& scheme() const { return scheme_; }

  QuantizedRows operator()(int64_t first, int64_t count) const {
    QuantizedRows band(scheme_, count, columns_);
    read_scales(first, band);
    if (scheme_.zero_points) read_zero_points(first, band);
    if (holds_floats()) {
      round_floats(first, band);
    } else {
      read_codes(first, band);
    }
    return band;
  }

 private:
  [[nodiscard]] bool holds_floats() const {
    return packing_ == Packing::Unrounded || packing_ == Packing::Dequantized;
  }

  // A code, and the number that it stands for.
  [[nodiscard]] std::pair<std::uint8_t, float> nearest_code(float value) const {
    if (scheme_.weights == WeightType::Fp8) {
      const std::uint8_t code = float_to_fp8(value);
      return {code, fp8_to_float(code)};
    }
    const auto limit = static_cast<float>(1 << (scheme_.weight_bits() - 1));
    const float code = round_to_even(clamp_float(value, -limit, limit - 1));
    return {static_cast<std::int8_t>(code), code};
  }

  void round_floats(int64_t first, QuantizedRows& band) const {
    const auto weights = codes_.tensor->read_floats(codes_.start(first), band.rows * columns_);
    const bool is_exact = packing_ == Packing::Dequantized;
    const DType precision =
        is_exact || scheme_.scale_type != float_type_ ? DType::Float32 : float_type_;
    const int64_t length = scheme_.group_length(columns_);
    for (int64_t i = 0; i < std::ssize(weights); ++i) {
      const int64_t group = (i / columns_ * band.groups) + (i % columns_ / length);
      const auto scale = static_cast<float>(band.scales[group]);
      const float zero = scheme_.zero_points ? static_cast<float>(band.zero_points[group]) : 0;
      float scaled = round_to(precision, weights[i] / scale);
      if (scheme_.zero_points) scaled = round_to(precision, scaled + zero);
      const auto [code, value] = nearest_code(scaled);
      if (!is_finite(weights[i]) || is_nan(scaled) ||
          (is_exact && round_to(float_type_, (value - zero) * scale) != weights[i])) {
        fail(codes_.tensor->where(), ": found ", weights[i], " in row ", first + (i / columns_),
             ", expected a ", is_exact ? "code times" : "finite multiple of", " its scale ", scale);
      }
      band.codes[i] = code;
    }
  }

  void require_int4(const StoredTensor& tensor, std::span<const std::byte> values) const {
    if (scheme_.weights != WeightType::Int4) return;
    for (const std::byte value : values) {
      const int code = static_cast<std::int8_t>(value);
      if (code < -8 || code > 7)
        fail(tensor.where(), ": found ", code, ", expected 4 bits: -8 to 7");
    }
  }

  void read_codes(int64_t first, QuantizedRows& band) const {
    if (packing_ == Packing::None) {
      codes_.tensor->read(codes_.start(first), std::as_writable_bytes(std::span(band.codes)));
      require_int4(*codes_.tensor, std::as_bytes(std::span(band.codes)));
      return;
    }
    const int64_t word = packing_ == Packing::Int32Offset ? 4 : 1;
    const int64_t row_bytes = word * codes_.width;
    const auto bytes = codes_.tensor->read_elements<std::uint8_t>(word * codes_.start(first),
                                                                  band.rows * row_bytes);
    // Flipping the top bit turns two's complement into offset binary.
    const int flip = packing_ == Packing::Int8Pairs ? 0x88 : 0;
    const int64_t columns = columns_;
    for (int64_t row = 0; row < band.rows; ++row) {
      const std::uint8_t* from = &bytes[row * row_bytes];
      std::uint8_t* to = band.row(row);
      if (scheme_.weights == WeightType::Int8) {
        for (int64_t k = 0; k < columns; ++k) to[k] = from[k] ^ 0x80;
        continue;
      }
      for (int64_t i = 0; i < columns / 2; ++i) {
        to[2 * i] = ((from[i] ^ flip) & 15) - 8;
        to[(2 * i) + 1] = ((from[i] ^ flip) >> 4) - 8;
      }
      if (columns % 2 != 0) to[columns - 1] = ((from[columns / 2] ^ flip) & 15) - 8;
    }
  }

  void read_scales(int64_t first, QuantizedRows& band) const {
    const int64_t start = scales_.start(first);
    const int64_t count = scales_.elements(first, band.rows);
    std::vector<float> values;
    if (holds_exponents(*scales_.tensor)) {
      for (const std::uint8_t exponent :
           scales_.tensor->read_elements<std::uint8_t>(start, count)) {
        values.push_back(std::ldexp(1.0F, exponent - 127));
      }
    } else {
      values = scales_.tensor->read_floats(start, count);
    }
    for (int64_t row = 0; row < band.rows; ++row) {
      std::copy_n(&values[scales_.start(first + row) - start], band.groups,
                  &band.scales[row * band.groups]);
    }
  }

  void read_zero_points(int64_t first, QuantizedRows& band) const {
    const StoredTensor& tensor = *zero_points_.tensor;
    const int64_t word = tensor.is(DType::Int32) ? 4 : 1;
    const int64_t start = zero_points_.start(first);
    const auto bytes = tensor.read_elements<std::uint8_t>(
        word * start, word * zero_points_.elements(first, band.rows));
    const int bits = scheme_.weight_bits();
    for (int64_t i = 0; i < band.rows * band.groups; ++i) {
      const int64_t row = first + (i / band.groups);
      const int64_t element = zero_points_.start(row) - start + (i % band.groups);
      if (word == 1) {
        band.zero_points[i] = static_cast<std::int8_t>(bytes[element]);
        continue;
      }
      const int64_t bit = (zero_points_.first_row + row) * bits % 32;
      const int stored = (bytes[(4 * element) + (bit / 8)] >> (bit % 8)) & ((1 << bits) - 1);
      band.zero_points[i] = static_cast<std::int8_t>(stored - (1 << (bits - 1)));
    }
    require_int4(tensor, std::as_bytes(std::span(band.zero_points)));
  }

  Scheme scheme_;
  Packing packing_;
  DType float_type_{};
  int64_t columns_;
  Grid codes_;
  Grid scales_;
  Grid zero_points_;
};

// A value per slice, or a row of them per slice.
Grid per_slice(const StoredTensor& tensor, const Module& module, int64_t width) {
  return {tensor, module, module.slice_rows, width};
}

float read_input_scale(const StoredTensor& tensor, const Module& module) {
  const float scale = tensor.read_scale(per_slice(tensor, module, 1).start(0));
  if (!std::isfinite(scale) || scale <= 0) {
    fail(tensor.where(), ": found ", scale, ", expected a positive, finite activation scale");
  }
  return scale;
}

// Where the shapes of the slices are stacked, that of this slice.
Shape read_shape(const StoredTensor& tensor, const Module& module) {
  const bool is_stacked = module.slices > 0 && tensor.shape.size() == 2;
  if (!is_stacked && tensor.shape != Shape{3}) tensor.require_shape({2});
  const int64_t first = is_stacked ? per_slice(tensor, module, 2).start(0) : 0;
  const int64_t count = is_stacked ? 2 : tensor.shape[0];
  if (tensor.require_dtype({DType::Int64, DType::Int32}) == DType::Int64) {
    return tensor.read_elements<int64_t>(first, count);
  }
  const auto sizes = tensor.read_elements<std::int32_t>(first, count);
  return {sizes.begin(), sizes.end()};
}

void settle_declared_size(const StoredTensor& tensor, Module& module) {
  const Shape declared = read_shape(tensor, module);
  module.settle_size(tensor, declared);
  const Shape expected = {module.may_be_joined ? module.rows : module.slice_rows, module.columns};
  if (!std::ranges::equal(std::span(declared).last(2), expected)) {
    fail(tensor.where(), ": found ", shape_text(declared), ", expected ", shape_text(expected));
  }
}

// With the padding of the last word.
Shape size_of_codes(const StoredTensor& codes, const Storage& storage) {
  Shape size = codes.shape;
  if (size.empty()) return size;
  if (storage.packing == Packing::Int8Pairs) size.back() *= 2;
  if (storage.packing == Packing::Int32Offset) size.back() *= 32 / storage.scheme.weight_bits();
  return size;
}

// A band would be a narrow strip of the slice, so all its rows are read at once.
ByteReader transposing_reader(const StoredTensor& weight, const Module& module, int64_t size) {
  weight.require_shape({module.slices, module.columns, module.slice_rows});
  const Lazy<std::vector<std::byte>> rows([&weight, module, size] {
    std::vector<std::byte> stored(module.columns * module.rows * size);
    for (int64_t input = 0; input < module.columns; ++input) {
      const int64_t line = (module.slice * module.columns) + input;
      weight.read(((line * module.slice_rows) + module.first_row) * size,
                  std::span(stored).subspan(input * module.rows * size, module.rows * size));
    }
    std::vector<std::byte> result(stored.size());
    transpose(stored.data(), module.columns, module.rows, size, result.data(), module.columns);
    return result;
  });
  return [rows](int64_t first, std::span<std::byte> target) {
    std::copy_n((*rows).begin() + first, target.size(), target.begin());
  };
}

}  // namespace

void Module::settle_size(const StoredTensor& tensor, const Shape& size) {
  if (rows == 0) {
    if (size.size() != 2 || size[0] < 1 || size[0] > kMaxRows || size[1] < 1 ||
        size[1] > kMaxColumns) {
      fail(tensor.where(), ": found a matrix of ", shape_text(size), ", expected [1, 1] to ",
           shape_text({kMaxRows, kMaxColumns}));
    }
    rows = size[0];
    columns = size[1];
  }
  if (slices == 0) slice_rows = rows;
}

Shape Module::shape_with(const Shape& of_row) const {
  Shape shape = slices > 0 ? Shape{slices, slice_rows} : Shape{slice_rows};
  for (const int64_t size : of_row) shape.push_back(size);
  return shape;
}

void Module::require_rows_of_inputs(const StoredTensor& codes) const {
  if (!is_transposed) return;
  fail(codes.where(), ": found quantized experts that are fused and transposed, expected a module ",
       "for each projection, or floats");
}

std::vector<std::int32_t> read_groups(const StoredTensor& tensor, const Module& module,
                                      const Scheme& scheme) {
  tensor.require_dtype({DType::Int32});
  if (!tensor.has_values) return {};
  auto groups = tensor.read_elements<std::int32_t>(
      per_slice(tensor, module, module.columns).start(0), module.columns);
  if (std::ranges::count(groups, -1) == module.columns) return {};
  std::vector<std::int32_t> sorted = groups;
  std::ranges::sort(sorted);
  const int64_t length = scheme.group_length(module.columns);
  for (int64_t k = 0; k < module.columns; ++k) {
    if (sorted[k] != k / length) {
      fail(tensor.where(), ": found group ", sorted[k], " at place ", k, " when sorted, expected ",
           k / length, ": every group has ", length, " members");
    }
  }
  if (groups == sorted) return {};
  return groups;
}

StoredMatrix open_quantized(const TensorStore& store, Module module, const Storage& storage) {
  const StoredTensor& codes = store.at(storage.codes);
  module.require_rows_of_inputs(codes);
  StoredMatrix result{.tensors = {storage.codes, storage.scales}};
  if (!storage.shape.empty()) {
    const StoredTensor& tensor = store.at(storage.shape);
    module.may_be_joined = module.may_be_joined && tensor.shape == Shape{module.slices, 4};
    if (tensor.has_values) settle_declared_size(tensor, module);
    result.tensors.push_back(storage.shape);
  }
  module.settle_size(codes, size_of_codes(codes, storage));

  MatrixSource& source = result.source;
  source = {.name = codes.where(), .rows = module.rows, .columns = module.columns};
  Storage settled = storage;
  in_context(source.name, [&] { storage.scheme.require_runnable(module.columns); });
  if (storage.scheme.reordered) {
    source.group_of_input = read_groups(store.at(storage.groups), module, storage.scheme);
    settled.scheme.reordered = !codes.has_values || !source.group_of_input.empty();
    result.tensors.push_back(storage.groups);
  }
  if (storage.scheme.scaling == ActivationScaling::Static) {
    source.input_scale = read_input_scale(store.at(storage.input_scale), module);
    result.tensors.push_back(storage.input_scale);
  }
  if (storage.scheme.zero_points) result.tensors.push_back(storage.zero_points);
  const BandReader reader(store, module, settled);
  source.scheme = reader.scheme();
  source.read = reader;
  return result;
}

StoredMatrix open_unquantized(const TensorStore& store, Module module) {
  const StoredTensor& weight = store.at(module.weight(store));
  const DType dtype = weight.require_dtype(kFloatTypes);
  module.settle_size(weight, weight.shape);
  const std::string name =
      weight.where() + (module.slices > 0 ? concat("[", module.slice, "]") : "");
  ByteReader read;
  if (module.is_transposed) {
    read = transposing_reader(weight, module, dtype_bytes(dtype));
  } else {
    const int64_t start = Grid(weight, module, 1, module.columns).start(0) * dtype_bytes(dtype);
    read = [&weight, start](int64_t first, std::span<std::byte> target) {
      weight.read(start + first, target);
    };
  }
  return {float_matrix(name, module.rows, module.columns, {dtype, read}), {weight.name}};
}

}  // namespace moeq
