#include "support/runners.hpp"

#include "core/tensor.hpp"
#include "cuda/common/workspace.hpp"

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
          },
          cpu::multiplies_integers(scheme_named("w8a8"), kernels)};
}

}  // namespace

cuda::Problem problem_on_gpu(const Layer& layer, const Inputs& inputs) {
  return {layer.layout, inputs.tokens, inputs.top_k, cuda::describe_gpu(0)};
}

Output run_on_gpu(const Layer& layer, const Inputs& inputs, const cuda::Schedule* schedule) {
  const cuda::KernelFamily& family = cuda::family_for(0);
  const auto chosen = family.schedule(problem_on_gpu(layer, inputs));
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
      cuda::Workspace(layer.layout, batch.choices(), batch.dtype, family.operand_of).bytes, 0xFF));
  const AddressTable table{blocks.get() + layer.base, at_byte<ExpertAddress>(addresses.get(), 0),
                           layer.layout.experts()};
  (schedule != nullptr ? *schedule : *chosen)
      .launch({layer.layout, table, batch, workspace.get(), 0, nullptr});
  cuda::copy(0, output.bits.data(), y.get(), 2 * std::ssize(output.bits));
  return output;
}

void expect_the_same_from_other_schedules(const Layer& layer, const Inputs& inputs,
                                          const Output& chosen) {
  const cuda::Schedules others = cuda::family_for(0).other_schedules(problem_on_gpu(layer, inputs));
  EXPECT_GE(others.size(), 2);
  for (const auto& other : others)
    EXPECT_TRUE(run_on_gpu(layer, inputs, other.get()) == chosen) << other->describe();
}

const std::vector<Runner>& all_runners() {
  static const std::vector<Runner> runners = {
      on_cpu(cpu::Kernels::Reference),
      on_cpu(cpu::Kernels::Portable),
      on_cpu(cpu::Kernels::Avx2),
      on_cpu(cpu::Kernels::Avx512),
      on_cpu(cpu::Kernels::Amx),
      {"gpu", cuda::device_count() > 0,
       [](const Layer& layer, const Inputs& inputs) { return run_on_gpu(layer, inputs); }}};
  return runners;
}

}  // namespace moeq::testing
