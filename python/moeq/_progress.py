"""Progress: a bar on a terminal, and plain lines in a log."""

import io
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

from tqdm import tqdm

_WITHOUT_COUNTS = "{l_bar}{bar}| {elapsed}<{remaining}"
_LINE = {
    "bar_format": "{desc}: {percentage:.0f}% after {elapsed}, {remaining} to go",
    "ncols": None,
}
_SECONDS_BETWEEN_LINES = 10


class _Lines(io.TextIOBase):
    """tqdm redraws a bar after a carriage return, and wipes it with spaces."""

    def write(self, text: str) -> int:
        if line := text.strip():
            print(line, file=sys.stderr, flush=True)
        return len(text)


def _for_a_log() -> dict[str, Any]:
    return {
        "file": _Lines(),
        "ncols": 0,
        "dynamic_ncols": False,
        "position": 0,
        "leave": False,
        "delay": _SECONDS_BETWEEN_LINES,
        "mininterval": _SECONDS_BETWEEN_LINES,
    }


@contextmanager
def plain_logs() -> Iterator[None]:
    """Also for the bars of the Hub, of transformers and of the evaluation harness."""
    start = tqdm.__init__

    @wraps(start)
    def start_plainly(bar: tqdm, *arguments: Any, **settings: Any) -> None:
        if not isinstance(settings.get("file"), _Lines):
            settings |= _for_a_log() | {"bar_format": None}
        start(bar, *arguments, **settings)

    if not sys.stderr.isatty():
        tqdm.__init__ = start_plainly
    try:
        yield
    finally:
        tqdm.__init__ = start


@contextmanager
def progress_bar(label: str, *, of_bytes: bool = False) -> Iterator[Callable[[int, int], None]]:
    """Gives a function of (done, total).

    The bar appears with the first work done, so that a refusal is the only line.
    """
    bars: list[tqdm] = []

    def report(done: int, total: int) -> None:
        if not bars:
            settings: dict[str, Any] = (
                {"unit": "B", "unit_scale": True} if of_bytes else {"bar_format": _WITHOUT_COUNTS}
            )
            settings |= {"leave": False} if sys.stderr.isatty() else _for_a_log() | _LINE
            bars.append(tqdm(desc=label, total=total, **settings))
        bars[0].update(done - bars[0].n)

    try:
        yield report
    finally:
        for bar in bars:
            bar.close()
