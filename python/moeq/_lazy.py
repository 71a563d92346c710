"""Keeps PyTorch and transformers from being imported before they are needed."""

import importlib.util
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType


@contextmanager
def require_torch(feature: str) -> Iterator[None]:
    """Turns a failed import of the optional packages into advice."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name not in ("torch", "transformers", "accelerate"):
            raise
        message = f"{feature} needs {error.name}: pip install 'moeq[torch]'"
        raise ModuleNotFoundError(message, name=error.name) from None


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


class _Watcher(MetaPathFinder):
    def __init__(self, name: str, action: Callable[[], object]) -> None:
        self._name = name
        self._action = action
        self._searching = False

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(fullname)
        finally:
            self._searching = False
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_then_act(module: ModuleType) -> None:
            execute(module)
            self._action()

        spec.loader.exec_module = execute_then_act  # type: ignore[method-assign]
        return spec


def when_imported(name: str, action: Callable[[], object]) -> None:
    """Runs `action` once the module is imported, which may be now."""
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _Watcher(name, action))
