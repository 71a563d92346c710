#include "moe/loading.hpp"

#include <algorithm>
#include <cstring>

#include "core/error.hpp"
#include "core/parallel.hpp"
#include "cuda/device.hpp"

namespace moeq {
namespace {

// What the threads of a load may hold between the file and the GPU.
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
  if (target.dtype != DType::UInt8 || target.shape != Shape{layout_.bytes()}) {
    fail("blocks: found ", dtype_name(target.dtype), " ", shape_text(target.shape),
         ", expected uint8 ", shape_text({layout_.bytes()}));
  }
  if (target.device.is_cuda()) cuda::describe_gpu(target.device.cuda_index);
  const auto read = [&](int64_t index) {
    const int expert = static_cast<int>(index);
    std::byte* place = at_byte(target.data, layout_.offset(expert));
    if (!target.device.is_cuda()) {
      open_(expert).read_packed(place);
      return;
    }
    const Buffer staging = host_buffer(layout_.block(expert).bytes);
    open_(expert).read_packed(staging.get());
    copy(target.device, place, staging.get(), layout_.block(expert).bytes);
  };

  // A thread takes a whole expert if there are enough. Otherwise all threads share each one's
  // bands.
  const bool affordable =
      !target.device.is_cuda() || thread_count() * layout_.block(0).bytes <= kStagingBytes;
  if (affordable && (layout_.experts() >= thread_count() || open_(0).packed != nullptr)) {
    parallel_for(layout_.experts(), read);
  } else {
    for (int expert = 0; expert < layout_.experts(); ++expert) read(expert);
  }
  copy(target.device, at_byte(target.data, layout_.table_offset()), layout_.entries().data(),
       layout_.bytes() - layout_.table_offset());
}

}  // namespace moeq
