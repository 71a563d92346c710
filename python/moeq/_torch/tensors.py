"""A checkpoint's float tensors, as the core reads and checks them."""

import torch

from moeq import _core
from moeq._torch.devices import follow_thread_setting


def read_tensor(checkpoint: _core.Model, name: str) -> torch.Tensor:
    dtypes = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
    follow_thread_setting()
    data, dtype, shape = checkpoint.read_tensor(name)
    if not data:  # frombuffer refuses it, without the tensor's name.
        return torch.empty(shape, dtype=dtypes[dtype])
    return torch.frombuffer(data, dtype=dtypes[dtype]).view(shape)
