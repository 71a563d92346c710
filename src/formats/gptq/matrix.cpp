#include "formats/gptq/matrix.hpp"

#include <bit>

#include "core/error.hpp"
#include "core/lazy.hpp"

namespace moeq::gptq {
namespace {

struct Tensors {
  std::vector<std::uint32_t> codes;
  std::vector<std::uint32_t> zeros;  // As they are.
  std::vector<float> scales;
};

class BandReader {
 public:
  BandReader(const TensorStore& store, const Module& module, const Scheme& scheme,
             const Convention& convention)
      : scheme_(scheme),
        words_(convention.words),
        outputs_(module.rows),
        inputs_(module.columns),
        zeros_(&store.at(module.tensor("qzeros"))),
        // A band is a narrow strip of each, so they are read whole, and once.
        tensors_([&store, module, convention, bits = scheme.weight_bits()] {
          const StoredTensor& scales = store.at(module.tensor("scales"));
          return Tensors{read_words(store.at(module.tensor("qweight"))),
                         read_zeros(store.at(module.tensor("qzeros")), bits, convention.zeros),
                         scales.read_floats(0, scales.shape[0] * scales.shape[1])};
        }) {}

  QuantizedRows operator()(int64_t first, int64_t count) const {
    const Tensors& tensors = *tensors_;
    QuantizedRows band(scheme_, count, inputs_);
    // Input by input, since that is how the words lie.
    for (int64_t k = 0; k < inputs_; ++k) {
      for (int64_t row = 0; row < count; ++row) {
        const int code =
            words_ == Words::OfOutputs
                ? by_output(tensors.codes, k, first + row)
                : field(tensors.codes[(k / per_word() * outputs_) + first + row], k % per_word());
        band.codes[(row * inputs_) + k] = static_cast<std::uint8_t>(code);
      }
    }
    for (int64_t i = 0; i < count * band.groups; ++i) {
      const int64_t output = first + (i / band.groups);
      band.scales[i] = tensors.scales[(i % band.groups * outputs_) + output];
      const int zero_point = by_output(tensors.zeros, i % band.groups, output);
      if (scheme_.zero_points) {
        band.zero_points[i] = static_cast<std::int8_t>(zero_point);
      } else if (zero_point != 0) {
        fail(zeros_->where(), ": found the zero point ", zero_point + middle(), " for output ",
             output, ", expected ", middle(), ", since the settings say sym; ",
             "checkpoint_format may be wrong");
      }
    }
    return band;
  }

 private:
  static std::vector<std::uint32_t> read_words(const StoredTensor& tensor) {
    return tensor.read_elements<std::uint32_t>(0, tensor.bytes / 4);
  }

  static std::vector<std::uint32_t> read_zeros(const StoredTensor& tensor, int bits, Zeros zeros) {
    std::vector<std::uint32_t> words = read_words(tensor);
    if (zeros == Zeros::AsTheyAre) return words;
    const std::uint32_t ones = bits == 4 ? 0x11111111 : 0x01010101;
    for (std::uint32_t& word : words) {
      // A field's top bit goes from 1 to 0 only if it overflows.
      const bool carries = (word & ~(word + ones) & (ones << (bits - 1))) != 0;
      if (carries && zeros == Zeros::OneLessWithoutZero) {
        fail(tensor.where(), ": found a zero point of 0 in the format gptq, which only GPTQModel ",
             "0.9 and later write readably; expected one of them in meta.quantizer, or gptq_v2");
      }
      word += ones;
    }
    return words;
  }

  [[nodiscard]] int64_t per_word() const { return scheme_.weights == WeightType::Int4 ? 8 : 4; }
  [[nodiscard]] int middle() const { return 1 << (scheme_.weight_bits() - 1); }

  // Signed, as the plain form has it.
  [[nodiscard]] int field(std::uint32_t word, int64_t index) const {
    return static_cast<int>((word >> (index * scheme_.weight_bits())) & ((2 * middle()) - 1)) -
           middle();
  }

  [[nodiscard]] int by_output(const std::vector<std::uint32_t>& words, int64_t line,
                              int64_t output) const {
    const int64_t index = output & (per_word() - 1);
    const int64_t place = ((line * outputs_) + output) >> (per_word() == 8 ? 3 : 2);
    return field(words[place],
                 words_ == Words::OfOutputs ? (index / 2) + (4 * (index % 2)) : index);
  }

  Scheme scheme_;
  Words words_;
  int64_t outputs_;
  int64_t inputs_;
  const StoredTensor* zeros_;
  Lazy<Tensors> tensors_;
};

const StoredTensor& matrix_at(const TensorStore& store, const std::string& name) {
  const StoredTensor& tensor = store.at(name);
  if (tensor.shape.size() != 2 || tensor.bytes == 0) {
    fail(tensor.where(), ": found the shape ", shape_text(tensor.shape), ", expected a matrix");
  }
  return tensor;
}

// Only one power of two gives so many groups.
int group_size_of(int64_t inputs, int64_t groups, const Convention& convention) {
  const int declared = convention.group_size;
  if (!convention.has_overrides || (declared > 0 && ceil_div(inputs, declared) == groups)) {
    return declared;
  }
  if (groups == 1) return 0;
  const auto least = static_cast<std::uint64_t>(ceil_div(inputs, groups));
  return static_cast<int>(least % 128 == 0 ? least : std::bit_ceil(least));
}

}  // namespace

StoredMatrix open_matrix(const TensorStore& store, Module module, const Convention& convention) {
  const StoredTensor& codes = matrix_at(store, module.tensor("qweight"));
  const StoredTensor& zeros = matrix_at(store, module.tensor("qzeros"));
  const StoredTensor& scales = matrix_at(store, module.tensor("scales"));
  codes.require_dtype({DType::Int32});
  zeros.require_dtype({DType::Int32});

  const bool is_awq = convention.words == Words::OfOutputs;
  const int64_t bits =
      convention.has_overrides ? 32 * zeros.shape[1] / scales.shape[1] : convention.bits;
  if (bits != 4 && (bits != 8 || is_awq)) {
    fail(codes.where(), ": found ", bits, " bits, expected ", is_awq ? "4" : "4 or 8");
  }
  module.settle_size(codes, {scales.shape[1], codes.shape[0] * (is_awq ? 1 : 32 / bits)});
  const auto [outputs, inputs] = std::pair(module.rows, module.columns);
  if (outputs * bits % 32 != 0) {
    fail(codes.where(), ": found ", outputs, " outputs, expected a multiple of ", 32 / bits);
  }

  Scheme scheme{.weights = bits == 4 ? WeightType::Int4 : WeightType::Int8,
                .group_size = group_size_of(inputs, scales.shape[0], convention),
                .scale_type = scales.require_dtype(kFloatTypes),
                .zero_points = !convention.is_symmetric};
  scheme.narrow_scales = scheme.scale_type == DType::Float16;
  in_context(codes.where(), [&] { scheme.require_runnable(inputs); });
  codes.require_shape(is_awq ? Shape{inputs, outputs / 8}
                             : Shape{ceil_div(inputs * bits, 32), outputs});
  zeros.require_shape({scheme.groups(inputs), outputs * bits / 32});
  scales.require_shape({scheme.groups(inputs), outputs});

  StoredMatrix result{.source = {.name = codes.where(), .rows = outputs, .columns = inputs},
                      .tensors = {codes.name, zeros.name, scales.name}};
  if (const std::string name = module.tensor("g_idx"); store.contains(name)) {
    result.source.group_of_input = read_groups(store.at(name), module, scheme);
    scheme.reordered = codes.has_values ? !result.source.group_of_input.empty()
                                        : convention.reorders && scheme.groups(inputs) > 1;
    result.tensors.push_back(name);
  }
  result.source.scheme = scheme;
  result.source.read = BandReader(store, module, scheme, convention);
  return result;
}

}  // namespace moeq::gptq
