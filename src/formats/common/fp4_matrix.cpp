#include "formats/common/fp4_matrix.hpp"

#include <cmath>

#include "core/error.hpp"
#include "core/float_formats.hpp"
#include "quant/recipe.hpp"

namespace moeq {
namespace {

double read_tensor_scale(const StoredTensor& tensor, const Module& module, bool divides) {
  const int64_t count = tensor.bytes / dtype_bytes(tensor.require_dtype(kFloatTypes));
  if (count != 1 && (module.slices == 0 || count != module.slices)) {
    fail(tensor.where(), ": found the shape ", shape_text(tensor.shape),
         ", expected one scale for each matrix");
  }
  const double stored = tensor.read_scale(count == 1 ? 0 : module.slice);
  const double scale = divides ? 1 / stored : stored;
  if (!std::isfinite(stored) || !std::isfinite(static_cast<float>(scale))) {
    fail(tensor.where(), ": found ", stored, ", expected a finite scale");
  }
  return scale;
}

}  // namespace

StoredMatrix open_fp4(const TensorStore& store, Module module, const Fp4Storage& storage) {
  const Scheme scheme = Recipe::named(storage.tensor_scale.empty() ? "mxfp4" : "nvfp4").scheme;
  const StoredTensor& codes = store.at(storage.codes);
  const StoredTensor& scales = store.at(storage.scales);
  codes.require_dtype({DType::UInt8});
  if (scheme.has_tensor_scale() || scales.type != "F8_E8M0") {
    scales.require_dtype({scheme.scale_type});
  }
  Shape size = codes.shape;
  if (!size.empty()) size.back() *= 2;
  module.settle_size(codes, size);
  module.require_rows_of_inputs(codes);

  const int64_t columns = module.columns;
  const int64_t groups = scheme.groups(columns);
  const int64_t width = ceil_div(columns, 2);
  scales.require_shape(module.shape_with({groups}));
  // gpt-oss has an axis for the groups.
  if (2 * width != groups * scheme.group_size ||
      codes.shape != module.shape_with({groups, scheme.group_size / 2})) {
    codes.require_shape(module.shape_with({width}));
  }

  StoredMatrix result{.tensors = {storage.codes, storage.scales}};
  double tensor_scale = 1;
  if (scheme.has_tensor_scale()) {
    tensor_scale = read_tensor_scale(store.at(storage.tensor_scale), module, storage.divides);
    result.tensors.push_back(storage.tensor_scale);
  }
  if (store.contains(storage.input_scale)) result.tensors.push_back(storage.input_scale);

  const int64_t start = (module.slice * module.slice_rows) + module.first_row;
  const auto read = [=, &codes, &scales](int64_t first, int64_t count) {
    QuantizedRows band(scheme, count, columns);
    const auto pairs = codes.read_elements<std::uint8_t>((start + first) * width, count * width);
    for (int64_t row = 0; row < count; ++row) {
      for (int64_t k = 0; k < columns; ++k) {
        band.row(row)[k] = (pairs[(row * width) + (k / 2)] >> (4 * (k % 2))) & 15;
      }
    }
    const auto bytes = scales.read_elements<std::uint8_t>((start + first) * groups, count * groups);
    for (std::size_t i = 0; i < bytes.size(); ++i) {
      band.scales[i] = byte_scale_to_float(scheme.scale_type, bytes[i]);
    }
    std::ranges::fill(band.tensor_scales, tensor_scale);
    return band;
  };
  result.source = {.name = codes.where(),
                   .scheme = scheme,
                   .rows = module.rows,
                   .columns = columns,
                   .read = read};
  return result;
}

}  // namespace moeq
