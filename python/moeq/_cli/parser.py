"""argparse, with refusals of one line and no value that silently wins."""

import argparse
from typing import Any, NoReturn

from moeq import _core


class UsageError(_core.Error):
    def __init__(self, message: str, command: str) -> None:
        super().__init__(message)
        self.command = command


class _StoreOnce(argparse.Action):
    """argparse would let the last of two values win."""

    def __call__(
        self, parser: object, options: argparse.Namespace, value: Any, flag: str | None = None
    ) -> None:
        first = vars(options).setdefault("given", {}).setdefault(self.dest, value)
        if first != value:
            found = "two" if self.dest == "token" else f"{first!r} and {value!r}"
            raise argparse.ArgumentError(self, f"found {found}, expected one value")
        setattr(options, self.dest, value)


class StoreScheme(_StoreOnce):
    """A pattern may have an = of its own, but no scheme's name has."""

    def __call__(
        self, parser: object, options: argparse.Namespace, value: Any, flag: str | None = None
    ) -> None:
        pattern, is_exception, scheme = value.rpartition("=")
        if not is_exception:
            return super().__call__(parser, options, value, flag)
        if not pattern or not scheme:
            raise argparse.ArgumentError(self, f"found {value!r}, expected NAME or PATTERN=NAME")
        options.exceptions = [*(options.exceptions or ()), (pattern, scheme)]


class Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        # Abbreviated flags would break whenever a later release adds a similar one.
        super().__init__(
            allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter, **settings
        )
        self.register("action", None, _StoreOnce)

    def error(self, message: str) -> NoReturn:
        raise UsageError(message, self.prog)
