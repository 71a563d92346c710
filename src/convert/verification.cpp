#include "convert/verification.hpp"

#include <algorithm>
#include <cmath>

#include "core/error.hpp"
#include "core/parallel.hpp"
#include "quant/activations.hpp"
#include "quant/hadamard.hpp"

namespace moeq {
namespace {

constexpr int64_t kPieceElements = int64_t{1} << 20;

// Above what rounding gives with or without calibration, and far below the 100% and more of
// weights that are misread or misplaced. An unquantized tensor may have changed its float type.
double error_limit(const Scheme& scheme) {
  if (!scheme.is_quantized()) return 0.005;
  return scheme.weight_bits() <= 4 ? 0.4 : 0.1;
}

Json measured(double error, const Scheme& scheme = {}) {
  return {
      {"error", error}, {"limit", error_limit(scheme)}, {"is_quantized", scheme.is_quantized()}};
}

class Distance {
 public:
  void add(std::span<const float> found, std::span<const float> expected) {
    double differences = 0;
    double sizes = 0;
#pragma omp simd reduction(+ : differences, sizes)
    for (std::size_t i = 0; i < found.size(); ++i) {
      const double difference = double{found[i]} - expected[i];
      differences += difference * difference;
      sizes += double{expected[i]} * expected[i];
    }
    difference_ += differences;
    size_ += sizes;
  }

  // Anything in place of zeros is wholly wrong.
  [[nodiscard]] double relative() const {
    return size_ == 0 ? double(difference_ != 0) : std::sqrt(difference_ / size_);
  }

 private:
  double difference_ = 0;
  double size_ = 0;
};

// The rotation is its own inverse.
void read_unrotated(const MatrixSource& matrix, const QuantizedRows& band, int64_t row,
                    std::span<float> weights) {
  band.dequantize(row, matrix.group_of_input, weights);
  rotate(weights, matrix.scheme.hadamard_block);
}

// Without `expected`, it only reads the matrix, which checks it.
Json compare(const MatrixSource& found, const MatrixSource* expected) {
  if (expected != nullptr && (found.rows != expected->rows || found.columns != expected->columns)) {
    fail(found.name, ": found the shape ", shape_text({found.rows, found.columns}), ", expected ",
         shape_text({expected->rows, expected->columns}), " as in ", expected->name);
  }
  Distance distance;
  std::vector<float> weights(found.columns);
  std::vector<float> originals(found.columns);
  for (int64_t index = 0; index < found.bands(); ++index) {
    const QuantizedRows band = found.read_band(index);
    if (expected == nullptr) continue;
    const QuantizedRows original = expected->read_band(index);
    for (int64_t row = 0; row < band.rows; ++row) {
      read_unrotated(found, band, row, weights);
      read_unrotated(*expected, original, row, originals);
      distance.add(weights, originals);
    }
  }
  return measured(distance.relative(), found.scheme);
}

bool is_float(const StoredTensor& tensor) {
  return std::ranges::any_of(kFloatTypes, [&](DType dtype) { return tensor.is(dtype); });
}

std::vector<float> finite_floats(const StoredTensor& tensor, int64_t first, int64_t count) {
  std::vector<float> values = tensor.read_floats(first, count);
  if (!std::isfinite(largest_magnitude(values)))
    fail(tensor.where(), ": found NaN or Inf, expected finite values");
  return values;
}

Json compare(const StoredTensor& found, const StoredTensor* expected) {
  if (expected != nullptr) found.require_shape(expected->shape);
  if (!is_float(found) || found.is_bound() || (expected != nullptr && !is_float(*expected))) {
    // Integers and the like are equal or wholly wrong.
    return measured(expected == nullptr || are_equal(found, *expected) ? 0 : 1);
  }
  Distance distance;
  const int64_t size = found.bytes / dtype_bytes(found.require_dtype(kFloatTypes));
  for (int64_t first = 0; first < size; first += kPieceElements) {
    const int64_t count = std::min(kPieceElements, size - first);
    const std::vector<float> values = finite_floats(found, first, count);
    if (expected != nullptr) distance.add(values, finite_floats(*expected, first, count));
  }
  return measured(distance.relative());
}

// All but the experts, by a name that is the same in every format: that of the float tensor.
struct Part {
  const Model* model = nullptr;
  std::string stored_name;
  bool is_quantized = false;

  [[nodiscard]] const StoredTensor& tensor() const { return model->folder().store.at(stored_name); }
  [[nodiscard]] MatrixSource matrix() const {
    return model->linear(parent_of(stored_name)).matrices[0];
  }
};

std::map<std::string, Part> parts_of(const Model& model) {
  const Inventory inventory = model.inventory();
  std::map<std::string, Part> parts;
  for (const std::string& name : inventory.tensors) parts[common_name(name)] = {&model, name};
  for (const auto* modules : {&inventory.linears, &inventory.draft_linears}) {
    for (const std::string& module : *modules)
      parts[common_name(module + ".weight")] = {&model, module + ".weight", true};
  }
  return parts;
}

Json compare(const Part& found, const Part* expected) {
  if (!found.is_quantized && (expected == nullptr || !expected->is_quantized))
    return compare(found.tensor(), expected == nullptr ? nullptr : &expected->tensor());
  if (expected == nullptr) return compare(found.matrix(), nullptr);
  const MatrixSource original = expected->matrix();
  return compare(found.matrix(), &original);
}

// Other writers drop draft layers and a cache's scales, and may repeat a tied output head.
void require_same_parts(const Model& model, const std::map<std::string, Part>& found,
                        const std::map<std::string, Part>& expected) {
  const bool is_tied = member(model.folder().config, "tie_word_embeddings") != false;
  const auto is_optional = [&](const std::string& name) {
    return is_named_as_draft(name, model.shape()) || is_cache_scale(name) ||
           (is_tied && name == "lm_head.weight");
  };
  const std::string folder = model.folder().store.folder().string();
  for (const auto& [name, part] : expected) {
    if (!found.contains(name) && !is_optional(name))
      fail(folder, ": the source's tensor ", part.stored_name, " is missing");
  }
  for (const auto& [name, part] : found) {
    if (!expected.contains(name) && !is_optional(name))
      fail(folder, ": found the tensor ", part.stored_name, ", expected only those of the source");
  }
}

void require_same_experts(const Model& model, const Model& source) {
  const auto describe = [](const ModelShape& shape) {
    const ExpertFunction& first = shape.functions[shape.sparse_layers[0]];
    return concat(shape.family->model_type, " with ", shape.experts, " experts of ", shape.hidden,
                  " x ", shape.intermediate, " in the layers ", excerpt(shape.sparse_layers),
                  first.is_plain() ? "" : " with " + first.describe());
  };
  if (describe(model.shape()) != describe(source.shape()) ||
      model.shape().sparse_layers != source.shape().sparse_layers ||
      model.shape().functions != source.shape().functions) {
    fail(model.folder().config_path.string(), ": found ", describe(model.shape()), ", expected ",
         describe(source.shape()), " as in ", source.folder().config_path.string());
  }
}

// Reading them checks them too.
void require_same_biases(const StoredBlock& found, const StoredBlock& expected) {
  if (!found.read_biases) return;
  const std::vector<float> biases = found.read_biases();
  Distance distance;
  if (expected.read_biases) distance.add(biases, expected.read_biases());
  if (distance.relative() <= error_limit({})) return;
  fail(found.matrices[kDown].name, ": found biases that are off by ", distance.relative(),
       ", expected those of ", expected.matrices[kDown].name);
}

Json compare_experts(const Model& model, const Model* source, int layer) {
  std::vector<Json> experts(model.shape().experts);
  parallel_for(std::ssize(experts), [&](int64_t index) {
    const int expert = static_cast<int>(index);
    const StoredBlock found = model.expert(layer, expert);
    const StoredBlock expected = source == nullptr ? StoredBlock{} : source->expert(layer, expert);
    require_same_biases(found, expected);
    for (const Projection projection : kProjections) {
      if (projection == kGate && !found.function.has_gate) continue;
      experts[expert][kPlainProjections[projection]] = compare(
          found.matrices[projection], source == nullptr ? nullptr : &expected.matrices[projection]);
    }
  });
  return {{"layer", layer}, {"experts", experts}};
}

}  // namespace

Json verify(const Model& model, const Model* source, const Progress& progress) {
  const std::map<std::string, Part> parts = parts_of(model);
  std::map<std::string, Part> originals;
  if (source != nullptr) {
    require_same_experts(model, *source);
    originals = parts_of(*source);
    require_same_parts(model, parts, originals);
  }

  // By their names in the files: the model may show several views of one.
  const TensorStore& store = model.folder().store;
  std::map<std::string, const StoredTensor*> stored;
  for (const std::string& name : store.names_starting_with("")) {
    const StoredTensor& tensor = store.at(name);
    stored[tensor.stored_name.empty() ? name : tensor.stored_name] = &tensor;
  }
  std::vector<const StoredTensor*> to_check;
  for (const auto& [name, tensor] : stored) {
    if (tensor->guard != nullptr) to_check.push_back(tensor);
  }

  const int64_t shares = model.shape().layers;
  const int64_t steps = (2 * shares) + std::ssize(model.shape().sparse_layers);
  int64_t done = 0;
  const auto advance = [&] {
    if (progress) progress(++done, steps);
  };
  const auto in_shares = [&](int64_t count, const std::function<void(int64_t)>& body) {
    for (int64_t share = 0; share < shares; ++share) {
      const int64_t first = count * share / shares;
      parallel_for((count * (share + 1) / shares) - first, [&](int64_t i) { body(first + i); });
      advance();
    }
  };

  Json layers = Json::array();
  for (const int layer : model.shape().sparse_layers) {
    layers.push_back(compare_experts(model, source, layer));
    advance();
  }
  const std::vector<std::pair<std::string, Part>> listed(parts.begin(), parts.end());
  std::vector<Json> errors(listed.size());
  in_shares(std::ssize(listed), [&](int64_t i) {
    const auto original = originals.find(listed[i].first);
    errors[i] =
        compare(listed[i].second, original == originals.end() ? nullptr : &original->second);
  });
  // Last, since most have been checked on the way, and are not read again.
  in_shares(std::ssize(to_check), [&](int64_t i) { to_check[i]->require_intact(); });

  Json report = {{"tensors", stored.size()}, {"checksums", to_check.size()}};
  if (source == nullptr) return report;
  report["layers"] = layers;
  report["others"] = Json::object();
  for (std::size_t i = 0; i < listed.size(); ++i) {
    if (originals.contains(listed[i].first))
      report["others"][listed[i].second.stored_name] = errors[i];
  }
  return report;
}

}  // namespace moeq
