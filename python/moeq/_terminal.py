"""Keeps what comes from a checkpoint or a user from driving the terminal."""

import logging
import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import Any

from tqdm import tqdm

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")


def printable(lines: Iterable[str]) -> str:
    return "\n".join("".join(c if c.isprintable() else "?" for c in line) for line in lines)


def one_line(message: object) -> str:
    return printable([" ".join(filter(None, str(message).splitlines()))])


def prose(text: str) -> str:
    """Keeps lines and tabs, and the joiners and spaces that scripts and emoji need."""
    return _CONTROLS.sub("?", text.replace("\r", ""))


def warn(message: object, *_: object) -> None:
    tqdm.write(f"moeq: warning: {one_line(message)}", file=sys.stderr)


@contextmanager
def printable_libraries() -> Iterator[None]:
    """Their logs and warnings quote a checkpoint's names and settings too."""
    make_record = logging.getLogRecordFactory()

    def make_printable(*arguments: Any, **named: Any) -> logging.LogRecord:
        record = make_record(*arguments, **named)
        try:
            message = record.getMessage()
        except (TypeError, ValueError):  # A library's slip in a log must not end the run.
            message = str(record.msg)
        record.msg, record.args = printable(_COLOURS.sub("", message).split("\n")), ()
        return record

    logging.setLogRecordFactory(make_printable)
    # Not catch_warnings, which would also drop the filters of libraries imported meanwhile.
    show, warnings.showwarning = warnings.showwarning, warn  # type: ignore[assignment]
    try:
        yield
    finally:
        warnings.showwarning = show
        logging.setLogRecordFactory(make_record)


def ranges_text(numbers: Iterable[int]) -> str:
    """[0, 1, 2, 5] as "0-2, 5"."""
    runs = ([n for _, n in run] for _, run in groupby(enumerate(numbers), lambda p: p[1] - p[0]))
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
