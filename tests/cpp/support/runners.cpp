#include "support/runners.hpp"

#include "core/tensor.hpp"
#include "cuda/sm90/workspace.hpp"

namespace moeq::testing {
namespace {

Buffer upload(const void* data, int64_t bytes) {
  if (bytes == 0) return nullptr;
  Buffer buffer = cuda::allocate(0, bytes);
  cuda::copy(0, buffer.get(), data, bytes);
  return buffer;
}

template <class T>
Buffer upload(const std::vector<T>& values) {
  return upload(values.data(), values.size() * sizeof(T));
}

Runner on_cpu(cpu::Kernels kernels) {
  return {std::string(cpu::name_of(kernels)), cpu::can_run(kernels),
          [kernels](const Layer& layer, const Inputs& inputs) {
            return run_on_cpu(layer, inputs, kernels);
          }};
}

}  // namespace

Output run_on_gpu(const Layer& layer, const Inputs& inputs,
                  const std::optional<cuda::sm90::Plan>& plan) {
  Output output = poisoned_output(layer.layout, inputs);
  const Buffer blocks = upload(layer.bytes.get(), layer.size);
  const Buffer addresses =
      upload(layer.layout.is_dense() ? std::vector<ExpertAddress>() : layer.addresses);
  const Buffer x = upload(inputs.x);
  const Buffer ids = upload(inputs.ids);
  const Buffer weights = upload(inputs.weights);
  const Buffer y = upload(output.bits);
  Batch batch = inputs.batch(y.get());
  batch.x = x.get();
  batch.ids = ids.get();
  batch.weights = weights.get();
  const Buffer workspace = upload(std::vector<std::uint8_t>(
      cuda::sm90::Workspace(layer.layout, batch.choices(), batch.dtype).bytes, 0xFF));
  const AddressTable table{blocks.get() + layer.base, at_byte<ExpertAddress>(addresses.get(), 0),
                           layer.layout.experts()};
  cuda::sm90::run_layer({layer.layout, table, batch, workspace.get(), 0, nullptr},
                        plan ? *plan
                             : cuda::sm90::choose_plan({layer.layout, batch.tokens, batch.top_k,
                                                        cuda::describe_gpu(0)}));
  cuda::copy(0, output.bits.data(), y.get(), 2 * std::ssize(output.bits));
  return output;
}

const std::vector<Runner>& all_runners() {
  static const std::vector<Runner> runners = {
      on_cpu(cpu::Kernels::Reference),
      on_cpu(cpu::Kernels::Portable),
      on_cpu(cpu::Kernels::Avx2),
      on_cpu(cpu::Kernels::Avx512),
      {"gpu", cuda::device_count() > 0,
       [](const Layer& layer, const Inputs& inputs) { return run_on_gpu(layer, inputs); }}};
  return runners;
}

}  // namespace moeq::testing
