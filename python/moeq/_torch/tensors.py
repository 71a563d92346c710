"""A checkpoint's float tensors, as the core reads and checks them."""

import torch

from moeq import _core
from moeq._torch.devices import follow_thread_setting


def read_tensor(checkpoint: _core.Model, name: str) -> torch.Tensor:
    dtypes = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
    dtypes |= {"int32": torch.int32, "int64": torch.int64}
    follow_thread_setting()
    data, dtype, shape = checkpoint.read_tensor(name)
    if not data:  # frombuffer refuses it, without the tensor's name.
        return torch.empty(shape, dtype=dtypes[dtype])
    return torch.frombuffer(data, dtype=dtypes[dtype]).view(shape)


def read_as_floats(checkpoint: _core.Model, module: str) -> torch.Tensor:
    """The weights of a quantized linear layer, in fp32."""
    [matrix] = checkpoint.linear_block(module).matrices
    weight = torch.empty(matrix.rows, matrix.columns, dtype=torch.float32, device="cpu")
    matrix.dequantize(weight)
    return weight
