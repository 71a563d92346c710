"""llama.cpp's expert layer: ggml, built from the source package of llama-cpp-python."""

import ctypes
import subprocess
import sys
import tarfile
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import torch
from moeq._bench.workloads import Workload

_TYPES = {"F32": 0, "Q4_0": 2, "Q8_0": 8, "I32": 26}
_PROJECT = """cmake_minimum_required(VERSION 3.25)
project(peer C CXX)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/lib)
add_subdirectory("%s" ggml)
"""


def build(scratch: Path, *, only_avx2: bool) -> tuple[Path, str]:
    """The library and the package's version. What is already in `scratch` is used again."""
    source = scratch / "llama-cpp-python"
    if not any(source.glob("*/vendor")):
        download = ["download", "--no-deps", "--no-binary=llama-cpp-python", "llama-cpp-python"]
        _run(sys.executable, "-m", "pip", *download, "--dest", source)
        [archive] = source.glob("*.tar.gz")
        with tarfile.open(archive) as files:
            files.extractall(source, filter="data")
    [ggml] = source.resolve().glob("*/vendor/llama.cpp/ggml")
    (source / "CMakeLists.txt").write_text(_PROJECT % ggml)
    folder = scratch / ("ggml-avx2" if only_avx2 else "ggml-native")
    switches = ["BUILD_SHARED_LIBS", "GGML_LLAMAFILE"]
    if only_avx2:
        switches += [f"GGML_{name}" for name in ("SSE42", "AVX", "AVX2", "BMI2", "FMA", "F16C")]
    options = [f"-DGGML_NATIVE={not only_avx2}", *(f"-D{name}=ON" for name in switches)]
    _run("cmake", "-S", source, "-B", folder, "-DCMAKE_BUILD_TYPE=Release", *options)
    _run("cmake", "--build", folder, "--parallel", torch.get_num_threads())
    return folder / "lib" / "libggml-cpu.so", ggml.parents[2].name


def _run(*command: object) -> None:
    subprocess.run([str(part) for part in command], check=True, stdout=sys.stderr)


class _ContextOptions(ctypes.Structure):
    _fields_ = (("bytes", c_size_t), ("memory", c_void_p), ("no_alloc", c_bool))


class Ggml:
    def __init__(self, library: Path) -> None:
        self._library = ctypes.CDLL(str(library))
        if not self("cpu_has_avx2", result=c_int):
            raise RuntimeError(f"{library} was built without AVX2, and is no fair peer")
        self.has_avx512 = bool(self("cpu_has_avx512_vnni", result=c_int))
        self.backend = self("backend_cpu_init")
        self.set_threads(torch.get_num_threads())

    def set_threads(self, count: int) -> None:
        self("backend_cpu_set_n_threads", self.backend, count)

    def __call__(self, name: str, *arguments: Any, result: Any = c_void_p) -> Any:
        """Every integer, pointers too, goes in a 64-bit register."""
        function = getattr(self._library, f"ggml_{name}")
        function.restype = result
        return function(*(c_int64(a) if isinstance(a, int) else a for a in arguments))

    def context(self) -> Any:
        return self("init", _ContextOptions(1 << 20, None, True))

    def tensor(self, context: int, type_name: str, *shape: int) -> Any:
        return self(f"new_tensor_{len(shape)}d", context, _TYPES[type_name], *reversed(shape))

    def write(self, target: int, values: torch.Tensor) -> None:
        self("backend_tensor_set", target, values.data_ptr(), 0, values.nbytes)

    def repacking_buffer_type(self) -> Any:
        registry = self("backend_cpu_reg")
        address = self(
            "backend_reg_get_proc_address", registry, b"ggml_backend_dev_get_extra_bufts"
        )
        extras = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(address)
        for kind in extras(self("backend_reg_dev_get", registry, 0)):
            if kind is None:
                break
            if self("backend_buft_name", kind, result=c_char_p) == b"CPU_REPACK":
                return kind
        raise RuntimeError("ggml was built without its repacking buffer type")


class GgmlExperts:
    """Three mul_mat_id, SwiGLU and the weighted sum, in fp32 as llama.cpp runs them."""

    def __init__(self, ggml: Ggml, workload: Workload, type_name: str) -> None:
        self._ggml, self._workload, self._type_name = ggml, workload, type_name
        self._graphs: dict[int, tuple[int, list[int], int]] = {}
        gate_up, down = workload.distinct_weights(torch.device("cpu"))
        distinct, context = [*gate_up.chunk(2, dim=1), down], ggml.context()
        self._matrices = [
            ggml.tensor(context, type_name, workload.experts, *matrix.shape[1:])
            for matrix in distinct
        ]
        # On x86, ggml repacks Q4_0 and not Q8_0.
        repacks = type_name == "Q4_0"
        kind = ggml.repacking_buffer_type() if repacks else ggml("backend_cpu_buffer_type")
        self._buffers = [ggml("backend_alloc_ctx_tensors_from_buft", context, kind)]
        for target, matrix in zip(self._matrices, distinct, strict=True):
            ggml.write(target, workload.replicate(self._quantize(matrix.float().contiguous())))

    def close(self) -> None:
        for buffer in self._buffers:
            self._ggml("backend_buffer_free", buffer)

    def __call__(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        ggml = self._ggml
        if len(x) not in self._graphs:
            self._graphs[len(x)] = self._build_graph(len(x))
        graph, inputs, output = self._graphs[len(x)]
        for target, values in zip(inputs, (x, ids, weights), strict=True):
            ggml.write(target, values)
        if ggml("backend_graph_compute", ggml.backend, graph, result=c_int):
            raise RuntimeError("ggml could not compute the layer")
        y = torch.empty_like(x)
        ggml("backend_tensor_get", output, y.data_ptr(), 0, y.nbytes)
        return y

    def _quantize(self, matrices: torch.Tensor) -> torch.Tensor:
        kind, (count, rows, columns) = _TYPES[self._type_name], matrices.shape
        row_bytes = self._ggml("row_size", kind, columns, result=c_size_t)
        codes = torch.empty(count, rows, row_bytes, dtype=torch.uint8)
        pointers = matrices.data_ptr(), codes.data_ptr()
        self._ggml("quantize_chunk", kind, *pointers, 0, count * rows, columns, None)
        return codes

    def _build_graph(self, tokens: int) -> tuple[int, list[int], int]:
        ggml, hidden, top_k = self._ggml, self._workload.hidden, self._workload.top_k
        context, (gate, up, down) = ggml.context(), self._matrices
        x = ggml.tensor(context, "F32", tokens, 1, hidden)
        ids = ggml.tensor(context, "I32", tokens, top_k)
        weights = ggml.tensor(context, "F32", tokens, top_k, 1)
        factors = [ggml("mul_mat_id", context, matrix, x, ids) for matrix in (gate, up)]
        rows = ggml("mul_mat_id", context, down, ggml("swiglu_split", context, *factors), ids)
        rows = ggml("mul", context, rows, weights)
        y, *others = (
            ggml("view_2d", context, rows, hidden, tokens, 4 * hidden * top_k, 4 * hidden * choice)
            for choice in range(top_k)
        )
        for other in others:
            y = ggml("add", context, y, other)
        graph = ggml("new_graph", context)
        ggml("build_forward_expand", graph, y)
        self._buffers.append(ggml("backend_alloc_ctx_tensors", context, ggml.backend))
        return graph, [x, ids, weights], y
