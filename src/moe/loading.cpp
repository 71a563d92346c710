#include "moe/loading.hpp"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "core/error.hpp"
#include "core/parallel.hpp"
#include "cuda/device.hpp"
#include "cuda/upload.hpp"

namespace moeq {
namespace {

// What the threads of a load may hold of blocks that they pack for the GPU.
constexpr int64_t kStagingBytes = int64_t{512} << 20;

void copy(Device device, void* target, const void* source, int64_t bytes) {
  if (bytes == 0) return;
  if (device.is_cuda()) {
    cuda::copy(device.cuda_index, target, source, bytes);
  } else {
    std::memcpy(target, source, bytes);
  }
}

LayerLayout layout_of_all(int count, const std::function<StoredBlock(int)>& open) {
  std::vector<BlockLayout> layouts(count);
  for (int i = 0; i < count; ++i) layouts[i] = open(i).layout();
  return LayerLayout(layouts);
}

MatrixSource slice_of(const char* name, const TensorView& tensor, int expert, int64_t first_row,
                      int64_t rows) {
  const int64_t columns = tensor.shape[2];
  const int64_t start =
      ((expert * tensor.shape[1]) + first_row) * columns * dtype_bytes(tensor.dtype);
  return float_matrix(
      concat(name, "[", expert, "]"), tensor.dtype, rows, columns,
      [device = tensor.device, data = at_byte(tensor.data, start)](int64_t first, auto target) {
        copy(device, target.data(), data + first, std::ssize(target));
      });
}

}  // namespace

LayerSource::LayerSource(int count, Opener open)
    : open_(std::move(open)), layout_(layout_of_all(count, open_)) {}

LayerSource LayerSource::experts(const Model& model, int layer) {
  return {model.shape().experts,
          [&model, layer](int expert) { return model.expert(layer, expert); }};
}

LayerSource LayerSource::linear(const Model& model, const std::string& module) {
  return {1, [&model, module](int /*index*/) { return model.linear(module); }};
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
  if (!quantization.dense.empty() || !quantization.ignore.empty()) {
    fail("found a dense scheme or modules to ignore, expected them only for a checkpoint");
  }
  const Quantizer quantizer(quantization);
  quantizer.require_dynamic_scales();
  return {
      static_cast<int>(shape[0]), [=, recipe = quantizer.experts](int expert) {
        return StoredBlock{{recipe.apply(slice_of("gate_up", gate_up, expert, 0, size), false),
                            recipe.apply(slice_of("gate_up", gate_up, expert, size, size), false),
                            recipe.apply(slice_of("down", down, expert, 0, down.shape[1]), true)}};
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

void LayerSource::read_into(const TensorView& target) const {
  std::vector<int> all(layout_.experts());
  std::iota(all.begin(), all.end(), 0);
  read(all, layout_, target);
}

void LayerSource::read_into_slots(const std::vector<int>& experts, const TensorView& target) const {
  for (const int expert : experts) {
    if (expert < -1 || expert >= layout_.experts()) {
      fail("found expert ", expert, ", expected -1 to ", layout_.experts() - 1);
    }
  }
  read(experts, layout_.in_slots(static_cast<int>(experts.size()), 1), target);
}

void LayerSource::read(const std::vector<int>& experts, const LayerLayout& layout,
                       const TensorView& target) const {
  if (target.dtype != DType::UInt8 || target.shape != Shape{layout.bytes()}) {
    fail("blocks: found ", dtype_name(target.dtype), " ", shape_text(target.shape),
         ", expected uint8 ", shape_text({layout.bytes()}));
  }
  const int threads = thread_count();
  std::optional<cuda::Upload> upload;
  if (target.device.is_cuda()) {
    cuda::describe_gpu(target.device.cuda_index);
    upload.emplace(target.device.cuda_index, threads);
  } else {
    prefer_huge_pages(target.data, layout.bytes());
  }
  const auto read_one = [&](int64_t index) {
    const int expert = experts[index];
    if (expert < 0) return;
    const StoredBlock block = open_(expert);
    std::byte* place = at_byte(target.data, layout.offset(static_cast<int>(index)));
    if (upload) {
      BlockStream stream(block);
      upload->send(place, layout_.block(expert).bytes, [&](auto piece) { stream.read(piece); });
    } else {
      block.read_packed(place);
    }
  };

  // A thread takes a whole expert if there are enough. Otherwise all threads share each one's
  // bands.
  const bool affordable = !upload || threads * layout_.largest_block_bytes() <= kStagingBytes;
  if (open_(0).packed != nullptr || (affordable && std::ssize(experts) >= threads)) {
    parallel_for(std::ssize(experts), read_one);
  } else {
    for (int64_t index = 0; index < std::ssize(experts); ++index) read_one(index);
  }
  if (upload) upload->finish();
  copy(target.device, at_byte(target.data, layout.table_offset()), layout.entries().data(),
       layout.bytes() - layout.table_offset());
}

}  // namespace moeq
