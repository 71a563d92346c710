"""The `moeq` command."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence

from moeq._cli.arguments import parse
from moeq._cli.parser import UsageError
from moeq._progress import plain_logs
from moeq._terminal import one_line, printable_libraries


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        return _run(parse(sys.argv[1:] if arguments is None else arguments))
    except UsageError as error:
        name = error.command
        print(f"{name}: error: {one_line(error)} (see {name} --help)", file=sys.stderr)
        return 2


def _run(options: argparse.Namespace) -> int:
    # As an exception, a polite kill stops the work as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with printable_libraries(), plain_logs():
            options.run(options)
        sys.stdout.flush()
    except UsageError:
        raise
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        # A library can raise anything at a file that it does not expect.
        explains = isinstance(error, ValueError | OSError | RuntimeError | ModuleNotFoundError)
        parts = ("" if explains and str(error) else type(error).__name__, one_line(error))
        print(f"moeq: error: {': '.join(filter(None, parts))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        resumes = "; the same command goes on from here" if "target" in options else ""
        print(f"moeq: interrupted{resumes}", file=sys.stderr)
        return 130
    return 0
