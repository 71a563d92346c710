// Single matrices, for evaluating and calibrating with PyTorch's BLAS.
#include "bind_matrices.hpp"

#include <nanobind/stl/vector.h>

#include <numeric>

#include "core/parallel.hpp"
#include "cpu/activation.hpp"
#include "formats/common/reader.hpp"
#include "quant/compensation.hpp"
#include "quant/hadamard.hpp"
#include "quant/matrix_views.hpp"
#include "routing/arguments.hpp"
#include "tensors.hpp"

namespace moeq {
namespace {

namespace nb = nanobind;

// The core writes to some of these, so one that does not fit is refused, and never converted.
std::span<float> floats_of(const char* name, const TensorView& tensor) {
  if (tensor.dtype != DType::Float32 || tensor.device.is_cuda()) {
    fail(name, ": found ", dtype_name(tensor.dtype), " on ", device_name(tensor.device),
         ", expected fp32 on the CPU");
  }
  const int64_t count =
      std::accumulate(tensor.shape.begin(), tensor.shape.end(), int64_t{1}, std::multiplies());
  return {static_cast<float*>(tensor.data), static_cast<std::size_t>(count)};
}

std::span<float> floats_of(const char* name, nb::handle tensor) {
  return floats_of(name, borrow(name, tensor));
}

void for_each_row(nb::handle tensor, int64_t columns,
                  const std::function<void(std::span<float>)>& change) {
  const TensorView rows = borrow("rows", tensor);
  require("rows", rows, Device::cpu(), {DType::Float32}, {kAnySize, columns});
  const std::span<float> values = floats_of("rows", rows);
  constexpr int64_t kRowsPerTask = 16;
  parallel_for_ranges(rows.shape[0], kRowsPerTask, [&](int64_t first, int64_t end) {
    for (int64_t row = first; row < end; ++row) change(values.subspan(row * columns, columns));
  });
}

// The hidden values take the place of up's. Any biases have been added.
void activate(const StoredBlock& block, nb::handle gate, nb::handle up) {
  const std::span<float> gates = floats_of("gate", gate);
  const std::span<float> ups = floats_of("up", up);
  if (gates.size() != ups.size())
    fail("gate: found ", gates.size(), " values, expected ", ups.size());
  constexpr int64_t kValuesPerTask = 16384;
  parallel_for_ranges(std::ssize(ups), kValuesPerTask, [&](int64_t first, int64_t end) {
    cpu::activate(block.function, gates.data() + first, ups.data() + first,
                  ups.subspan(first, end - first), cpu::Kernels::Portable);
  });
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
      .def("rotate",
           [](const Compensated& self, nb::handle rows) {
             for_each_row(rows, self.columns(),
                          [&](std::span<float> row) { rotate(row, self.scheme().hadamard_block); });
           })
      .def("panels", [](const Compensated& self,
                        nb::handle energy) { return self.panels(floats_of("energy", energy)); })
      .def("round_panel",
           [](Compensated& self, const Compensated::Panel& panel, nb::handle weights,
              nb::handle feedback, nb::handle cost) {
             self.round_panel(panel, floats_of("weights", weights), floats_of("feedback", feedback),
                              floats_of("cost", cost));
           })
      .def("cover_inputs",
           [](Compensated& self, nb::handle rows) { self.cover_inputs(floats_of("rows", rows)); });
}

}  // namespace moeq
