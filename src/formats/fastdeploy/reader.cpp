#include "formats/fastdeploy/reader.hpp"

#include <algorithm>
#include <array>

#include "core/error.hpp"
#include "formats/common/module_reader.hpp"
#include "formats/fastdeploy/config.hpp"
#include "formats/fastdeploy/layout.hpp"
#include "formats/fastdeploy/paddle_names.hpp"
#include "quant/recipe.hpp"

namespace moeq {
namespace {

namespace fd = fastdeploy;

// Nothing in a checkpoint names its nibble code, but each code leaves its mark. FastDeploy's sign
// and magnitude never uses nibble 0, which is zero in two's complement and -7 in Paddle's older
// bias-7 code.
void check_nibble_code(const StoredTensor& tensor, std::span<const std::uint8_t> bytes,
                       bool permuted) {
  std::array<int64_t, 16> counts{};
  for (const std::uint8_t byte : bytes) {
    ++counts[byte & 15];
    ++counts[byte >> 4];
  }
  if (permuted && (counts[0] > 0 || (counts[7] > std::ssize(bytes) && counts[15] == 0))) {
    fail(tensor.where(),
         counts[7] > counts[0] && counts[7] > 2 * counts[15]
             ? ": found Paddle's older bias-7 code, expected sign and magnitude; convert the "
               "unpermuted checkpoint instead"
             : ": found codes that are not FastDeploy's permuted ones, though is_permuted is true");
  }
  if (!permuted && counts[0] == 0 && counts[8] > 0) {
    fail(tensor.where(), ": found permuted codes, though is_permuted is false");
  }
}

// One stored projection of an expert: up_gate_proj, or down_proj.
class StoredProjection {
 public:
  StoredProjection(const TensorStore& store, const Module& module, const MixQuant& settings,
                   int hadamard_block)
      : codes_(store.at(module.tensor("quant_weight"))),
        scales_(store.at(module.tensor("weight_scale"))),
        outputs_(module.slice_rows),
        inputs_(module.columns),
        first_output_(module.first_row),
        permuted_(settings.is_permuted),
        is_static_(!settings.is_dynamic),
        units_(hadamard_block) {
    if (outputs_ % 128 != 0 || inputs_ % 128 != 0) {
      fail(codes_.where(), ": found a matrix of ", shape_text({outputs_, inputs_}),
           ", expected multiples of 128");
    }
    codes_.require_dtype({DType::Int8, DType::UInt8});
    codes_.require_shape({inputs_ / 2, outputs_});
    if (const auto written = codes_.metadata->find(fd::kHadamardKey);
        written != codes_.metadata->end() && written->second != concat(settings.hadamard_block)) {
      fail(codes_.where(), ": found weights that were written with a hadamard_block_size of ",
           written->second, ", expected ", settings.hadamard_block,
           " as in the mix_quant settings");
    }
    if (store.contains(module.tensor("activation_scale")) != is_static_) {
      fail(codes_.where(), ": found ", is_static_ ? "no" : "an",
           " activation_scale, though moe_dynamic_quant is ", is_static_ ? "not true" : "true");
    }
    settle_groups();
    scheme_ = Recipe::named("w4afp8").scheme;
    scheme_.group_size = groups_ == 1 && inputs_ > 128 ? 0 : static_cast<int>(inputs_ / groups_);
    scheme_.scale_type = DType::Float32;
    scheme_.hadamard_block = hadamard_block;
    in_context(codes_.where(), [&] { scheme_.require_runnable(inputs_); });
    if (is_static_) read_activation_scale(store.at(module.tensor("activation_scale")));
  }

  [[nodiscard]] MatrixSource source(int64_t rows) const {
    return {.name = codes_.where(),
            .scheme = scheme_,
            .rows = rows,
            .columns = inputs_,
            .input_scale =
                is_static_ ? units_.input_scale(permuted_ ? 1.0 / activation_ : activation_) : 0,
            .read = *this};
  }

  QuantizedRows operator()(int64_t first, int64_t count) const {
    QuantizedRows band(scheme_, count, inputs_);
    read_codes(first_output_ + first, band);
    read_scales(first_output_ + first, band);
    return band;
  }

 private:
  void settle_groups() {
    scales_.require_dtype(kFloatTypes);
    const Shape& shape = scales_.shape;
    const int64_t tiles = inputs_ / 128;
    if (shape == Shape{outputs_} && is_static_) return;
    if (permuted_) {
      groups_ = tiles;
      if (shape == Shape{outputs_ / 128, tiles, 128}) return;
    } else if (shape.size() == 2) {
      groups_ = shape[is_static_ ? 0 : 1];
      if (shape[is_static_ ? 1 : 0] == outputs_ && groups_ > 0 && tiles % groups_ == 0) return;
    }
    const Shape grouped = is_static_ ? Shape{tiles, outputs_} : Shape{outputs_, tiles};
    fail(scales_.where(), ": found the shape ", shape_text(shape), ", expected ",
         shape_text(permuted_ ? Shape{outputs_ / 128, tiles, 128} : grouped),
         is_static_ ? " or " + shape_text({outputs_}) : "", ", since is_permuted is ",
         permuted_ ? "true" : "false");
  }

  void read_activation_scale(const StoredTensor& tensor) {
    if (!tensor.shape.empty()) tensor.require_shape({1});
    activation_ = tensor.read_scale(0);
    if (!std::isnormal(activation_) || activation_ < 0) {
      fail(tensor.where(), ": found ", activation_, ", expected a positive, finite number");
    }
    scheme_.scaling = ActivationScaling::Static;
  }

  void read_codes(int64_t first, QuantizedRows& band) const {
    const int64_t width = inputs_ / 2;
    const auto bytes =
        permuted_
            ? codes_.read_elements<std::uint8_t>(first * width, band.rows * width)
            : codes_.transposed(first, band.rows).read_elements<std::uint8_t>(0, band.rows * width);
    check_nibble_code(codes_, bytes, permuted_);
    // Rows are whole runs of 64 inputs, so the band is one long row.
    for (int64_t i = 0; i < std::ssize(bytes); ++i) {
      if (permuted_) {
        band.codes[fd::high_input_of_byte(i)] = fd::from_sign_magnitude(bytes[i] >> 4);
        band.codes[fd::high_input_of_byte(i) + 32] = fd::from_sign_magnitude(bytes[i] & 15);
      } else {
        band.codes[2 * i] = fd::from_twos_complement(bytes[i] & 15);
        band.codes[(2 * i) + 1] = fd::from_twos_complement(bytes[i] >> 4);
      }
    }
  }

  // A band is one of the scales' tiles of 128 outputs.
  void read_scales(int64_t first, QuantizedRows& band) const {
    const int64_t count = band.rows * groups_;
    const bool by_group = is_static_ && !permuted_;
    const std::vector<float> stored =
        by_group ? scales_.transposed(first, band.rows).read_floats(0, count)
                 : scales_.read_floats(first * groups_, count);
    const double factor =
        is_static_ ? double{fd::kStaticDivisor} * activation_ : fd::kDynamicDivisor;
    for (int64_t i = 0; i < count; ++i) {
      band.scales[i] = units_.weight_scale(
          permuted_ ? factor * stored[fd::permuted_scale_index(i / groups_, i % groups_, groups_)]
                    : stored[i]);
    }
  }

  const StoredTensor& codes_;
  const StoredTensor& scales_;
  int64_t outputs_;
  int64_t inputs_;
  int64_t first_output_;
  bool permuted_;
  bool is_static_;
  fd::Units units_;
  int64_t groups_ = 1;
  float activation_ = 1;  // As stored: a, or if permuted its reciprocal.
  Scheme scheme_;
};

class FastDeployReader final : public ModuleReader {
 public:
  FastDeployReader(const Folder& folder, MixQuant settings, bool are_requested)
      : ModuleReader(folder),
        settings_(std::move(settings)),
        experts_are_stored_(has_fastdeploy_experts(folder)),
        are_requested_(are_requested) {}

  [[nodiscard]] std::string format() const override { return "fastdeploy"; }
  [[nodiscard]] bool has_float_experts() const override { return !experts_are_stored_; }
  [[nodiscard]] bool is_described_by_request() const override { return are_requested_; }

  [[nodiscard]] StoredBlock expert(int layer, int expert) const override {
    if (!experts_are_stored_) return ModuleReader::expert(layer, expert);
    const ModelShape& shape = folder().shape;
    const std::string name = shape.expert_name(layer, expert);
    const int64_t size = shape.intermediate;
    const std::array<Module, 3> modules = {Module{.name = name + ".up_gate_proj",
                                                  .rows = size,
                                                  .columns = shape.hidden,
                                                  .slice_rows = 2 * size},
                                           Module{.name = name + ".up_gate_proj",
                                                  .rows = size,
                                                  .columns = shape.hidden,
                                                  .slice_rows = 2 * size,
                                                  .first_row = size},
                                           Module{.name = name + ".down_proj",
                                                  .rows = shape.hidden,
                                                  .columns = size,
                                                  .slice_rows = shape.hidden}};
    StoredBlock block;
    for (const Projection projection : kProjections) {
      const Module& module = modules[projection];
      const int block_size = projection == kDown ? settings_.hadamard_block : 1;
      block.matrices.push_back(
          StoredProjection(store(), module, settings_, block_size).source(module.rows));
      for (const char* kind : {"quant_weight", "weight_scale", "activation_scale"}) {
        if (store().contains(module.tensor(kind))) block.tensors.push_back(module.tensor(kind));
      }
    }
    refuse_other_tensors(name, block);
    return block;
  }

 private:
  [[nodiscard]] StoredMatrix open(const Module& module) const override {
    if (!store().contains(module.tensor("quant_weight"))) return open_unquantized(store(), module);
    const StoredTensor& codes = store().at(module.tensor("quant_weight"));
    if (settings_.dense.empty() || module.rows != 0 || codes.stored_columns == 0) {
      fail(codes.where(),
           ": found quantized weights, expected them only in Paddle-style dense layers, "
           "with dense_quant_type block_wise_fp8");
    }
    codes.require_dtype({DType::Float8, DType::Int8, DType::UInt8});
    // The blocks are those of the fused matrix.
    int64_t first_output = 0;
    for (const std::string& member : paddle_place(module.name).members) {
      if (member == module.name ||
          store().at(member + ".quant_weight").stored_name != codes.stored_name)
        break;
      first_output += store().at(member + ".quant_weight").shape[0];
    }
    const StoredTensor& scales = store().at(module.tensor("weight_scale"));
    scales.require_dtype(kFloatTypes);
    scales.require_shape({ceil_div(codes.shape[1], 128), ceil_div(codes.stored_columns, 128)});

    Scheme scheme = Recipe::named("fp8-block").scheme;
    scheme.scale_type = DType::Float32;
    if (first_output % 128 != 0) scheme.group_rows = 1;
    const auto read = [&codes, &scales, scheme, first_output](int64_t first, int64_t count) {
      QuantizedRows band(scheme, count, codes.shape[1]);
      codes.read(first * band.columns, std::as_writable_bytes(std::span(band.codes)));
      const std::vector<float> grid = scales.read_floats(0, scales.shape[0] * scales.shape[1]);
      for (int64_t i = 0; i < count * band.groups; ++i) {
        const int64_t output = first_output + first + (i / band.groups);
        band.scales[i] = grid[(i % band.groups * scales.shape[1]) + (output / 128)];
      }
      return band;
    };
    return {{.name = codes.where(),
             .scheme = scheme,
             .rows = codes.shape[0],
             .columns = codes.shape[1],
             .read = read},
            {codes.name, scales.name}};
  }

  MixQuant settings_;
  bool experts_are_stored_;
  bool are_requested_;  // The settings.
};

}  // namespace

std::unique_ptr<Reader> open_fastdeploy(const Folder& folder, const MixQuant& settings,
                                        bool are_requested) {
  return std::make_unique<FastDeployReader>(folder, settings, are_requested);
}

bool has_fastdeploy_experts(const Folder& folder) {
  return std::ranges::any_of(folder.shape.sparse_layers, [&](int layer) {
    return folder.store.contains(folder.shape.expert_name(layer, 0) + ".down_proj.quant_weight");
  });
}

}  // namespace moeq
