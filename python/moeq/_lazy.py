"""Keeps PyTorch and transformers from being imported before they are needed."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import FunctionType

_EXTRAS = {
    "torch": ("torch", "transformers", "accelerate", "greenlet"),
    "plot": ("matplotlib",),
    "tasks": ("torch", "transformers", "accelerate", "greenlet", "lm_eval", "datasets"),
}


@contextmanager
def require_extra(feature: str, extra: str) -> Iterator[None]:
    """Turns a failed import of the optional packages into advice."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name not in _EXTRAS[extra]:
            raise
        message = f"{feature} needs {error.name}: pip install 'moeq[{extra}]'"
        raise ModuleNotFoundError(message, name=error.name) from None


require_torch = partial(require_extra, extra="torch")


def unpin_process_group() -> None:
    """Imports a part of PyTorch that moeq comes to need, and frees the group that it holds.

    Its default arguments keep the process group of the moment of its import, so destroying the
    group no longer stops Gloo's threads. One that frees a tensor while Python exits aborts the
    process. None, which they are after an earlier import, stands for the same group.
    """
    with suppress(ImportError):  # It is deprecated, and some builds have no torch.distributed.
        module = importlib.import_module("torch.distributed.nn.functional")
        for function in vars(module).values():
            if isinstance(function, FunctionType) and function.__defaults__:
                function.__defaults__ = tuple(
                    None if isinstance(value, module.dist.ProcessGroup) else value
                    for value in function.__defaults__
                )
