"""Parses the values of options."""

import argparse
from contextlib import suppress

from moeq._sizes import parse_size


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
    try:
        return parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(error) from None


def seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**64:
        raise argparse.ArgumentTypeError(f"found {text!r}, expected an integer from 0 to 2^64 - 1")
    return int(text)


def names_picture(text: str) -> bool:
    return text.lower().endswith(".png")


def picture(text: str) -> str:
    if text and not names_picture(text):
        raise argparse.ArgumentTypeError(f"found {text!r}, expected a name that ends in .png")
    return text


def names(text: str) -> list[str]:
    return [*dict.fromkeys(name(part.strip()) for part in text.split(","))]
