// libFuzzer targets, of which MOEQ_FUZZ_TARGET names one. A moeq::Error is the right answer to bad
// input. Any other exception is a finding, and so is whatever the sanitizers see.
#include <unistd.h>

#include <cstdlib>
#include <fstream>

#include "core/error.hpp"
#include "cpu/layer.hpp"
#include "formats/packed/layer_text.hpp"
#include "io/shard_writer.hpp"
#include "moe/inspection.hpp"
#include "moe/loading.hpp"

namespace moeq {
namespace {

// Larger inputs are valid too, but would only slow the search.
constexpr int64_t kMaxBytes = 4 << 20;

Path empty_folder() {
  const Path folder = std::filesystem::temp_directory_path() / concat("moeq-fuzz-", getpid());
  remove_all(folder);
  create_directory(folder);
  return folder;
}

void run_a_token(const LayerLayout& layout, const std::byte* blocks) {
  const std::vector<float> x(layout.inputs(), 1);
  std::vector<float> y(layout.outputs());
  const int last = layout.experts() - 1;
  for (const auto kernels : {cpu::Kernels::Portable, cpu::Kernels::Avx2, cpu::Kernels::Avx512}) {
    if (!can_run(kernels)) continue;
    cpu::run_layer(layout, AddressTable::as_loaded(layout, blocks),
                   {1, 1, DType::Float32, x.data(), y.data(), &last}, kernels);
  }
}

// A whole file, or JSON that gets its length in front and 64 bytes behind.
void fuzz_safetensors(std::string input) {
  const bool is_header = input.starts_with('{');
  if (const std::uint64_t length = input.size(); is_header) {
    input.insert(0, reinterpret_cast<const char*>(&length), sizeof(length));
    input.append(64, '<');
  }
  const Path path = empty_folder() / kSingleFile;
  std::ofstream(path) << input;
  for (const auto& [name, tensor] : read_safetensors(path).tensors) {
    copy_of(tensor).produce([](auto...) {});
    if (tensor.shape.size() != 2) continue;
    const StoredTensor view = tensor.transposed(0, tensor.shape[1]);
    if (std::ssize(view.read_elements<std::byte>(0, view.bytes)) != tensor.bytes) std::abort();
  }
}

// {"config": config.json, "tensors": {name: {"dtype": a number, "shape", "bytes": to repeat}}}
void fuzz_config(const std::string& input) {
  const Json json = parse_json_object(input);
  std::vector<WriteItem> items;
  int64_t total = 0;
  for (const auto& item : object_at(json, "tensors").items()) {
    const Json& entry = item.value();
    const auto dtype = static_cast<DType>(integer_at(entry, "dtype", 0, 7));
    const Shape shape = integers_at(entry, "shape", 0, 1 << 19);
    const auto pattern = integers_at(entry, "bytes", 0, 255);
    if (shape.size() > 3 || pattern.empty() || item.key() == "__metadata__") return;
    const TensorInfo tensor(item.key(), dtype, shape);
    total += tensor.bytes;
    if (total > kMaxBytes) return;
    items.push_back({{tensor}, [=](const TensorSink& sink) {
                       std::string bytes(pattern.begin(), pattern.end());
                       while (std::ssize(bytes) < tensor.bytes) bytes += bytes;
                       sink(0, 0, std::as_bytes(std::span(bytes)).first(tensor.bytes));
                     }});
  }
  const Path folder = empty_folder();
  ShardWriter(folder, items, {}).finish();
  std::ofstream(folder / "config.json") << json_text(member(json, "config"));

  const Model model(folder);
  const LayerSource source = LayerSource::experts(model, model.shape().sparse_layers.back());
  const int64_t bytes = source.layout().bytes();
  const Buffer blocks = host_buffer(bytes);
  source.read_into({.data = blocks.get(), .dtype = DType::UInt8, .shape = {bytes}});
  run_a_token(source.layout(), blocks.get());
  inspect(model);
}

// {"layout": a layer's, "bytes": to repeat in its blocks, "order": how the inputs are reordered}
void fuzz_block(const std::string& input) {
  const Json json = parse_json_object(input);
  const LayerLayout layout = parse_layer_layout(json_text(object_at(json, "layout")));
  std::string bytes = string_at(json, "bytes");
  const int64_t step = integer_at(json, "order", 0, INT32_MAX);
  if (layout.bytes() > kMaxBytes || bytes.empty()) return;
  while (std::ssize(bytes) < layout.bytes()) bytes += bytes;
  const Buffer blocks = host_buffer(layout.bytes());
  std::ranges::copy(std::as_bytes(std::span(bytes)).first(layout.bytes()), blocks.get());

  const BlockLayout& last = layout.block(layout.experts() - 1);
  std::byte* block = blocks.get() + layout.offset(layout.experts() - 1);
  for (const MatrixLayout& matrix : last.matrices) {
    auto* order = at_byte<std::int32_t>(block, matrix.input_order_offset);
    for (int64_t i = 0; i < matrix.columns && matrix.scheme.reordered && step > 0; ++i) {
      order[i] = static_cast<std::int32_t>(i * step % matrix.columns);
    }
  }
  check_block(last, block);
  run_a_token(layout, blocks.get());
  pack_block(unpack_block(last, block, "block"), last, host_buffer(last.bytes).get());
}

}  // namespace
}  // namespace moeq

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  using Target = std::function<void(const std::string&)>;
  static const std::map<std::string, Target> targets = {{"safetensors", moeq::fuzz_safetensors},
                                                        {"config", moeq::fuzz_config},
                                                        {"block", moeq::fuzz_block}};
  static const char* name = std::getenv("MOEQ_FUZZ_TARGET");  // NOLINT(concurrency-mt-unsafe)
  const std::string chosen = name == nullptr ? "" : name;
  // One target is enough for the parser, whose quick refusals would crowd out all other inputs.
  if (chosen != "safetensors") {
    const auto json = moeq::Json::parse(data, data + size, nullptr, false);
    if (!json.contains("tensors") && !json.contains("layout")) return -1;
  }
  try {
    targets.at(chosen)({data, size});
  } catch (const moeq::Error&) {  // NOLINT(bugprone-empty-catch)
  }
  return 0;
}
