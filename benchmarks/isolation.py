"""Runs measurements in a child process: after a kernel's fault, a process cannot use the GPU."""

import multiprocessing
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import torch

# A new child takes several seconds, so a fault in every cell must not be retried in every cell.
_MOST_RESTARTS = 4


class JobError(Exception):
    """A job did not return. The message is the reason, on one line."""


def describe_error(error: BaseException) -> str:
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} in {place.name}: {' '.join(str(error).split())[:400]}"


def _gpu_is_usable() -> bool:
    try:
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True


@torch.inference_mode()
def _serve(connection: Connection) -> None:
    while True:
        job, arguments = connection.recv()
        try:
            connection.send(("done", job(*arguments)))
        except Exception as error:
            traceback.print_exc()
            connection.send(("failed" if _gpu_is_usable() else "fatal", describe_error(error)))


class Child:
    def __init__(self, seconds_per_job: float) -> None:
        self._seconds_per_job = seconds_per_job
        self._restarts = 0
        self._start()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs,), daemon=True)
        self._process.start()
        theirs.close()

    def close(self) -> None:
        self._process.kill()
        self._process.join()

    def run(self, job: Callable[..., Any], *arguments: Any) -> Any:
        if self._restarts > _MOST_RESTARTS:
            raise JobError(f"not run, after {self._restarts} jobs that ended their process")
        try:
            self._connection.send((job, arguments))
            if self._connection.poll(self._seconds_per_job):
                outcome, value = self._connection.recv()
            else:
                outcome, value = "fatal", f"no result after {self._seconds_per_job:g} seconds"
        except (EOFError, OSError):
            self._process.join()
            outcome, value = "fatal", f"the process ended with status {self._process.exitcode}"
        if outcome == "done":
            return value
        if outcome == "fatal":
            self.close()
            self._restarts += 1
            if self._restarts <= _MOST_RESTARTS:
                self._start()
        raise JobError(value)
