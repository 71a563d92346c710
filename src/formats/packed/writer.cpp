#include "formats/packed/writer.hpp"

#include "core/buffer.hpp"
#include "formats/packed/kinds.hpp"
#include "layout/sections.hpp"

namespace moeq::packed {
namespace {

TensorNote sections_note(const std::string& tensor, const BlockLayout& layout) {
  return {kSectionsPrefix + tensor, kChecksumDigits * section_count(layout),
          [layout](std::span<const std::byte> block) {
            std::string text;
            for (int64_t section = 0; section < section_count(layout); ++section) {
              text += checksum_text(section_checksum(layout, block.data(), section));
            }
            return text;
          }};
}

}  // namespace

void plan(const ModelBlocks& model, const Inventory& inventory, const Request& /*request*/,
          Export& result) {
  KindTable kinds;
  // A block is opened again when its turn comes, so that the plan holds nothing of it.
  const auto add = [&](const std::string& module, const std::function<StoredBlock()>& open) {
    const BlockLayout layout = open().layout();
    result.items.push_back({{{packed_tensor_name(module), DType::UInt8, {layout.bytes}}},
                            [open, bytes = layout.bytes](const TensorSink& sink) {
                              const Buffer block = host_buffer(bytes);
                              open().read_packed(block.get());
                              sink(0, 0, {block.get(), block.get() + bytes});
                            }});
    if (has_sections(layout) && section_count(layout) > 1) {
      result.items.back().note = sections_note(packed_tensor_name(module), layout);
    }
    return kinds.add(layout);
  };

  const ModelShape& shape = model.shape();
  Json experts = Json::object();
  for (const int layer : shape.sparse_layers) {
    std::vector<int64_t> indices(shape.experts);
    for (int expert = 0; expert < shape.experts; ++expert) {
      indices[expert] = add(shape.expert_name(layer, expert),
                            [&model, layer, expert] { return model.expert(layer, expert); });
      result.end_expert();
    }
    experts[std::to_string(layer)] = compact(indices);
  }
  Json linears = Json::object();
  for (const auto* modules : {&inventory.linears, &inventory.draft_linears}) {
    for (const std::string& module : *modules) {
      linears[module] = add(module, [&model, module] { return model.linear(module); });
    }
  }
  result.items.push_back(
      {{{guard_tensor_name(shape), DType::BFloat16, {0}}}, [](const TensorSink&) {}});
  Json settings = {{"quant_method", "moeq"},
                   {"format_version", kinds.version()},
                   {"kinds", kinds.to_json()},
                   {"experts", experts},
                   {"linears", linears}};
  result.shards.metadata[kSettingsKey] = settings.dump();
  if (const Json& cache = model.folder().kv_cache_scheme(); !cache.is_null()) {
    settings["kv_cache_scheme"] = cache;
  }
  result.config["quantization_config"] = settings;
  result.copy_tensors(model, inventory);
}

}  // namespace moeq::packed
