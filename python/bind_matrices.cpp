// Single matrices, for evaluating and calibrating with PyTorch's BLAS.
#include "bind_matrices.hpp"

#include <nanobind/stl/vector.h>

#include <numeric>

#include "cuda/rounding/sweep.hpp"
#include "formats/common/reader.hpp"
#include "parallel/exchange.hpp"
#include "quant/compensation.hpp"
#include "quant/hadamard.hpp"
#include "quant/matrix_views.hpp"
#include "routing/arguments.hpp"
#include "tensors.hpp"

namespace moeq {
namespace {

namespace nb = nanobind;

// The core writes to some of these, so one that does not fit is refused, and never converted.
std::span<float> floats_of(const char* name, nb::handle handle, Device device = Device::cpu()) {
  const TensorView tensor = borrow(name, handle);
  if (tensor.dtype != DType::Float32 || tensor.device != device) {
    fail(name, ": found ", dtype_name(tensor.dtype), " on ", device_name(tensor.device),
         ", expected fp32 on ", device_name(device));
  }
  const int64_t count =
      std::accumulate(tensor.shape.begin(), tensor.shape.end(), int64_t{1}, std::multiplies());
  return {static_cast<float*>(tensor.data), static_cast<std::size_t>(count)};
}

void activate(const StoredBlock& block, nb::handle gate, nb::handle up) {
  const Device device = borrow("up", up).device;
  const std::span<float> gates = floats_of("gate", gate, device);
  const std::span<float> ups = floats_of("up", up, device);
  if (gates.size() != ups.size())
    fail("gate: found ", gates.size(), " values, expected ", ups.size());
  run_step(exchange::Activate{block.function, gates.data(), ups.data(), std::ssize(ups)}, device,
           device.is_cuda() ? current_stream(up, device) : nullptr);
}

// `allocate` makes a tensor of so many bytes on the device of the weights.
void round_panel(CompensatedMatrix& matrix, const CompensatedMatrix::Panel& panel,
                 nb::handle weights, nb::handle feedback, nb::handle cost, nb::handle allocate) {
  const Device device = borrow("weights", weights).device;
  const Sweeper on_gpu = [&](const PanelSweep& sweep) {
    const int64_t bytes = cuda::sweep_scratch_bytes(sweep);
    const nb::object scratch = allocate(bytes);
    const TensorView view = borrow("scratch", scratch);
    require("scratch", view, device, {DType::UInt8}, {bytes});
    return cuda::sweep_on_gpu(sweep, at_byte(view.data, 0), device.cuda_index,
                              current_stream(weights, device));
  };
  matrix.round_panel(panel, floats_of("weights", weights, device),
                     floats_of("feedback", feedback, device), floats_of("cost", cost, device),
                     device.is_cuda() ? on_gpu : sweep_on_cpu);
}

}  // namespace

void bind_matrices(nb::module_& module) {
  nb::class_<MatrixSource>(module, "Matrix")
      .def_ro("rows", &MatrixSource::rows)
      .def_ro("columns", &MatrixSource::columns)
      .def_prop_ro("is_quantized",
                   [](const MatrixSource& self) { return self.scheme.is_quantized(); })
      .def("as_floats", as_floats, nb::keep_alive<0, 1>())
      .def("dequantize", [](const MatrixSource& self, nb::handle weights) {
        self.dequantize(floats_of("weights", weights));
      });

  nb::class_<StoredBlock>(module, "Block")
      .def_ro("matrices", &StoredBlock::matrices)
      .def_prop_ro("is_swiglu", [](const StoredBlock& self) { return self.function.is_swiglu(); })
      .def_prop_ro("has_gate", [](const StoredBlock& self) { return self.function.has_gate; })
      .def_prop_ro("weighs_input",
                   [](const StoredBlock& self) { return self.function.weighs_input; })
      .def("biases",
           [](const StoredBlock& self) {
             return self.read_biases ? self.read_biases() : std::vector<float>();
           })
      .def("activate", activate);

  using Compensated = CompensatedMatrix;
  nb::class_<Compensated>(module, "CompensatedMatrix")
      .def_prop_ro("hadamard_block",
                   [](const Compensated& self) { return self.scheme().hadamard_block; })
      .def_prop_ro("static_headroom", &Compensated::static_headroom)
      .def_prop_ro("has_static_scale",
                   [](const Compensated& self) {
                     return self.scheme().scaling == ActivationScaling::Static;
                   })
      .def("panels", [](const Compensated& self,
                        nb::handle energy) { return self.panels(floats_of("energy", energy)); })
      .def("round_panel", round_panel)
      .def("cover_input", &Compensated::cover_input);

  module.def("rotate", [](nb::handle values, int block) {
    const std::span<float> floats = floats_of("values", values);
    if (!is_power_of_two(block) || block > kMaxHadamardBlock || floats.size() % block != 0)
      fail("found ", floats.size(), " values in blocks of ", block,
           ", expected whole Hadamard blocks");
    rotate(floats, block);
  });
}

}  // namespace moeq
