"""The `moeq` command."""

import os
import signal
import sys
from collections.abc import Sequence

from moeq._cli.arguments import make_parser
from moeq._terminal import one_line, printable_libraries


def main(arguments: Sequence[str] | None = None) -> int:
    options = make_parser().parse_args(arguments)
    # As an exception, a polite kill stops the work as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        with printable_libraries():
            options.run(options)
        sys.stdout.flush()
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
