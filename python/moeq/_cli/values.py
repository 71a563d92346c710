"""Parses the values of options."""

import argparse
import re
from contextlib import suppress

_SIZE = re.compile(r"(\d+\.?\d*) ?(?:([KMGT])(i?))?B?", re.ASCII | re.IGNORECASE)


def count(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"found {text!r}, expected a positive integer")
    return int(text)


def share(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) <= 1:
            return float(text)
    raise argparse.ArgumentTypeError(f"found {text!r}, expected a share up to 1, such as 0.15")


def utf8(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise argparse.ArgumentTypeError("found another encoding, expected UTF-8") from None
    return text


def name(text: str) -> str:
    """An unset variable of the shell must not mean the default, or the current folder."""
    if not text:
        raise argparse.ArgumentTypeError("found an empty string, expected a name")
    return text


def count_or_zero(text: str) -> int:
    return 0 if text == "0" else count(text)


def amount(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) <= 1000:
            return float(text)
    raise argparse.ArgumentTypeError(f"found {text!r}, expected a number from 0 to 1000")


def size(text: str) -> int:
    """GB are powers of 1000, and GiB of 1024."""
    if match := _SIZE.fullmatch(text):
        number, prefix, is_binary = match.groups()
        power = "KMGT".index(prefix.upper()) + 1 if prefix else 0
        if (total := float(number) * (1024 if is_binary else 1000) ** power) < 2**62:
            return int(total)
    raise argparse.ArgumentTypeError(f"found {text!r}, expected a size such as 20GiB or 500MB")


def names(text: str) -> list[str]:
    return [*dict.fromkeys(name(part.strip()) for part in text.split(","))]
