"""Sizes in bytes, as people write and read them."""

import re

from moeq import _core

_SIZE = re.compile(r"(\d+\.?\d*) ?(?:([KMGT])(i?))?B?", re.ASCII | re.IGNORECASE)


def parse_size(size: str | int) -> int:
    """GB are powers of 1000, and GiB of 1024."""
    if match := _SIZE.fullmatch(str(size)):
        number, prefix, is_binary = match.groups()
        power = "KMGT".index(prefix.upper()) + 1 if prefix else 0
        if (total := float(number) * (1024 if is_binary else 1000) ** power) < 2**62:
            return int(total)
    raise _core.Error(f"found {size!r}, expected a size such as 20GiB or 500MB")


def size_text(count: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} TiB"
