"""Compares the tensors of ranks on their devices, in steps that compile and can be captured."""

import zlib
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from moeq import _core
from moeq._parallel.ranks import Ranks
from moeq._torch import ops
from moeq._torch.devices import follow_thread_setting

_WHY = "an all_reduce needs the same tokens and routing on every rank"

_library: Any = torch.library.Library("moeq", "FRAGMENT")  # type: ignore[no-untyped-call]
_library.define("digests(Tensor[] tensors, Tensor loads, int rank, int ranks) -> Tensor")
# It does not change `loads`. But a compiler now keeps the call, and ahead of the layer's own work.
_library.define("require_equal(Tensor digests, Tensor(a!) loads, bool may_wait) -> ()")


def add_digest(total: torch.Tensor, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Of their order, shapes, dtypes and bytes. `total` is int64 [1]."""
    follow_thread_setting()
    for index, tensor in enumerate(tensors):
        seed = zlib.crc32(f"{index} {tensor.shape} {tensor.dtype}".encode())
        dense = tensor.to(total.device).resolve_neg().contiguous()
        _core.add_digest(dense.as_strided([dense.numel()], [1]).view(torch.uint8), seed, total)
    return total


def _digests(
    tensors: Sequence[torch.Tensor], loads: torch.Tensor, rank: int, ranks: int
) -> torch.Tensor:
    """With zeros for the other ranks, so that a sum gathers them."""
    digests = loads.new_zeros(ranks)
    add_digest(digests[rank : rank + 1], tensors)
    return digests


def _require_equal(digests: torch.Tensor, loads: torch.Tensor, may_wait: bool) -> None:
    if digests.is_cuda and (not may_wait or torch.cuda.is_current_stream_capturing()):
        _core.assert_equal_digests(digests)
        return
    found = [f"{value % 2**64:016x}" for value in digests.tolist()]
    for rank, value in enumerate(found):
        if value != found[0]:
            raise _core.Error(
                f"rank {rank}: found the tokens {value}, expected rank 0's {found[0]}: {_WHY}"
            )


def require_same(
    ranks: Ranks, tensors: Sequence[torch.Tensor], loads: torch.Tensor, may_wait: bool
) -> None:
    """Raises on every rank, or if it may not wait for a GPU, fails an assertion there.

    The digests travel by themselves, since ranks that sum outputs of different sizes hang or abort.
    """
    tensors = [tensor.detach() for tensor in tensors]
    dispatches = ops.needs_dispatcher((*tensors, loads))
    digests = (torch.ops.moeq.digests if dispatches else _digests)(
        tensors, loads, ranks.rank, ranks.count
    )
    dist.all_reduce(digests, group=ranks.group)
    (torch.ops.moeq.require_equal if dispatches else _require_equal)(digests, loads, may_wait)


for _device in ("CPU", "CUDA"):
    _library.impl("digests", _digests, _device)
    _library.impl("require_equal", _require_equal, _device)

torch.library.register_fake(
    "moeq::digests", lambda tensors, loads, rank, ranks: loads.new_empty(ranks), lib=_library
)
torch.library.register_fake("moeq::require_equal", lambda *arguments: None, lib=_library)
