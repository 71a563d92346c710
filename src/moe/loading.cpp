#include "moe/loading.hpp"

#include <algorithm>
#include <map>
#include <numeric>

#include "core/crc32c.hpp"
#include "core/error.hpp"
#include "core/numa.hpp"
#include "core/parallel.hpp"
#include "cuda/families.hpp"
#include "cuda/rounding/rounder.hpp"
#include "moe/memory.hpp"
#include "moe/shared_experts.hpp"
#include "parallel/shards.hpp"
#include "routing/arguments.hpp"

namespace moeq {
namespace {

// What the threads of a load may hold of blocks that they pack for the GPU.
constexpr int64_t kStagingBytes = int64_t{512} << 20;

LayerLayout layout_of_all(int count, const std::function<StoredBlock(int)>& open) {
  std::vector<BlockLayout> layouts(count);
  const auto find = [&](int64_t index) { layouts[index] = open(static_cast<int>(index)).layout(); };
  if (count > 1 && open(0).packed != nullptr) {
    parallel_for(count, find);
  } else {
    for (int i = 0; i < count; ++i) find(i);
  }
  return LayerLayout(layouts);
}

MatrixSource slice_of(const char* name, const TensorView& tensor, int expert, int64_t first_row,
                      int64_t rows) {
  const int64_t columns = tensor.shape[2];
  const int64_t start =
      ((expert * tensor.shape[1]) + first_row) * columns * dtype_bytes(tensor.dtype);
  const std::byte* data = at_byte(tensor.data, start);
  const auto read = [device = tensor.device, data](int64_t first, std::span<std::byte> target) {
    copy_with(device, target.data(), data + first, std::ssize(target));
  };
  return float_matrix(concat(name, "[", expert, "]"), rows, columns,
                      {tensor.dtype, read, tensor.device, data});
}

IndexRange equal_part(const std::string& module, int64_t size, const char* unit, Shard shard) {
  if (size % shard.ranks != 0) {
    fail(module, ": found ", size, " ", unit, ", expected a multiple of ", shard.ranks, " ranks");
  }
  return {size / shard.ranks * shard.rank, size / shard.ranks};
}

struct Destination {
  int expert;
  std::byte* target;
};

// A block is open only while it is read, since it may hold a copy of its tensors.
void for_each_block(const LayerSource::Opener& open, const std::vector<Destination>& places,
                    bool may_hold_many,
                    const std::function<void(const StoredBlock&, std::byte*)>& read) {
  const auto read_one = [&](const Destination& place) { read(open(place.expert), place.target); };
  // A thread takes a whole expert if there are enough. Otherwise all threads share each one's
  // bands.
  if (open(0).packed != nullptr || (may_hold_many && std::ssize(places) >= thread_count())) {
    parallel_for(std::ssize(places), [&](int64_t index) { read_one(places[index]); });
  } else {
    std::ranges::for_each(places, read_one);
  }
}

void read_to_gpu(const LayerSource::Opener& open, std::vector<Destination> places,
                 int64_t largest_block_bytes, int device) {
  cuda::family_for(device);
  std::vector<cuda::BlockToRound> floats;
  if (open(0).packed == nullptr) {
    std::erase_if(places, [&](const Destination& place) {
      StoredBlock block = open(place.expert);
      if (block.function.has_biases || !block.function.has_gate ||
          !cuda::can_round(block.matrices, cuda::describe_gpu(device)))
        return false;
      floats.push_back({std::move(block.matrices), place.target});
      return true;
    });
  }
  cuda::Upload upload(device, thread_count());
  cuda::round_blocks(floats, upload);
  for_each_block(open, places, thread_count() * largest_block_bytes <= kStagingBytes,
                 [&](const StoredBlock& block, std::byte* target) {
                   BlockStream stream(block);
                   upload.send(target, block.layout().bytes,
                               [&](auto piece) { stream.read(piece); });
                 });
  upload.finish();
}

// A tensor that stacks several experts has samples in each.
std::uint32_t fingerprint_of(const StoredTensor& tensor, int64_t experts) {
  if (tensor.checksum) return *tensor.checksum;
  constexpr int64_t kSampleBytes = 512;
  constexpr int64_t kSamplesPerExpert = 4;
  const int64_t samples =
      std::min(experts * kSamplesPerExpert, ceil_div(tensor.bytes, kSampleBytes));
  std::vector<std::byte> sample(std::min(kSampleBytes, tensor.bytes));
  const int64_t last = tensor.bytes - std::ssize(sample);
  std::uint32_t checksum = 0;
  for (int64_t index = 0; index < samples; ++index) {
    // From the file, since a few bytes of a transposed view would take a read for each.
    tensor.file->read(tensor.offset + (last * index / std::max<int64_t>(samples - 1, 1)), sample);
    checksum = crc32c(sample, checksum);
  }
  return checksum;
}

}  // namespace

LayerSource::LayerSource(int count, Opener open, const TensorStore* store)
    : open_(std::move(open)), layout_(layout_of_all(count, open_)), store_(store) {}

LayerSource::LayerSource(LayerLayout layout, Opener open, const TensorStore* store)
    : open_(std::move(open)), layout_(std::move(layout)), store_(store) {}

LayerSource LayerSource::experts(const Model& model, int layer) {
  return {model.shape().experts,
          [&model, layer](int expert) { return model.expert(layer, expert); },
          &model.folder().store};
}

LayerSource LayerSource::linear(const Model& model, const std::string& module) {
  return {1, [&model, module](int /*index*/) { return model.linear(module); }};
}

LayerSource LayerSource::linear_parts(const Model& model, const std::vector<LinearRows>& parts,
                                      IndexRange columns) {
  if (parts.empty()) fail("found no module, expected at least one");
  return {1, [&model, parts, columns](int /*index*/) {
            std::vector<MatrixSource> matrices;
            for (const auto& [module, rows] : parts) {
              StoredBlock block = model.linear(module);
              const MatrixSource& matrix = block.matrices.front();
              const bool is_whole = rows.first == 0 && rows.count == matrix.rows &&
                                    columns.first == 0 && columns.count == matrix.columns;
              if (is_whole && parts.size() == 1) return block;
              matrices.push_back(select_columns(select_rows(matrix, rows.indices()), columns));
            }
            return StoredBlock{{stack(std::move(matrices))}};
          }};
}

LayerSource LayerSource::linear_shard(const Model& model, const std::vector<std::string>& modules,
                                      Shard shard, Split split) {
  require_valid(shard);
  if (modules.empty()) fail("found no module, expected at least one");
  const Shard of_rows = split == Split::Rows ? shard : Shard{};
  const Shard of_columns = split == Split::Rows ? Shard{} : shard;
  const int64_t inputs = model.linear(modules.front()).matrices.front().columns;
  std::vector<LinearRows> parts;
  for (const std::string& module : modules) {
    const MatrixSource matrix = model.linear(module).matrices.front();
    if (matrix.columns != inputs) {
      fail(module, ": found ", matrix.columns, " inputs, expected ", inputs, " as in ",
           modules.front());
    }
    parts.push_back({module, equal_part(module, matrix.rows, "outputs", of_rows)});
  }
  return linear_parts(model, parts, equal_part(modules.front(), inputs, "inputs", of_columns));
}

std::optional<LayerSource> LayerSource::shard(int rank, int ranks) const {
  if (layout_.is_dense()) fail("found a dense layer, expected experts");
  const IndexRange units = hidden_units_of(layout_, rank, ranks);
  if (units.count == 0) return std::nullopt;
  const auto open = [whole = open_, units](int expert) { return shard_of(whole(expert), units); };
  return LayerSource(layout_of_all(layout_.experts(), open).with_shared(layout_.shared_experts()),
                     open, store_);
}

std::optional<LayerSource> LayerSource::with_shared(const Model& model,
                                                    const std::string& module) const {
  const std::vector<StoredBlock> parts = cut_into_experts(model, module, layout_);
  if (parts.empty()) return std::nullopt;
  const int routed = layout_.experts();
  std::vector<BlockLayout> blocks;
  blocks.reserve(routed + parts.size());
  for (int expert = 0; expert < routed; ++expert) blocks.push_back(layout_.block(expert));
  for (const StoredBlock& part : parts) blocks.push_back(part.layout());
  return LayerSource(
      LayerLayout(blocks).with_shared(static_cast<int>(parts.size())),
      [open = open_, routed, parts](int expert) {
        return expert < routed ? open(expert) : parts[expert - routed];
      },
      store_);
}

LayerSource LayerSource::subset(const std::vector<int>& experts) const {
  return {layout_.subset(experts),
          [open = open_, experts](int index) { return open(experts[index]); }, store_};
}

LayerSource LayerSource::quantizing(const TensorView& gate_up, const TensorView& down,
                                    const Quantization& quantization) {
  const Shape& shape = gate_up.shape;
  if (shape.size() != 3 || shape[0] < 1 || shape[0] > kMaxExperts || shape[1] < 2 ||
      shape[1] % 2 != 0 || shape[2] < 1) {
    fail("gate_up: found the shape ", shape_text(shape),
         ", expected [experts, 2 * expert size, hidden size]", " with 1 to ", kMaxExperts,
         " experts");
  }
  const int64_t size = shape[1] / 2;
  if (const Shape expected = {shape[0], shape[2], size}; down.shape != expected) {
    fail("down: found the shape ", shape_text(down.shape), ", expected ", shape_text(expected));
  }
  if (!quantization.dense.empty() || !quantization.ignore.empty() ||
      !quantization.exceptions.empty()) {
    fail(
        "found a dense scheme, exceptions or modules to ignore, expected them only for a "
        "checkpoint");
  }
  const Quantizer quantizer(quantization);
  quantizer.require_dynamic_scales();
  return {static_cast<int>(shape[0]), [=](int expert) {
            const Recipe* recipe = &quantizer.experts;
            return StoredBlock{quantize_expert({slice_of("gate_up", gate_up, expert, 0, size),
                                                slice_of("gate_up", gate_up, expert, size, size),
                                                slice_of("down", down, expert, 0, down.shape[1])},
                                               {recipe, recipe, recipe})};
          }};
}

LayerSource LayerSource::quantizing_linear(TensorView weight, const std::string& scheme) {
  if (weight.shape.size() != 2)
    fail("weight: found the shape ", shape_text(weight.shape), ", expected a matrix");
  weight.shape.insert(weight.shape.begin(), 1);
  return {1, [weight, recipe = Recipe::named(scheme)](int /*index*/) {
            return StoredBlock{
                {recipe.apply(slice_of("weight", weight, 0, 0, weight.shape[1]), false)}};
          }};
}

std::uint32_t LayerSource::fingerprint() const {
  if (store_ == nullptr) fail("found a layer of another origin, expected a checkpoint's experts");
  std::map<std::string, int64_t> users;
  for (int expert = 0; expert < layout_.experts(); ++expert) {
    const StoredBlock block = open_(expert);
    for (const std::string& name : block.tensors) ++users[name];
  }
  const std::vector<std::pair<std::string, int64_t>> tensors(users.begin(), users.end());
  std::vector<std::uint32_t> parts(tensors.size());
  parallel_for(std::ssize(tensors), [&](int64_t index) {
    parts[index] = fingerprint_of(store_->at(tensors[index].first), tensors[index].second);
  });
  return crc32c(std::as_bytes(std::span(parts)));
}

void LayerSource::read_into(const TensorView& target) const {
  std::vector<int> all(layout_.experts());
  std::iota(all.begin(), all.end(), 0);
  std::vector<int64_t> offsets(all.size());
  std::ranges::transform(layout_.addresses(), offsets.begin(), &ExpertAddress::offset);
  require("blocks", target, target.device, {DType::UInt8}, {layout_.bytes()});
  if (!target.device.is_cuda()) spread_over_nodes(target.data, layout_.bytes());
  read_experts(all, offsets, target);
}

void LayerSource::read_experts(const std::vector<int>& experts, const std::vector<int64_t>& offsets,
                               const TensorView& target) const {
  require("blocks", target, target.device, {DType::UInt8}, {kAnySize});
  const int64_t bytes = target.shape[0];
  std::vector<Destination> places;
  for (std::size_t index = 0; index < experts.size(); ++index) {
    const int expert = experts[index];
    if (expert == -1) continue;
    if (expert < 0 || expert >= layout_.experts()) {
      fail("found expert ", expert, ", expected -1 to ", layout_.experts() - 1);
    }
    const int64_t offset = offsets.at(index);
    if (offset < 0 || offset % kBlockAlignment != 0 ||
        offset > bytes - layout_.block(expert).bytes) {
      fail("blocks: found the offset ", offset, " for expert ", expert, ", expected a multiple of ",
           kBlockAlignment, " with room for it in ", bytes, " bytes");
    }
    places.push_back({expert, at_byte(target.data, offset)});
  }
  if (target.device.is_cuda()) {
    read_to_gpu(open_, std::move(places), layout_.largest_block_bytes(), target.device.cuda_index);
  } else {
    prefer_huge_pages(target.data, bytes);
    for_each_block(open_, places, true, &StoredBlock::read_packed);
  }
}

}  // namespace moeq
