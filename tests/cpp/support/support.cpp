#include "support/support.hpp"

#include <malloc.h>

#include <algorithm>
#include <cstring>
#include <numeric>

#include "core/float_formats.hpp"
#include "core/tensor.hpp"
#include "quant/hadamard.hpp"

namespace moeq::testing {
namespace {

float code_size(WeightType type) {
  if (type == WeightType::Int4) return 5.0F;
  return type == WeightType::Int8 ? 75.0F : 100.0F;
}

std::vector<BlockLayout> layouts_of(const std::vector<BlockSource>& blocks,
                                    const ExpertFunction& function) {
  std::vector<BlockLayout> layouts(blocks.size());
  std::ranges::transform(blocks, layouts.begin(),
                         [&](const BlockSource& block) { return layout_of(block, function); });
  return layouts;
}

void fill_fp4(QuantizedRows& plain, Random& random) {
  const double size = 1 / (3 * std::sqrt(static_cast<double>(plain.columns)));
  for (std::uint8_t& code : plain.codes) code = random() % 16;
  for (double& scale : plain.scales) {
    // Every FP8 number but NaN, of which the large ones count.
    scale = plain.scheme.has_tensor_scale()
                ? fp8_to_float(static_cast<std::uint8_t>((random() % 0x7F) | (random() & 0x80)))
                : std::ldexp(1.0, std::ilogb(size) + 1 - static_cast<int>(random() % 4));
  }
  std::ranges::fill(plain.tensor_scales,
                    size / std::uniform_real_distribution<double>(80, 160)(random));
}

void fill_quantized(QuantizedRows& plain, Random& random) {
  const Scheme& scheme = plain.scheme;
  const auto random_code = [&] {
    const auto byte = static_cast<std::int8_t>(random());
    return static_cast<std::int8_t>(scheme.weights == WeightType::Int4 ? byte >> 4 : byte);
  };
  std::normal_distribution<float> normal;
  for (std::uint8_t& code : plain.codes) {
    code = scheme.weights == WeightType::Fp8 ? float_to_fp8(100 * normal(random)) : random_code();
  }
  for (std::int8_t& zero_point : plain.zero_points) zero_point = random_code();
  const float size = 1 / code_size(scheme.weights) / std::sqrt(static_cast<float>(plain.columns));
  if (scheme.has_two_levels()) {
    for (double& scale : plain.scales) scale = decode_multiplier(static_cast<int>(random() % 16));
    for (double& scale : plain.tensor_scales)
      scale =
          round_to(DType::BFloat16, size / std::uniform_real_distribution<float>(6, 24)(random));
    return;
  }
  for (double& scale : plain.scales) {
    scale = random() % 50 == 0 ? 0.0F : round_to(scheme.scale_type, size * normal(random));
  }
}

}  // namespace

const std::vector<NamedScheme>& all_schemes() {
  constexpr auto kInt4 = WeightType::Int4;
  constexpr auto kInt8 = WeightType::Int8;
  constexpr auto kFp8 = WeightType::Fp8;
  constexpr auto kA8 = ActivationType::Int8;
  constexpr auto kAFp8 = ActivationType::Fp8;
  constexpr auto kStatic = ActivationScaling::Static;
  // clang-format off
  static const std::vector<NamedScheme> schemes = {
      {"w4afp8", {.weights = kInt4, .group_size = 128, .activations = kAFp8}},
      {"w4afp8_static", {.weights = kInt4, .group_size = 128, .scale_type = DType::Float32,
                         .activations = kAFp8, .scaling = kStatic}},
      {"w4afp8_g32", {.weights = kInt4, .group_size = 32, .activations = kAFp8}},
      {"w4a8", {.weights = kInt4, .group_size = 256, .activations = kA8}},
      {"w8a8", {.weights = kInt8, .activations = kA8}},
      {"w8a8_static", {.weights = kInt8, .scale_type = DType::Float16, .activations = kA8,
                       .scaling = kStatic}},
      {"w8a8_g128", {.weights = kInt8, .group_size = 128, .activations = kA8}},
      {"fp8_channel", {.weights = kFp8, .activations = kAFp8}},
      {"fp8_block", {.weights = kFp8, .group_size = 128, .scale_type = DType::Float32,
                     .activations = kAFp8, .scaling = ActivationScaling::PerGroup}},
      {"w4a16", {.weights = kInt4, .group_size = 128}},
      {"w4a16_zero_points", {.weights = kInt4, .group_size = 128, .zero_points = true,
                             .reordered = true}},
      {"w4a16_g64", {.weights = kInt4, .group_size = 64, .scale_type = DType::Float16}},
      {"w4a16_g32_reordered", {.weights = kInt4, .group_size = 32, .zero_points = true,
                               .reordered = true}},
      {"w4a16_g32", {.weights = kInt4, .group_size = 32}},
      {"awq_g32", {.weights = kInt4, .group_size = 32, .scale_type = DType::Float16,
                   .zero_points = true, .narrow_scales = true}},
      {"gptq_g128_reordered", {.weights = kInt4, .group_size = 128, .scale_type = DType::Float16,
                               .reordered = true, .narrow_scales = true}},
      {"gptq_int8", {.weights = kInt8, .group_size = 128, .scale_type = DType::Float16,
                     .narrow_scales = true}},
      {"w4a16_g16", {.weights = kInt4, .group_size = 16}},
      {"w8a16_g32_zero_points", {.weights = kInt8, .group_size = 32, .zero_points = true}},
      {"wfp8a16", {.weights = kFp8}},
      {"wfp8a16_g32", {.weights = kFp8, .group_size = 32}},
      {"w4a8_fine", {.weights = kInt4, .group_size = 32, .scale_type = DType::Int8,
                     .activations = kA8}},
      {"mxfp4", {.weights = WeightType::Fp4, .group_size = 32, .scale_type = DType::UInt8}},
      {"nvfp4", {.weights = WeightType::Fp4, .group_size = 16, .scale_type = DType::Float8}},
      {"bf16", {.weights = WeightType::BFloat16}},
      {"fp16", {.weights = WeightType::Float16}},
  };
  // clang-format on
  return schemes;
}

Scheme scheme_named(const std::string& name) {
  return std::ranges::find(all_schemes(), name, &NamedScheme::name)->scheme;
}

LayerLayout layout_for(const Scheme& scheme, int64_t hidden, int64_t intermediate, int experts) {
  return LayerLayout(std::vector(
      experts, BlockLayout::expert({scheme, scheme, scheme}, hidden, intermediate, true)));
}

MatrixSource random_matrix(const Scheme& scheme, int64_t rows, int64_t columns, Random& random) {
  auto plain = std::make_shared<QuantizedRows>(scheme, rows, columns);
  if (scheme.weights == WeightType::Fp4) {
    fill_fp4(*plain, random);
  } else if (scheme.is_quantized()) {
    fill_quantized(*plain, random);
  } else {
    std::normal_distribution<float> normal(0, 1 / std::sqrt(static_cast<float>(columns)));
    std::vector<float> weights(rows * columns);
    for (float& weight : weights) weight = normal(random);
    narrow(weights, scheme.unquantized_dtype(), plain->codes.data());
  }

  MatrixSource source{.name = "random", .scheme = scheme, .rows = rows, .columns = columns};
  if (scheme.scaling == ActivationScaling::Static) {
    // Clips at 3 to 5, which some inputs pass.
    source.input_scale = std::uniform_real_distribution<float>(3, 5)(random) /
                         (scheme.activations == ActivationType::Fp8 ? 448.0F : 127.0F);
  }
  if (scheme.reordered) {
    for (int k = 0; k < columns; ++k) source.group_of_input.push_back(k / scheme.group_size);
    std::ranges::shuffle(source.group_of_input, random);
  }
  source.read = [plain](int64_t first, int64_t count) {
    QuantizedRows band(plain->scheme, count, plain->columns);
    const auto copy = [&](const auto& from, auto& to) {
      std::copy_n(from.begin() + (first * std::ssize(to) / count), to.size(), to.begin());
    };
    copy(plain->codes, band.codes);
    copy(plain->scales, band.scales);
    copy(plain->zero_points, band.zero_points);
    copy(plain->tensor_scales, band.tensor_scales);
    return band;
  };
  return source;
}

Layer::Layer(std::vector<BlockSource> blocks, const ExpertFunction& function)
    : sources(std::move(blocks)),
      layout(layouts_of(sources, function)),
      bytes(host_buffer(layout.bytes())) {
  std::memset(bytes.get(), 0xFF, layout.bytes());
  for (int e = 0; e < layout.experts(); ++e) {
    Random random(e);
    std::vector<float>& own = biases.emplace_back(layout.block(e).biases());
    for (float& bias : own) bias = std::normal_distribution<float>(0, 0.5F)(random);
    pack_block(sources[e], layout.block(e), bytes.get() + layout.offset(e), own);
  }
}

Layer Layer::scattered(Random& random) const {
  constexpr int64_t kMostGap = 4096;
  Layer result = *this;
  result.size = layout.bytes() + (layout.experts() * kMostGap);
  result.base = round_up(result.size / 2, 16);
  result.bytes = host_buffer(result.size);
  std::memset(result.bytes.get(), 0xFF, result.size);
  std::vector<int> order(layout.experts());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, random);
  int64_t offset = 0;
  for (const int e : order) {
    offset += 16 * static_cast<int64_t>(random() % (kMostGap / 16));
    std::memcpy(result.bytes.get() + offset, bytes.get() + layout.offset(e), layout.block(e).bytes);
    result.addresses[e].offset = offset - result.base;
    offset += layout.block(e).bytes;
  }
  return result;
}

Layer Layer::of_two_codes(Scheme scheme, int first, int second) {
  scheme.scaling = ActivationScaling::Static;
  MatrixSource matrix{.scheme = scheme, .rows = 2, .columns = 256, .input_scale = 1};
  matrix.read = [=](int64_t /*first_row*/, int64_t /*count*/) {
    QuantizedRows rows(scheme, 2, 256);
    std::memset(rows.row(0), first, 256);
    std::memset(rows.row(1), second, 256);
    std::ranges::fill(rows.scales, 1);
    return rows;
  };
  return Layer({{matrix}});
}

BlockSource Layer::expert(const Scheme& scheme, int64_t hidden, int64_t intermediate,
                          Random& random) {
  Scheme down = scheme;
  if (scheme.is_quantized() && !scheme.reordered) {
    down.hadamard_block = default_hadamard_block(intermediate);
  }
  BlockSource block = {random_matrix(scheme, intermediate, hidden, random),
                       random_matrix(scheme, intermediate, hidden, random),
                       random_matrix(down, hidden, intermediate, random)};
  block[kUp].input_scale = block[kGate].input_scale;
  block[kUp].group_of_input = block[kGate].group_of_input;
  return block;
}

Layer Layer::uniform(const Scheme& scheme, int experts, int64_t hidden, int64_t intermediate,
                     Random& random) {
  std::vector<BlockSource> blocks(experts);
  for (BlockSource& block : blocks) block = expert(scheme, hidden, intermediate, random);
  return Layer(std::move(blocks));
}

Layer Layer::mixed(int64_t hidden, int64_t intermediate, Random& random) {
  std::vector<BlockSource> blocks;
  for (const NamedScheme& named : all_schemes()) {
    blocks.push_back(expert(named.scheme, hidden, intermediate, random));
  }
  const auto unfused = [&](const char* gate, const char* up, const char* down) {
    blocks.push_back({random_matrix(scheme_named(gate), intermediate, hidden, random),
                      random_matrix(scheme_named(up), intermediate, hidden, random),
                      random_matrix(scheme_named(down), hidden, intermediate, random)});
  };
  unfused("w8a8", "fp8_block", "bf16");
  unfused("w4a16_g32_reordered", "w4a16_g32_reordered", "w4a16");
  return Layer(std::move(blocks));
}

Inputs::Inputs(const LayerLayout& layout, int64_t tokens, int top_k, Random& random, DType dtype)
    : tokens(tokens), top_k(top_k), columns(layout.inputs()), dtype(dtype), x(tokens * columns) {
  std::normal_distribution<float> normal;
  for (int64_t i = 0; i < tokens * columns; ++i) set(0, i, normal(random));
  for (int64_t slot = 0; slot < tokens * top_k && !layout.is_dense(); ++slot) {
    ids.push_back(static_cast<int>(random() % layout.experts()));
    weights.push_back(std::uniform_real_distribution<float>(0.1F, 1)(random));
  }
}

void Inputs::set(int64_t token, int64_t column, float value) {
  narrow({&value, 1}, dtype, &x[(token * columns) + column]);
}

Batch Inputs::batch(void* y) const {
  return {.tokens = tokens,
          .top_k = top_k,
          .dtype = dtype,
          .x = x.data(),
          .y = y,
          .ids = ids.empty() ? nullptr : ids.data(),
          .weights = ids.empty() ? nullptr : weights.data()};
}

std::vector<float> Output::row(int64_t token) const {
  std::vector<float> values(columns);
  widen(&bits[token * columns], dtype, values);
  return values;
}

Output poisoned_output(const LayerLayout& layout, const Inputs& inputs) {
  return {layout.outputs(), inputs.dtype,
          std::vector<std::uint16_t>(inputs.tokens * layout.outputs(), 0xFFFF)};
}

Output run_on_cpu(const Layer& layer, const Inputs& inputs, cpu::Kernels kernels) {
  Output output = poisoned_output(layer.layout, inputs);
  // The CPU's workspace is what it allocates. glibc fills that with the low byte's complement.
  mallopt(M_PERTURB, 0x100);  // NOLINT(concurrency-mt-unsafe): no other thread is at work.
  cpu::run_layer(layer.layout, layer.table(), inputs.batch(output.bits.data()), kernels);
  mallopt(M_PERTURB, 0);  // NOLINT(concurrency-mt-unsafe)
  return output;
}

::testing::AssertionResult rows_match(const Output& found, const Output& expected, double bound) {
  double worst = 0;
  int64_t worst_row = 0;
  for (int64_t token = 0; token < std::ssize(expected.bits) / expected.columns; ++token) {
    const std::vector<float> left = found.row(token);
    const std::vector<float> right = expected.row(token);
    double error = 0;
    double norm = 0;
    for (int64_t i = 0; i < expected.columns; ++i) {
      error += std::pow(double{left[i]} - right[i], 2);
      norm += std::pow(double{right[i]}, 2);
    }
    const double distance = error == 0 ? 0 : std::sqrt(error / norm);
    if (!std::isnan(worst) && !(distance <= worst)) {
      worst = distance;
      worst_row = token;
    }
  }
  if (worst <= bound) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure()
         << "row " << worst_row << " is at a distance of " << worst << ", over " << bound;
}

}  // namespace moeq::testing
