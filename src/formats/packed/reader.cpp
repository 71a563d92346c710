#include "formats/packed/reader.hpp"

#include "core/buffer.hpp"
#include "core/error.hpp"
#include "core/lazy.hpp"
#include "formats/common/stored_matrix.hpp"
#include "formats/packed/kinds.hpp"
#include "layout/sections.hpp"

namespace moeq::packed {
namespace {

// Loading only copies a block. So its plain view reads no more than the few bytes that describe the
// inputs, and takes no memory, until someone asks for rows.
BlockSource plain_view(const StoredBlock& stored) {
  const BlockLayout& layout = stored.packed_layout;
  if (!stored.packed->has_values) {
    const std::string name = stored.packed->where();
    return describe_block(layout, name,
                          [name](int64_t, int64_t) -> QuantizedRows { throw ValuesNeeded(name); });
  }
  Buffer own_inputs;
  for (const MatrixLayout& matrix : layout.matrices) {
    if (!matrix.scheme.has_own_input()) continue;
    if (own_inputs == nullptr) own_inputs = host_buffer(layout.bytes);
    stored.packed->peek(matrix.input_scale_offset, {own_inputs.get() + matrix.input_scale_offset,
                                                    own_inputs.get() + matrix.end});
  }
  in_context(stored.packed->where(), [&] { check_block(layout, own_inputs.get()); });

  const Lazy<std::pair<Buffer, BlockSource>> loaded([stored] {
    const Buffer bytes = host_buffer(stored.packed_layout.bytes);
    stored.read_packed(bytes.get());
    return std::pair(bytes,
                     unpack_block(stored.packed_layout, bytes.get(), stored.packed->where()));
  });
  BlockSource matrices = unpack_block(layout, own_inputs.get(), stored.packed->where());
  for (std::size_t index = 0; index < matrices.size(); ++index) {
    matrices[index].read = [loaded, index](int64_t first, int64_t count) {
      return (*loaded).second[index].read(first, count);
    };
  }
  return matrices;
}

void read_sections(const StoredTensor& tensor, const BlockLayout& whole, int64_t first_section,
                   const BlockLayout& shard, std::byte* block) {
  // A file without checksums of sections has only the one of the whole block.
  const auto checksums = tensor.metadata->find(kSectionsPrefix + tensor.name);
  const bool has_checksums = checksums != tensor.metadata->end();
  if (!has_checksums) tensor.require_intact();
  for (const MatrixLayout& matrix : shard.matrices) {
    std::fill(block + matrix.end, block + round_up(matrix.end, kBlockAlignment), std::byte{0});
  }
  for_each_run(whole, first_section, shard, [&](int64_t from, int64_t to, int64_t bytes) {
    tensor.peek(from, {block + to, block + to + bytes});
  });
  for (int64_t section = 0; has_checksums && section < section_count(shard); ++section) {
    const std::string& all = checksums->second;
    const std::string expected = all.substr(
        std::min(all.size(), kChecksumDigits * (first_section + section)), kChecksumDigits);
    if (const std::string found = checksum_text(section_checksum(shard, block, section));
        found != expected) {
      fail(tensor.where(), ": damaged: found the checksum ", found, " for the hidden units from ",
           (first_section + section) * kSectionUnits, " on, expected ", excerpt(expected));
    }
  }
  in_context(tensor.where(), [&] { check_block(shard, block); });
}

std::string describe(const BlockLayout& layout) {
  std::string text;
  for (const MatrixLayout& matrix : layout.matrices) {
    text += concat(text.empty() ? "" : ", then ", matrix.scheme.describe(), " ",
                   shape_text({matrix.rows, matrix.columns}));
  }
  return text;
}

class PackedReader final : public Reader {
 public:
  PackedReader(const Folder& folder, const Json& settings) : folder_(folder) {
    const KindTable kinds(settings);
    require_known_keys(settings, {"quant_method", "format_version", "kinds", "experts", "linears",
                                  "kv_cache_scheme"});
    version_ = static_cast<int>(integer_at(settings, "format_version", 1, INT32_MAX));
    const ModelShape& shape = folder.shape;
    const Json& experts = object_at(settings, "experts");
    for (const int layer : shape.sparse_layers) {
      in_context("experts", [&] {
        const LayerLayout layout(kinds.at(experts, std::to_string(layer), shape.experts));
        if (layout.is_dense() || layout.inputs() != shape.hidden ||
            layout.intermediate() != shape.intermediate) {
          fail(layer, ": found experts of ", shape_text({layout.outputs(), layout.intermediate()}),
               ", expected the model's ", shape_text({shape.hidden, shape.intermediate}));
        }
        if (layout.function() != shape.functions[layer]) {
          fail(layer, ": found experts with ", layout.function().describe(),
               ", expected the model's ", shape.functions[layer].describe());
        }
        layers_.emplace(layer, layout);
      });
    }
    const Json& linears = object_at(settings, "linears");
    for (const auto& item : linears.items()) {
      const BlockLayout layout = kinds.at(linears, item.key(), 1).front();
      if (!layout.is_dense()) fail("linears: ", item.key(), ": found an expert, expected a matrix");
      linears_.emplace(item.key(), layout);
    }
    Json of_blocks = settings;
    of_blocks.erase("kv_cache_scheme");
    settings_text_ = of_blocks.dump();
  }

  [[nodiscard]] std::string format() const override { return "moeq"; }
  [[nodiscard]] std::optional<int> format_version() const override { return version_; }

  [[nodiscard]] StoredBlock expert(int layer, int expert) const override {
    return open(folder_.shape.expert_name(layer, expert), layers_.at(layer).block(expert),
                [&](const Json& written) {
                  return KindTable(written).at(object_at(written, "experts"), std::to_string(layer),
                                               folder_.shape.experts)[expert];
                });
  }

  [[nodiscard]] StoredBlock linear(const std::string& module) const override {
    if (linears_.contains(module)) {
      return open(module, linears_.at(module), [&](const Json& written) {
        return KindTable(written).at(object_at(written, "linears"), module, 1).front();
      });
    }
    StoredMatrix matrix = open_unquantized(folder_.store, {module});
    return {{std::move(matrix.source)}, std::move(matrix.tensors)};
  }

  [[nodiscard]] std::vector<std::string> own_tensors() const override {
    return {guard_tensor_name(folder_.shape)};
  }

 private:
  // Finds one block's layout in the settings that its shard was written with.
  using FindLayout = std::function<BlockLayout(const Json&)>;

  // Settings that differ elsewhere do no harm, as when a model's last layers are cut off.
  void require_as_written(const StoredTensor& tensor, const BlockLayout& layout,
                          const FindLayout& find) const {
    const auto text = tensor.metadata->find(kSettingsKey);
    if (text == tensor.metadata->end() || text->second == settings_text_) return;
    const BlockLayout written = in_context(concat(tensor.where(), ": ", kSettingsKey),
                                           [&] { return find(parse_json_object(text->second)); });
    if (written != layout) {
      fail(tensor.where(), ": found a block that was written as ", describe(written), "; expected ",
           describe(layout), " as in ", folder_.config_path.string(),
           ", which is not the one that was written with it");
    }
  }

  [[nodiscard]] StoredBlock open(const std::string& module, const BlockLayout& layout,
                                 const FindLayout& find) const {
    const StoredTensor& tensor = folder_.store.at(packed_tensor_name(module));
    tensor.require_dtype({DType::UInt8});
    tensor.require_shape({layout.bytes});
    require_as_written(tensor, layout, find);
    if (!tensor.checksum)
      fail(tensor.where(), ": found no checksum in the file's metadata, expected one");
    for (const std::string& name : folder_.store.names_starting_with(module + ".")) {
      // A dense layer's bias is added by its caller.
      if (name == tensor.name || is_cache_scale(name) ||
          (layout.is_dense() && name == module + ".bias"))
        continue;
      fail(folder_.store.at(name).where(), ": moeq does not apply this tensor; expected only ",
           tensor.name);
    }
    StoredBlock block{.tensors = {tensor.name},
                      .function = layout.function,
                      .packed = &tensor,
                      .packed_layout = layout};
    if (const int64_t count = layout.biases(); count > 0) {
      block.read_biases = [&tensor, count] { return tensor.read_elements<float>(0, count); };
    }
    block.matrices = plain_view(block);
    if (has_sections(layout)) {
      block.read_sections = [&tensor, layout](int64_t first, const BlockLayout& shard,
                                              std::byte* target) {
        read_sections(tensor, layout, first, shard, target);
      };
    }
    return block;
  }

  const Folder& folder_;
  int version_ = 0;
  std::map<int, LayerLayout> layers_;
  std::map<std::string, BlockLayout> linears_;
  std::string settings_text_;
};

}  // namespace

std::unique_ptr<Reader> open(const Folder& folder, const Json& settings) {
  return std::make_unique<PackedReader>(folder, settings);
}

}  // namespace moeq::packed
