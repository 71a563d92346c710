"""Capturing a CUDA graph."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """A wait that reached CUDA would break the capture, and PyTorch's random numbers with it."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # That the setting is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


def capture(step: Callable[[], Any], device: torch.device) -> Callable[[], Any]:
    """Gives what does the step, which this does not."""
    graph = torch.cuda.CUDAGraph()
    stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
    with (
        torch.cuda.device(device),
        torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"),
        _refusing_to_wait(),
    ):
        output = step()

    def replay() -> Any:
        graph.replay()
        return output

    return replay
