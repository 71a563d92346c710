"""Runs measurements in a child process: after a kernel's fault, a process cannot use the GPU."""

import multiprocessing
import os
import traceback
from collections.abc import Callable
from typing import Any

import torch
from pebble import ProcessExpired, ProcessPool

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
def _attempt(job: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return job(*arguments)
    except Exception as error:
        traceback.print_exc()
        if not _gpu_is_usable():
            os._exit(1)
        raise JobError(describe_error(error)) from None


class Child:
    def __init__(self, seconds_per_job: float) -> None:
        self._seconds_per_job = seconds_per_job
        self._restarts = 0
        self._pool = ProcessPool(max_workers=1, context=multiprocessing.get_context("spawn"))

    def close(self) -> None:
        self._pool.stop()
        self._pool.join()

    def run(self, job: Callable[..., Any], *arguments: Any) -> Any:
        if self._restarts > _MOST_RESTARTS:
            raise JobError(f"not run, after {self._restarts} jobs that ended their process")
        try:
            return self._pool.submit(_attempt, self._seconds_per_job, job, *arguments).result()
        except TimeoutError:
            reason = f"no result after {self._seconds_per_job:g} seconds"
        except ProcessExpired as error:
            reason = f"the process ended with status {error.exitcode}"
        self._restarts += 1
        raise JobError(reason)
