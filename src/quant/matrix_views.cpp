#include "quant/matrix_views.hpp"

#include <algorithm>
#include <cstring>
#include <map>
#include <numeric>
#include <utility>

#include "core/error.hpp"
#include "core/tensor.hpp"
#include "quant/hadamard.hpp"

namespace moeq {
namespace {

// With all that describes it, but nothing of where its weights come from.
MatrixSource like(const MatrixSource& matrix) {
  return {matrix.name,    matrix.scheme,      matrix.rows,
          matrix.columns, matrix.input_scale, matrix.group_of_input};
}

void copy_row(const QuantizedRows& from, int64_t source, QuantizedRows& to, int64_t target) {
  std::memcpy(to.row(target), from.row(source), from.row_bytes());
  std::copy_n(from.scales.begin() + (source * from.groups), from.groups,
              to.scales.begin() + (target * to.groups));
  if (!from.tensor_scales.empty()) to.tensor_scales[target] = from.tensor_scales[source];
  if (from.zero_points.empty()) return;
  std::copy_n(from.zero_points.begin() + (source * from.groups), from.groups,
              to.zero_points.begin() + (target * to.groups));
}

struct RowPlace {
  std::size_t matrix;
  int64_t row;
};

MatrixSource gather(std::vector<MatrixSource> matrices, std::vector<RowPlace> places) {
  MatrixSource result = like(matrices.front());
  result.rows = std::ssize(places);
  result.read = [matrices = std::move(matrices), places = std::move(places)](int64_t first,
                                                                             int64_t count) {
    std::map<std::pair<std::size_t, int64_t>, std::vector<int64_t>> targets_of_band;
    for (int64_t target = 0; target < count; ++target) {
      const auto [matrix, row] = places[first + target];
      targets_of_band[{matrix, row / kBandRows}].push_back(target);
    }
    QuantizedRows rows(matrices.front().scheme, count, matrices.front().columns);
    for (const auto& [band, targets] : targets_of_band) {
      const QuantizedRows source = matrices[band.first].read_band(band.second);
      for (const int64_t target : targets)
        copy_row(source, places[first + target].row % kBandRows, rows, target);
    }
    return rows;
  };
  return result;
}

void require_within(const MatrixSource& matrix, const std::vector<int64_t>& indices, int64_t size,
                    const char* what) {
  const auto is_outside = [&](int64_t index) { return index < 0 || index >= size; };
  if (indices.empty() || std::ranges::any_of(indices, is_outside)) {
    fail(matrix.name, ": found ", size, " ", what, ", expected all ", indices.size(),
         " of a shard among them");
  }
}

}  // namespace

std::vector<int64_t> IndexRange::indices() const {
  std::vector<int64_t> all(std::max<int64_t>(count, 0));
  std::iota(all.begin(), all.end(), first);
  return all;
}

MatrixSource select_rows(MatrixSource matrix, std::vector<int64_t> rows) {
  require_within(matrix, rows, matrix.rows, "rows");
  if (rows == IndexRange{0, matrix.rows}.indices()) return matrix;
  std::vector<RowPlace> places(rows.size());
  std::ranges::transform(rows, places.begin(), [](int64_t row) { return RowPlace{0, row}; });
  return gather({std::move(matrix)}, std::move(places));
}

MatrixSource select_columns(MatrixSource matrix, std::vector<int64_t> columns, int group_size) {
  require_within(matrix, columns, matrix.columns, "columns");
  MatrixSource result = like(matrix);
  result.columns = std::ssize(columns);
  result.scheme.group_size = group_size;
  result.scheme.reordered = false;
  result.group_of_input.clear();

  std::vector<int64_t> groups(result.scheme.groups(result.columns));
  for (int64_t group = 0; group < std::ssize(groups); ++group) {
    const int64_t column = columns[group * result.scheme.group_length(result.columns)];
    groups[group] = matrix.scheme.reordered ? matrix.group_of_input[column]
                                            : column / matrix.scheme.group_length(matrix.columns);
  }
  result.read = [matrix = std::move(matrix), scheme = result.scheme, columns = std::move(columns),
                 groups = std::move(groups)](int64_t first, int64_t count) {
    const QuantizedRows source = matrix.read_band(first / kBandRows);
    QuantizedRows rows(scheme, count, std::ssize(columns));
    rows.tensor_scales = source.tensor_scales;
    const int64_t width = traits_of(scheme.weights).plain_bytes();
    for (int64_t row = 0; row < count; ++row) {
      for (int64_t i = 0; i < rows.columns; ++i) {
        std::copy_n(source.row(row) + (columns[i] * width), width, rows.row(row) + (i * width));
      }
      for (int64_t i = 0; i < rows.groups; ++i) {
        const int64_t from = (row * source.groups) + groups[i];
        rows.scales[(row * rows.groups) + i] = source.scales[from];
        if (scheme.zero_points)
          rows.zero_points[(row * rows.groups) + i] = source.zero_points[from];
      }
    }
    return rows;
  };
  return result;
}

MatrixSource select_columns(MatrixSource matrix, IndexRange columns) {
  if (columns.first == 0 && columns.count == matrix.columns) return matrix;
  Scheme scheme = matrix.scheme;
  const std::string context =
      concat(matrix.name, ": inputs ", columns.first, " to ", columns.first + columns.count - 1);
  if (scheme.reordered || columns.first % scheme.hadamard_block != 0) {
    fail(context, ": found ", scheme.describe(),
         ", expected neighbouring inputs in its groups, and whole Hadamard blocks");
  }
  if (scheme.group_size != 0)
    scheme.group_size = std::gcd(scheme.group_size, static_cast<int>(columns.first));
  in_context(context, [&] { scheme.require_runnable(columns.count); });
  return select_columns(std::move(matrix), columns.indices(), scheme.group_size);
}

MatrixSource as_floats(MatrixSource matrix) {
  if (!matrix.scheme.is_quantized()) return matrix;
  const auto read = [matrix](int64_t first, std::span<std::byte> target) {
    std::vector<float> weights(matrix.columns);
    std::vector<std::byte> narrowed(2 * matrix.columns);
    const int64_t row_bytes = std::ssize(narrowed);
    std::optional<QuantizedRows> band;
    for (int64_t row = first / row_bytes, skipped = first % row_bytes; !target.empty(); ++row) {
      if (!band || row % kBandRows == 0) band = matrix.read_band(row / kBandRows);
      band->dequantize(row % kBandRows, matrix.group_of_input, weights);
      rotate(weights, matrix.scheme.hadamard_block);  // It is its own inverse.
      narrow(weights, DType::BFloat16, narrowed.data());
      const int64_t count = std::min(row_bytes - skipped, std::ssize(target));
      std::copy_n(narrowed.begin() + std::exchange(skipped, 0), count, target.begin());
      target = target.subspan(count);
    }
  };
  return float_matrix(matrix.name, matrix.rows, matrix.columns, {DType::BFloat16, read});
}

bool can_stack(const MatrixSource& first, const MatrixSource& second) {
  return first.scheme == second.scheme && first.columns == second.columns &&
         first.input_scale == second.input_scale && first.group_of_input == second.group_of_input;
}

MatrixSource stack(std::vector<MatrixSource> matrices) {
  const MatrixSource& first = matrices.at(0);
  if (matrices.size() == 1) return first;
  std::vector<RowPlace> places;
  for (std::size_t index = 0; index < matrices.size(); ++index) {
    const MatrixSource& matrix = matrices[index];
    if (!can_stack(first, matrix)) {
      fail(matrix.name, ": found ", matrix.scheme.describe(), " with ", matrix.columns,
           " inputs, expected the scheme, the inputs, and any static scale and order of ",
           first.name);
    }
    for (int64_t row = 0; row < matrix.rows; ++row) places.push_back({index, row});
  }
  return gather(std::move(matrices), std::move(places));
}

}  // namespace moeq
