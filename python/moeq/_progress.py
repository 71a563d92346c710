"""The commands' progress bar."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

_WITHOUT_COUNTS = "{l_bar}{bar}| {elapsed}<{remaining}"


@contextmanager
def progress_bar(label: str, *, of_bytes: bool = False) -> Iterator[Callable[[int, int], None]]:
    """Gives a function of (done, total).

    The bar appears with the first work done, so that a refusal is the only line.
    """
    bars: list[tqdm] = []

    def report(done: int, total: int) -> None:
        if not bars:
            pace = {"mininterval": 0.1} if sys.stderr.isatty() else {"mininterval": 5, "delay": 5}
            counts = (
                {"unit": "B", "unit_scale": True} if of_bytes else {"bar_format": _WITHOUT_COUNTS}
            )
            bars.append(tqdm(desc=label, total=total, leave=False, **pace, **counts))
        bars[0].update(done - bars[0].n)

    try:
        yield report
    finally:
        for bar in bars:
            bar.close()
