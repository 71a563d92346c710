#include "formats/compressed_tensors/writer.hpp"

#include <algorithm>
#include <cctype>
#include <mutex>

#include "core/error.hpp"
#include "core/float_formats.hpp"
#include "core/parallel.hpp"
#include "formats/compressed_tensors/engines.hpp"
#include "formats/compressed_tensors/positive_scales.hpp"
#include "formats/compressed_tensors/scheme.hpp"

namespace moeq {
namespace {

namespace ct = compressed_tensors;

// The tensors of one module, and how a band of rows gets into them.
class ModuleWriter {
 public:
  ModuleWriter(const std::string& module, const MatrixSource& matrix,
               std::vector<TensorInfo>& tensors)
      : scheme_(matrix.scheme),
        packed_(scheme_.is_quantized() && ct::format_of(scheme_) == ct::kPacked),
        rows_per_scale_(scheme_.group_rows == 0 ? matrix.rows : scheme_.group_rows) {
    const auto add = [&](const char* suffix, DType dtype, const Shape& shape) {
      tensors.emplace_back(concat(module, ".", suffix), dtype, shape);
      return tensors.size() - 1;
    };
    const Shape size = {matrix.rows, matrix.columns};
    if (!scheme_.is_quantized()) {
      codes_ = add("weight", scheme_.unquantized_dtype(), size);
      return;
    }
    const int bits = scheme_.weight_bits();
    const int64_t groups = scheme_.groups(matrix.columns);
    const Shape grid =
        scheme_.group_rows == 0 ? Shape{1} : Shape{ceil_div(matrix.rows, rows_per_scale_), groups};
    if (is_fp4()) {
      codes_ = add("weight_packed", DType::UInt8, {matrix.rows, matrix.columns / 2});
      if (scheme_.has_tensor_scale())
        global_scale_ = add("weight_global_scale", DType::Float32, {1});
    } else if (packed_) {
      codes_ =
          add("weight_packed", DType::Int32, {matrix.rows, ceil_div(matrix.columns * bits, 32)});
      shape_ = add("weight_shape", DType::Int64, {2});
    } else {
      codes_ =
          add("weight", scheme_.weights == WeightType::Fp8 ? DType::Float8 : DType::Int8, size);
    }
    scales_ = add("weight_scale", scheme_.scale_type, grid);
    if (scheme_.zero_points) {
      zero_points_ = packs_zero_points() ? add("weight_zero_point", DType::Int32,
                                               {ceil_div(matrix.rows * bits, 32), groups})
                                         : add("weight_zero_point", DType::Int8, grid);
    }
    if (scheme_.scaling == ActivationScaling::Static) {
      const auto scale = static_cast<float>(matrix.input_scale);
      const bool fits = round_to(scheme_.scale_type, scale) == scale;
      input_scale_type_ = fits ? scheme_.scale_type : DType::Float32;
      input_scale_ = add("input_scale", input_scale_type_, {1});
    }
  }

  void write(const MatrixSource& matrix, const TensorSink& sink) const {
    if (packed_) put(sink, shape_, 0, Shape{matrix.rows, matrix.columns});
    if (scheme_.scaling == ActivationScaling::Static) {
      put_floats(sink, input_scale_, 0, {matrix.input_scale}, input_scale_type_);
    }
    parallel_for(matrix.bands(), [&](int64_t index) {
      const QuantizedRows band = matrix.read_band(index);
      if (is_fp4()) {
        write_fp4(band, index * kBandRows, matrix.name, sink);
        return;
      }
      write_codes(band, index * kBandRows, sink);
      if (scheme_.is_quantized()) write_scales(band, index * kBandRows, sink);
    });
  }

 private:
  [[nodiscard]] bool is_fp4() const { return scheme_.weights == WeightType::Fp4; }
  [[nodiscard]] bool packs_zero_points() const { return packed_ && scheme_.group_rows == 1; }

  template <class T>
  static void put(const TensorSink& sink, std::size_t tensor, int64_t first,
                  const std::vector<T>& values) {
    sink(tensor, first * int64_t{sizeof(T)}, std::as_bytes(std::span(values)));
  }

  static void put_floats(const TensorSink& sink, std::size_t tensor, int64_t first,
                         const std::vector<double>& values, DType dtype) {
    std::vector<std::byte> bytes(values.size() * dtype_bytes(dtype));
    narrow(std::vector<float>(values.begin(), values.end()), dtype, bytes.data());
    put(sink, tensor, first * dtype_bytes(dtype), bytes);
  }

  void write_fp4(const QuantizedRows& band, int64_t first_row, const std::string& name,
                 const TensorSink& sink) const {
    std::vector<std::uint8_t> pairs(band.codes.size() / 2);
    for (std::size_t i = 0; i < pairs.size(); ++i) {
      pairs[i] = band.codes[2 * i] | (band.codes[(2 * i) + 1] << 4);
    }
    put(sink, codes_, first_row * band.columns / 2, pairs);
    std::vector<std::uint8_t> scales(band.scales.size());
    std::ranges::transform(band.scales, scales.begin(), [&](double scale) {
      return float_to_byte_scale(scheme_.scale_type, static_cast<float>(scale));
    });
    put(sink, scales_, first_row * band.groups, scales);
    if (first_row > 0 || !scheme_.has_tensor_scale()) return;
    const auto divisor = static_cast<float>(1 / band.tensor_scales[0]);
    if (1.0 / divisor != band.tensor_scales[0]) {
      fail(name, ": found a tensor scale that multiplies, as ModelOpt's does, expected the ",
           "reciprocal of an fp32 number: compressed-tensors divides. moeq's own format holds it");
    }
    put(sink, global_scale_, 0, std::vector{divisor});
  }

  void write_codes(const QuantizedRows& band, int64_t first_row, const TensorSink& sink) const {
    if (!packed_) {
      put(sink, codes_, first_row * band.row_bytes(), band.codes);
      return;
    }
    const int64_t columns = band.columns;
    const int64_t row_bytes = 4 * ceil_div(columns * scheme_.weight_bits(), 32);
    std::vector<std::uint8_t> bytes(band.rows * row_bytes);
    for (int64_t row = 0; row < band.rows; ++row) {
      const std::uint8_t* from = band.row(row);
      std::uint8_t* to = &bytes[row * row_bytes];
      if (scheme_.weights == WeightType::Int8) {
        for (int64_t k = 0; k < columns; ++k) to[k] = from[k] ^ 0x80;
        continue;
      }
      for (int64_t i = 0; i < columns / 2; ++i) {
        to[i] = ((from[2 * i] & 15) | (from[(2 * i) + 1] << 4)) ^ 0x88;
      }
      if (columns % 2 != 0) to[columns / 2] = (from[columns - 1] + 8) & 15;
    }
    put(sink, codes_, first_row * row_bytes, bytes);
  }

  void write_scales(const QuantizedRows& band, int64_t first_row, const TensorSink& sink) const {
    // Rows that share a scale each have a copy of it. The first is written.
    const auto distinct = [&]<class T>(const std::vector<T>& values) {
      std::vector<T> result;
      for (int64_t row = round_up(first_row, rows_per_scale_) - first_row; row < band.rows;
           row += rows_per_scale_) {
        std::copy_n(&values[row * band.groups], band.groups, std::back_inserter(result));
      }
      return result;
    };
    const int64_t first = ceil_div(first_row, rows_per_scale_) * band.groups;
    put_floats(sink, scales_, first, distinct(band.scales), scheme_.scale_type);
    if (!scheme_.zero_points) return;
    if (!packs_zero_points()) {
      put(sink, zero_points_, first, distinct(band.zero_points));
      return;
    }
    const int bits = scheme_.weight_bits();
    std::vector<std::uint32_t> words(ceil_div(band.rows * bits, 32) * band.groups);
    for (int64_t i = 0; i < band.rows * band.groups; ++i) {
      const int64_t bit = i / band.groups * bits;
      const auto stored = static_cast<std::uint32_t>(band.zero_points[i] + (1 << (bits - 1)));
      words[(bit / 32 * band.groups) + (i % band.groups)] |= stored << (bit % 32);
    }
    put(sink, zero_points_, first_row * bits / 32 * band.groups, words);
  }

  Scheme scheme_;
  bool packed_;
  int64_t rows_per_scale_;
  DType input_scale_type_ = DType::Float32;
  // Indices of the item's tensors.
  std::size_t codes_ = 0;
  std::size_t shape_ = 0;
  std::size_t scales_ = 0;
  std::size_t zero_points_ = 0;
  std::size_t input_scale_ = 0;
  std::size_t global_scale_ = 0;
};

void require_representable(const MatrixSource& matrix) {
  const Scheme& scheme = matrix.scheme;
  if (scheme.has_two_levels()) {
    fail(matrix.name,
         ": found two-level scales, expected one level: only moeq's own format holds them");
  }
  if (scheme.hadamard_block > 1) {
    fail(matrix.name, ": found a Hadamard block of ", scheme.hadamard_block,
         ", expected 1, as --hadamard 1 makes in a scheme without -rot: moeq writes no run-time "
         "transform into "
         "compressed-tensors");
  }
  if (scheme.reordered) {
    fail(matrix.name,
         ": found reordered groups (actorder \"group\"), expected groups of neighbouring inputs: "
         "compressed-tensors no longer takes others. moeq's own format holds them");
  }
  if (scheme.power_of_two_scales) {
    fail(matrix.name,
         ": found activation scales that are rounded to powers of two (scale_fmt ue8m0), expected "
         "plain ones: compressed-tensors cannot say so. moeq's own format can");
  }
  const int64_t length = scheme.group_rows == 1 ? scheme.group_length(matrix.columns) : 1;
  const bool may_be_short = matrix.columns < length && scheme.weights != WeightType::Fp4;
  if (!may_be_short && matrix.columns % length != 0) {
    fail(matrix.name, ": found ", matrix.columns, " inputs, expected a multiple of the group size ",
         length, ": compressed-tensors has no short last group");
  }
}

// The modules of each config group, and the unquantized ones.
class Groups {
 public:
  void add(const std::string& module, const Scheme& scheme, bool is_expert) {
    if (!scheme.is_quantized()) {
      ignore(module);
      return;
    }
    const Json json = ct::group_of(scheme);
    auto group = std::ranges::find(groups_, json, &Group::json);
    if (group == groups_.end()) group = groups_.insert(group, {json, {}});
    group->modules.push_back(module);
    group->experts += is_expert ? 1 : 0;
  }

  void ignore(const std::string& module) { ignored_.insert(module); }

  // The first group takes the class, and the others full names: readers agree on that precedence.
  // transformers takes the first for that of the experts.
  Json config(const Json& kv_cache_scheme) {
    if (groups_.empty()) fail("found every module ignored, expected at least one to quantize");
    std::ranges::stable_sort(groups_, std::greater{}, [](const Group& group) {
      return std::pair(group.experts, group.modules.size());
    });
    Json groups;
    Json format = groups_[0].json["format"];
    for (Group& group : groups_) {
      group.json["targets"] = groups.empty() ? std::vector<std::string>{"Linear"} : group.modules;
      if (group.json["format"] != format) format = ct::kMixed;
      groups[concat("group_", groups.size())] = group.json;
    }
    return {{"quant_method", "compressed-tensors"},
            {"quantization_status", "compressed"},
            {"format", format},
            {"config_groups", groups},
            {"ignore", ignored_},
            {"kv_cache_scheme", kv_cache_scheme}};
  }

 private:
  struct Group {
    Json json;
    std::vector<std::string> modules;
    int64_t experts = 0;
  };

  std::vector<Group> groups_;
  std::set<std::string> ignored_;
};

// An expert or a linear layer. It is opened when needed, so that the plan holds nothing of it.
struct Block {
  std::vector<std::string> modules;
  std::function<StoredBlock()> open;
  int layer = -1;  // Of an expert.
};

std::vector<Block> blocks_of(const ModelBlocks& model, const Inventory& inventory) {
  std::vector<Block> blocks;
  const ModelShape& shape = model.shape();
  for (const int layer : shape.sparse_layers) {
    for (int expert = 0; expert < shape.experts; ++expert) {
      std::vector<std::string> modules;
      for (const char* name : shape.projections) {
        modules.push_back(concat(shape.expert_name(layer, expert), ".", name));
      }
      blocks.push_back(
          {modules, [&model, layer, expert] { return model.expert(layer, expert); }, layer});
    }
  }
  for (const auto* modules : {&inventory.linears, &inventory.draft_linears}) {
    for (const std::string& module : *modules)
      blocks.push_back({{module}, [&model, module] { return model.linear(module); }});
  }
  return blocks;
}

// If one matrix of a scheme needs zero points, all get them, so that they stay alike.
std::vector<Scheme> schemes_that_need_zero_points(const std::vector<Block>& blocks) {
  std::vector<Scheme> schemes;
  std::mutex mutex;
  const auto is_known = [&](const Scheme& scheme) {
    const std::scoped_lock lock(mutex);
    return std::ranges::count(schemes, scheme) > 0;
  };
  parallel_for(std::ssize(blocks), [&](int64_t index) {
    const StoredBlock block = blocks[index].open();
    for (const MatrixSource& matrix : block.matrices) {
      if (is_known(matrix.scheme) || !needs_zero_points(matrix)) continue;
      const std::scoped_lock lock(mutex);
      schemes.push_back(matrix.scheme);
    }
  });
  return schemes;
}

// Matches the module, and those within it.
std::string pattern_of_parent(const std::string& module) {
  std::string pattern = "re:";
  for (const unsigned char character : module) {
    if (std::ispunct(character) != 0 && character != '_') pattern += '\\';
    pattern += static_cast<char>(character);
  }
  return pattern;
}

// Whatever a reader might take for a linear layer: routers and the parts of draft layers too.
void ignore_float_modules(const ModelBlocks& model, const Inventory& inventory, Groups& groups) {
  if (std::ranges::count(inventory.linears, "lm_head") == 0) groups.ignore("lm_head");
  for (const std::string& name : inventory.tensors) {
    const std::size_t rank = model.folder().store.at(name).shape.size();
    if (rank == 3 && parent_of(name).ends_with(".experts")) {
      groups.ignore(pattern_of_parent(parent_of(name)));
    } else if (rank == 2 && name.ends_with(".weight") && name != "model.embed_tokens.weight") {
      groups.ignore(parent_of(name));
    }
  }
}

void add_float_linears(const ModelBlocks& model, const Inventory& inventory,
                       ExportedModel& exported) {
  for (const std::string& name : inventory.tensors) {
    const Shape& shape = model.folder().store.at(name).shape;
    if (leaf_of(name) == "weight" && shape.size() == 2 && !is_draft(name, model.shape()))
      exported.linears.push_back({parent_of(name), Scheme(), shape[0], shape[1]});
  }
}

// transformers would fill a routing bias that ERNIE lacks with zeros, but vLLM with nothing.
void add_absent_routing_biases(const ModelBlocks& model, const Inventory& inventory,
                               Export& result) {
  const ModelShape& shape = model.shape();
  std::set<std::string> names;
  for (const std::string& name : inventory.tensors) names.insert(common_name(name));
  for (const int layer : shape.is_ernie() ? shape.sparse_layers : std::vector<int>()) {
    const std::string name = shape.moe_name(layer) + ".moe_statics.e_score_correction_bias";
    if (names.contains(name) || !names.contains(shape.moe_name(layer) + ".gate.weight")) continue;
    result.items.push_back({{{name, DType::Float32, {1, shape.experts}}},
                            [zeros = std::vector<float>(shape.experts)](const TensorSink& sink) {
                              sink(0, 0, std::as_bytes(std::span(zeros)));
                            }});
  }
}

void heed_engines(const ExportedModel& exported, const Family& family, Export& result) {
  const std::set<std::string> obstacles = obstacles_for_vllm(exported);
  for (const std::string& obstacle : obstacles)
    result.warnings.insert("vLLM cannot run this checkpoint: " + obstacle);
  if (obstacles.empty()) result.serve_command = "vllm serve";
  // transformers stops at an implementation that it does not know, and shows its name. Engines
  // that load the experts by themselves do not look at it.
  if (would_mislead_transformers(exported, family)) {
    result.config["experts_implementation"] =
        "none: transformers would load other experts than this checkpoint's; use moeq.load_model";
  }
}

}  // namespace

void plan_compressed_tensors(const ModelBlocks& model, const Inventory& inventory,
                             const Request& /*request*/, Export& result) {
  const std::vector<Block> blocks = blocks_of(model, inventory);
  for (const Block& block : blocks) {
    const StoredBlock opened = block.open();
    std::ranges::for_each(opened.matrices, require_representable);
    if (const MatrixSource& first = opened.matrices[0];
        block.layer < 0 && first.scheme.has_tensor_scale()) {
      fail(first.name,
           ": found a dense layer in nvfp4, expected another scheme: engines join such ",
           "layers under one tensor scale. moeq's own format holds it");
    }
  }
  // What is quantized for this format has positive scales from the start.
  const std::vector<Scheme> signed_schemes =
      model.has_only_new_codes() ? std::vector<Scheme>() : schemes_that_need_zero_points(blocks);
  if (!signed_schemes.empty()) {
    result.warnings.insert(
        "some scales are negative, so the export has zero points in place of their signs, and "
        "transformers cannot load experts with zero points; `moeq quantize --format "
        "compressed-tensors` needs none");
  }
  const auto positive = [signed_schemes](const MatrixSource& matrix) {
    return with_positive_scales(matrix, std::ranges::count(signed_schemes, matrix.scheme) > 0);
  };

  Groups groups;
  ExportedModel exported{.dtype = string_at(result.config, "dtype",
                                            string_at(result.config, "torch_dtype", "bfloat16"))};
  for (const auto& [modules, open, layer] : blocks) {
    const StoredBlock block = open();
    WriteItem item;
    std::vector<ModuleWriter> writers;
    for (std::size_t i = 0; i < modules.size(); ++i) {
      const MatrixSource matrix = positive(block.matrices[i]);
      groups.add(modules[i], matrix.scheme, layer >= 0);
      writers.emplace_back(modules[i], matrix, item.tensors);
      if (is_draft(modules[i], model.shape())) continue;
      (layer >= 0 ? exported.experts[layer] : exported.linears)
          .push_back({modules[i], matrix.scheme, matrix.rows, matrix.columns});
    }
    item.produce = [open = open, writers, positive](const TensorSink& sink) {
      const StoredBlock reopened = open();
      for (std::size_t i = 0; i < writers.size(); ++i)
        writers[i].write(positive(reopened.matrices[i]), sink);
    };
    result.items.push_back(std::move(item));
    if (layer >= 0) result.end_expert();
  }
  add_absent_routing_biases(model, inventory, result);
  ignore_float_modules(model, inventory, groups);
  result.config["quantization_config"] = groups.config(model.folder().kv_cache_scheme());
  add_float_linears(model, inventory, exported);
  heed_engines(exported, *model.shape().family, result);
  result.copy_tensors(model, inventory);
}

}  // namespace moeq
