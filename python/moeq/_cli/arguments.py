"""The command line's options."""

import argparse
from contextlib import suppress
from typing import Any, NoReturn

from moeq import __version__, _core
from moeq._cli import commands
from moeq._terminal import one_line

_SCHEMES = "w4afp8, w8a8, w4a16, w4a16-asym, w4a8, fp8-block, fp8-channel, mxfp4 or nvfp4"
_SOURCE = "a checkpoint folder or a Hub name"


def _count(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"found {text!r}, expected a positive integer")
    return int(text)


def _share(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) <= 1:
            return float(text)
    raise argparse.ArgumentTypeError(f"found {text!r}, expected a share up to 1, such as 0.15")


def _text(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise argparse.ArgumentTypeError("found another encoding, expected UTF-8") from None
    return text


def _name(text: str) -> str:
    """An unset variable of the shell must not mean the default, or the current folder."""
    if not text:
        raise argparse.ArgumentTypeError("found an empty string, expected a name")
    return text


class _StoreOnce(argparse.Action):
    """argparse would let the last of two values win."""

    def __call__(
        self, parser: object, options: argparse.Namespace, value: Any, flag: str | None = None
    ) -> None:
        first = vars(options).setdefault("given", {}).setdefault(self.dest, value)
        if first != value:
            raise argparse.ArgumentError(self, f"found {first!r} and {value!r}, expected one value")
        setattr(options, self.dest, value)


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.register("action", None, _StoreOnce)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {one_line(message)} (see {self.prog} --help)\n")


def make_parser() -> argparse.ArgumentParser:
    # Abbreviated flags would break whenever a later release adds a similar one.
    parser = _Parser(
        prog="moeq", description="Quantize and run Mixture-of-Experts models.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"moeq {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: object, summary: str) -> argparse.ArgumentParser:
        child = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        child.set_defaults(run=run, parser=child)
        return child

    quantize = command("quantize", commands.run_quantize, "quantize a checkpoint")
    convert = command(
        "convert",
        commands.run_convert,
        "write a quantized checkpoint in another format, with the same numbers",
    )
    others = [name for name in _core.target_names() if name != "moeq"]
    for child in (quantize, convert):
        child.add_argument("source", metavar="SRC", type=_name, help=_SOURCE)
        child.add_argument("target", metavar="DST", type=_name, help="a new or empty folder")
        child.add_argument(
            "--format",
            default="moeq",
            help=f"moeq (the default), {', '.join(others[:-1])} or {others[-1]}",
        )
    quantize.add_argument(
        "--scheme", type=_name, help=f"of the routed experts: {_SCHEMES} (default: w4afp8)"
    )
    quantize.add_argument(
        "--dense", metavar="SCHEME", help="quantize attention, dense and shared-expert layers too"
    )
    quantize.add_argument(
        "--config", metavar="FILE_OR_JSON", help="mix_quant settings; other flags override them"
    )
    quantize.add_argument(
        "--group-size",
        metavar="N",
        type=_count,
        help="inputs that share a scale in the int4 schemes (default: 128)",
    )
    quantize.add_argument(
        "--hadamard",
        dest="hadamard_block",
        metavar="N",
        type=_count,
        help="block of the rotation before the down projection; 1 for none",
    )
    quantize.add_argument(
        "--ignore",
        metavar="PATTERN",
        action="append",
        help="leave unquantized a module, all under a parent module, or re:REGEX; may be repeated",
    )
    quantize.add_argument(
        "--rounding", help="search (the default), minmax as in LLM Compressor, or fastdeploy"
    )
    quantize.add_argument(
        "--calibration",
        metavar="TEXT_FILE",
        help="round the experts to lose least on this text, JSON or JSON lines",
    )
    quantize.add_argument(
        "--calibration-tokens", metavar="N", type=_count, help=f"(default: {commands.TOKENS})"
    )
    quantize.add_argument(
        "--static", action="store_true", help="make static activation scales from that text too"
    )

    inspect = command(
        "inspect", commands.run_inspect, "show each layer's schemes, the sizes, and what runs them"
    )
    inspect.add_argument("source", metavar="DIR", help=_SOURCE)

    check = command("verify", commands.run_verify, "check every tensor, and each expert's error")
    evaluate = command(
        "eval", commands.run_eval, "measure perplexity, KL divergence and top-1 agreement"
    )
    for child in (check, evaluate):
        child.add_argument("source", metavar="DIR", help=_SOURCE)
        child.add_argument(
            "--against", metavar="SRC", required=child is evaluate, help="what DIR was made from"
        )
    check.add_argument(
        "--threshold",
        metavar="SHARE",
        type=_share,
        help="the relative error past which a quantized matrix fails (default: by its bits)",
    )
    evaluate.add_argument(
        "--text",
        metavar="FILE",
        required=True,
        help="text, JSON or JSON lines; not the calibration text",
    )
    evaluate.add_argument(
        "--tokens",
        metavar="N",
        type=_count,
        default=commands.TOKENS,
        help=f"at most (default: {commands.TOKENS})",
    )
    evaluate.add_argument(
        "--window", metavar="N", type=_count, default=2048, help="tokens of context (default: 2048)"
    )
    layouts = check.add_mutually_exclusive_group()
    layouts.add_argument("--heat-map", action="store_true", help="show layers by experts")

    generate = command("generate", commands.run_generate, "answer a prompt, greedily")
    generate.add_argument("source", metavar="DIR", help=_SOURCE)
    generate.add_argument("--prompt", metavar="TEXT", type=_text, required=True)
    generate.add_argument(
        "--max-new-tokens", metavar="N", type=_count, default=128, help="(default: 128)"
    )
    generate.add_argument(
        "--quantization", metavar="SCHEME", help="quantize a float checkpoint while it loads"
    )
    generate.add_argument(
        "--raw", action="store_true", help="continue the prompt, without the chat template"
    )

    bench = command("bench", commands.run_bench, "time the expert layer beside PyTorch in bf16")
    bench.add_argument("--scheme", nargs="+", action="extend", help=f"{_SCHEMES} (default: w4afp8)")
    bench.add_argument(
        "--model",
        nargs="+",
        action="extend",
        help="a name such as qwen3-30b or mixtral-8x7b, dense, host, or HIDDEN,SIZE,EXPERTS,TOP_K",
    )
    bench.add_argument("--tokens", nargs="+", action="extend", metavar="N", type=_count)
    bench.add_argument("--routing", nargs="+", action="extend", choices=["uniform", "zipf"])
    bench.add_argument(
        "--cliffs",
        action="store_true",
        help="default to other models' shapes, odd token counts and both routings",
    )
    bench.add_argument("--no-baseline", action="store_true", help="do not time PyTorch")
    bench.add_argument("--no-stages", action="store_true", help="do not time the stages")

    for child in (quantize, evaluate, generate, bench):
        child.add_argument("--device", help="cpu or cuda (default: the GPU if there is one)")
    for options in (inspect, layouts, evaluate, bench):
        options.add_argument("--json", action="store_true", help="print JSON")
    return parser
