#include "formats/fastdeploy/writer.hpp"

#include <algorithm>

#include "core/error.hpp"
#include "core/parallel.hpp"
#include "formats/fastdeploy/config.hpp"
#include "formats/fastdeploy/layout.hpp"
#include "formats/fastdeploy/paddle_names.hpp"

namespace moeq {
namespace {

namespace fd = fastdeploy;

using Bytes = std::vector<std::uint8_t>;

// (member, band, the band's first output in the fused matrix), to that band's rows.
using BandEncoder = std::function<Bytes(std::size_t, int64_t, int64_t)>;

int64_t total_rows(const BlockSource& members) {
  int64_t rows = 0;
  for (const MatrixSource& member : members) rows += member.rows;
  return rows;
}

// Writes tensor 0 as [width][outputs of all members], from rows of `width` elements of `size`
// bytes.
void write_transposed(const BlockSource& members, int64_t width, int64_t size,
                      const BandEncoder& encode, const TensorSink& sink) {
  constexpr int64_t kStripBytes = int64_t{64} << 20;
  const int64_t bands_per_strip = std::max<int64_t>(1, kStripBytes / (kBandRows * width * size));
  const int64_t outputs = total_rows(members);
  int64_t first_output = 0;
  for (std::size_t member = 0; member < members.size(); ++member) {
    for (int64_t band = 0; band < members[member].bands(); band += bands_per_strip) {
      const int64_t rows =
          std::min(bands_per_strip * kBandRows, members[member].rows - (band * kBandRows));
      std::vector<std::byte> strip(width * rows * size);
      parallel_for(ceil_div(rows, kBandRows), [&](int64_t i) {
        const Bytes bytes = encode(member, band + i, first_output + (i * kBandRows));
        transpose(bytes.data(), std::ssize(bytes) / size / width, width, size,
                  &strip[i * kBandRows * size], rows);
      });
      for (int64_t line = 0; line < width; ++line) {
        sink(0, ((line * outputs) + first_output) * size,
             std::span(strip).subspan(line * rows * size, rows * size));
      }
      first_output += rows;
    }
  }
}

void put(const TensorSink& sink, std::size_t tensor, const std::vector<float>& values) {
  sink(tensor, 0, std::as_bytes(std::span(values)));
}

void refuse_lowest_code(const QuantizedRows& rows, const std::string& name) {
  if (std::ranges::count(rows.codes, static_cast<std::uint8_t>(-8)) > 0) {
    fail(name,
         ": found the code -8, which FastDeploy would turn into 0; expected -7 to 7, as "
         "--rounding fastdeploy makes");
  }
}

// up_gate_proj or down_proj of one expert.
class ProjectionWriter {
 public:
  ProjectionWriter(BlockSource members, bool permuted)
      : members_(std::move(members)),
        scheme_(members_[0].scheme),
        outputs_(total_rows(members_)),
        inputs_(members_[0].columns),
        groups_(scheme_.groups(inputs_)),
        permuted_(permuted),
        is_static_(scheme_.scaling == ActivationScaling::Static),
        stored_groups_(permuted && !is_static_ ? inputs_ / 128 : groups_) {}

  [[nodiscard]] std::vector<TensorInfo> tensors(const std::string& module) const {
    Shape scales =
        permuted_ ? Shape{outputs_ / 128, stored_groups_, 128} : Shape{outputs_, groups_};
    if (is_static_) scales = groups_ == 1 ? Shape{outputs_} : Shape{groups_, outputs_};
    std::vector<TensorInfo> result = {
        {module + ".quant_weight", DType::Int8, {inputs_ / 2, outputs_}},
        {module + ".weight_scale", DType::Float32, scales}};
    if (is_static_) result.emplace_back(module + ".activation_scale", DType::Float32, Shape{1});
    return result;
  }

  void write(const TensorSink& sink) const {
    const fd::Units units(scheme_.hadamard_block);
    const float activation = units.input_maximum(members_[0].input_scale);
    std::vector<float> scales(outputs_ * stored_groups_);
    const auto encode = [&](std::size_t member, int64_t band, int64_t first_output) {
      const QuantizedRows rows = members_[member].read_band(band);
      for (int64_t i = 0; i < rows.rows * stored_groups_; ++i) {
        const int64_t row = i / stored_groups_;
        const int64_t group = i % stored_groups_;
        float value =
            units.weight_maximum(rows.scales[(row * groups_) + (group * groups_ / stored_groups_)]);
        if (permuted_)
          value = is_static_ ? value / fd::kStaticDivisor / (1 / activation)
                             : value / fd::kDynamicDivisor;
        scales[scale_index(first_output + row, group)] = value;
      }
      return encode_codes(rows, members_[member].name);
    };
    if (permuted_) {
      const int64_t bands = members_[0].bands();
      parallel_for(outputs_ / kBandRows, [&](int64_t i) {
        const Bytes bytes = encode(i / bands, i % bands, i * kBandRows);
        sink(0, i * std::ssize(bytes), std::as_bytes(std::span(bytes)));
      });
    } else {
      write_transposed(members_, inputs_ / 2, 1, encode, sink);
    }
    put(sink, 1, scales);
    if (is_static_) put(sink, 2, {permuted_ ? 1 / activation : activation});
  }

 private:
  [[nodiscard]] int64_t scale_index(int64_t output, int64_t group) const {
    if (permuted_) return fd::permuted_scale_index(output, group, stored_groups_);
    return is_static_ ? (group * outputs_) + output : (output * groups_) + group;
  }

  [[nodiscard]] Bytes encode_codes(const QuantizedRows& rows, const std::string& name) const {
    const auto code = [&](int64_t index) {
      return int{static_cast<std::int8_t>(rows.codes[index])};
    };
    refuse_lowest_code(rows, name);
    Bytes bytes(rows.codes.size() / 2);
    for (int64_t i = 0; i < std::ssize(bytes); ++i) {
      const int64_t high = fd::high_input_of_byte(i);
      bytes[i] = permuted_ ? (fd::to_sign_magnitude(code(high)) << 4) |
                                 fd::to_sign_magnitude(code(high + 32))
                           : fd::unpermuted_byte(code(2 * i), code((2 * i) + 1));
    }
    return bytes;
  }

  BlockSource members_;
  Scheme scheme_;
  int64_t outputs_;
  int64_t inputs_;
  int64_t groups_;
  bool permuted_;
  bool is_static_;
  int64_t stored_groups_;
};

// One config describes all experts, so they must be alike.
void require_representable(const BlockSource& expert, const MixQuant& settings) {
  for (const Projection projection : kProjections) {
    const MatrixSource& matrix = expert[projection];
    const Scheme& scheme = matrix.scheme;
    const int block = projection == kDown ? settings.hadamard_block : 1;
    const bool is_w4afp8 = scheme.weights == WeightType::Int4 &&
                           scheme.activations == ActivationType::Fp8 &&
                           scheme.group_size % 128 == 0 && !scheme.zero_points;
    if (!is_w4afp8 || scheme.reordered || scheme.hadamard_block != block ||
        (scheme.scaling == ActivationScaling::PerToken) != settings.is_dynamic) {
      fail(matrix.name, ": found ", scheme.describe(),
           ", expected w4afp8, the same in every expert, for FastDeploy");
    }
    if (matrix.columns % 128 != 0 || matrix.columns % scheme.group_length(matrix.columns) != 0) {
      fail(matrix.name, ": found ", matrix.columns,
           " inputs, expected whole groups and a multiple of 128 for FastDeploy");
    }
    if (settings.is_permuted && !settings.is_dynamic && scheme.groups(matrix.columns) > 1) {
      fail(matrix.name, ": found ", scheme.describe(),
           ", expected one scale per row, which is all that FastDeploy's ",
           "permuted static form holds; the format fastdeploy-unpermuted holds groups");
    }
  }
  if (settings.hadamard_block < 128) {
    fail(expert[kDown].name, ": found a Hadamard block of ", settings.hadamard_block,
         ", expected 128 to 1024 for FastDeploy");
  }
  if (!layout_of(expert).is_fused())
    fail(expert[kUp].name, ": found gate and up quantized differently, expected them alike");
}

void write_block_fp8(const BlockSource& members, const TensorSink& sink) {
  const int64_t outputs = total_rows(members);
  const int64_t groups = ceil_div(members[0].columns, 128);
  std::vector<float> of_row(outputs * groups);
  write_transposed(
      members, members[0].columns, 1,
      [&](std::size_t member, int64_t band, int64_t first_output) {
        QuantizedRows rows = members[member].read_band(band);
        std::ranges::copy(rows.scales, &of_row[first_output * groups]);
        return std::move(rows.codes);
      },
      sink);
  const int64_t blocks = ceil_div(outputs, 128);
  std::vector<float> scales(groups * blocks);
  for (int64_t i = 0; i < outputs * groups; ++i) {
    const int64_t output = i / groups;
    float& scale = scales[(i % groups * blocks) + (output / 128)];
    if (output % 128 != 0 && scale != of_row[i]) {
      fail(members[0].name, ": found two scales in one block of the fused matrix, at output ",
           output, "; expected parts whose sizes are multiples of 128");
    }
    scale = of_row[i];
  }
  put(sink, 1, scales);
}

WriteItem plan_matrix(const PaddlePlace& place, const BlockSource& members) {
  const MatrixSource& first = members[0];
  const Scheme& scheme = first.scheme;
  int64_t first_output = 0;
  for (const MatrixSource& member : members) {
    const bool is_block_fp8 =
        member.scheme.weights == WeightType::Fp8 &&
        member.scheme.scaling == ActivationScaling::PerGroup && member.scheme.group_size == 128 &&
        member.scheme.hadamard_block == 1 && !member.scheme.power_of_two_scales;
    if (member.columns != first.columns || member.scheme.weights != scheme.weights ||
        (scheme.is_quantized() && !is_block_fp8)) {
      fail(member.name, ": found ", member.scheme.describe(), " ",
           shape_text({member.rows, member.columns}),
           ", expected float or fp8-block weights like the rest of ", place.module);
    }
    if (member.scheme.group_rows > 1 && first_output % 128 != 0) {
      fail(member.name, ": found blocks that would start at output ", first_output, " of ",
           place.module, ", expected parts whose sizes are multiples of 128");
    }
    first_output += member.rows;
  }
  const Shape shape = {first.columns, total_rows(members)};
  if (scheme.is_quantized()) {
    return {{{place.module + ".quant_weight", DType::Float8, shape},
             {place.module + ".weight_scale",
              DType::Float32,
              {ceil_div(shape[0], 128), ceil_div(shape[1], 128)}}},
            [members](const TensorSink& sink) { write_block_fp8(members, sink); }};
  }
  return {{{place.module + ".weight", scheme.unquantized_dtype(), shape}},
          [members](const TensorSink& sink) {
            write_transposed(
                members, members[0].columns, members[0].scheme.weight_bits() / 8,
                [&](std::size_t member, int64_t band, int64_t) {
                  return members[member].read_band(band).codes;
                },
                sink);
          }};
}

WriteItem plan_renamed(const StoredTensor& tensor) {
  if (tensor.name.ends_with(".bias")) {
    fail(tensor.where(), ": found a bias, expected none: FastDeploy's ERNIE-4.5 would not add it");
  }
  WriteItem item = copy_of(tensor);
  item.tensors[0].name = paddle_name(common_name(tensor.name));
  return item;
}

// Returns whether the dense layers are stored quantized.
bool plan_dense(const ModelBlocks& model, const Inventory& inventory,
                std::vector<WriteItem>& items) {
  std::vector<std::string> names = inventory.tensors;
  for (const std::string& module : inventory.linears) names.push_back(module + ".weight");
  const bool stored = !inventory.linears.empty();
  for (const std::string& module : inventory.draft_linears) {
    if (!stored || !is_linear_module(module) || module.find(".experts.") != std::string::npos) {
      fail(model.linear(module).matrices[0].name,
           ": found a quantized part of a draft layer, expected floats: FastDeploy's format holds "
           "only its dense layers quantized, and only if the model's are");
    }
    names.push_back(module + ".weight");
  }
  std::set<std::string> planned;
  for (const std::string& name : names) {
    const PaddlePlace place = paddle_place(parent_of(name));
    if (leaf_of(name) != "weight" || !place.is_transposed) {
      items.push_back(plan_renamed(model.folder().store.at(name)));
      continue;
    }
    if (!planned.insert(place.module).second) continue;
    BlockSource members;
    for (const std::string& member : place.members)
      members.push_back(model.linear(member).matrices[0]);
    const bool is_dense_layer =
        is_linear_module(place.members[0]) && name.starts_with("model.layers.");
    if (!is_draft(name, model.shape()) &&
        members[0].scheme.is_quantized() != (stored && is_dense_layer)) {
      fail(members[0].name, ": found ", members[0].scheme.describe(),
           ", but FastDeploy quantizes either all dense layers or none, and never the output head");
    }
    items.push_back(plan_matrix(place, members));
  }
  return stored;
}

}  // namespace

void plan_fastdeploy(const ModelBlocks& model, const Inventory& inventory, MixQuant settings,
                     Export& result) {
  const ModelShape& shape = model.shape();
  in_context(model.folder().config_path.string(),
             [&] { fd::translate_config(result.config, shape, model.folder().store); });
  const Scheme down = model.expert(shape.sparse_layers[0], 0).matrices[kDown].scheme;
  settings.hadamard_block = down.hadamard_block;
  settings.is_dynamic = down.scaling == ActivationScaling::PerToken;
  for (const int layer : shape.sparse_layers) {
    for (int expert = 0; expert < shape.experts; ++expert) {
      const BlockSource matrices = model.expert(layer, expert).matrices;
      require_representable(matrices, settings);
      // A rounding that uses the code does so everywhere.
      if (expert == 0 && !model.has_only_new_codes())
        refuse_lowest_code(matrices[kGate].read_band(0), matrices[kGate].name);
      for (const Projection projection : {kGate, kDown}) {
        const auto writer_of = [projection,
                                permuted = settings.is_permuted](const BlockSource& all) {
          return ProjectionWriter(
              projection == kDown ? BlockSource{all[kDown]} : BlockSource{all[kGate], all[kUp]},
              permuted);
        };
        const std::string module =
            concat(shape.expert_name(layer, expert), ".", kPlainProjections[projection]);
        result.items.push_back({writer_of(matrices).tensors(paddle_place(module).module),
                                [&model, layer, expert, writer_of](const TensorSink& sink) {
                                  writer_of(model.expert(layer, expert).matrices).write(sink);
                                }});
      }
      result.end_expert();
    }
  }
  settings.dense_is_stored = plan_dense(model, inventory, result.items);
  if (settings.dense_is_stored) settings.dense = "block_wise_fp8";
  settings.write_to(result.config);
  result.shards.metadata[fd::kHadamardKey] = concat(settings.hadamard_block);
  result.shards.always_index = true;
}

}  // namespace moeq
