"""Stops a command on its way."""

from contextlib import contextmanager
from unittest import mock

from helpers import run_cli
from moeq._cli import quantize


def reporting_to(progress):
    return mock.patch.object(
        quantize, "progress_bar", contextmanager(lambda *_, **__: (yield progress))
    )


def interrupt(*arguments, share=1.0):
    """Ctrl-C comes once that share is written. Returns the staged folder."""

    def stop(done, total):
        if done >= share * total:
            raise KeyboardInterrupt

    with reporting_to(stop):
        result = run_cli(*arguments)
    assert result.code == 130
    assert result.err.endswith("moeq: interrupted; the same command goes on from here\n")
    target = arguments[2]
    assert not target.exists()
    return target.with_name(f".{target.name}.moeq-partial")
