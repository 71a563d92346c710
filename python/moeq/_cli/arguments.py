"""The command line's options."""

import argparse
from typing import Any, NoReturn

from moeq import __version__, _core
from moeq._cli import commands, values
from moeq._cli.evaluate import run_eval
from moeq._cli.options import TOKENS
from moeq._cli.quantize import run_convert, run_quantize
from moeq._terminal import one_line

_SCHEMES = "w4afp8, w8a8, w4a16, w4a16-asym, w4a8, fp8-block, fp8-channel, mxfp4 or nvfp4"
_SOURCE = "a checkpoint folder or a Hub name"


class _StoreOnce(argparse.Action):
    """argparse would let the last of two values win."""

    def __call__(
        self, parser: object, options: argparse.Namespace, value: Any, flag: str | None = None
    ) -> None:
        first = vars(options).setdefault("given", {}).setdefault(self.dest, value)
        if first != value:
            raise argparse.ArgumentError(self, f"found {first!r} and {value!r}, expected one value")
        setattr(options, self.dest, value)


class _StoreScheme(_StoreOnce):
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


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.register("action", None, _StoreOnce)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {one_line(message)} (see {self.prog} --help)\n")


def _add_measures(evaluate: argparse.ArgumentParser) -> None:
    text = evaluate.add_argument_group("on a text").add_argument
    text("--text", metavar="FILE", help="text, JSON or JSON lines; not the calibration text")
    text("--tokens", metavar="N", type=values.count, help=f"at most (default: {TOKENS})")
    text("--window", metavar="N", type=values.count, help="tokens of context (default: 2048)")
    text("--max-kl", metavar="X", type=values.amount, help="fail if a KL divergence is larger")
    task = evaluate.add_argument_group("on tasks of lm-evaluation-harness").add_argument
    task("--tasks", metavar="NAME,...", type=values.names, help="such as gsm8k,mmlu,ceval-valid")
    task("--task-folder", metavar="DIR", type=values.name, help="with tasks of your own")
    task("--limit", metavar="N", type=values.count, help="problems of each task (default: all)")
    task("--shots", metavar="N", type=values.count_or_zero, help="examples (default: the task's)")
    task("--batch-size", metavar="N", type=values.count, help="(default: 8)")
    task("--chat", action="store_true", help="put the problems into the chat template")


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

    quantize = command("quantize", run_quantize, "quantize a checkpoint")
    convert = command(
        "convert",
        run_convert,
        "write a quantized checkpoint in another format, with the same numbers",
    )
    others = [name for name in _core.target_names() if name != "moeq"]
    for child in (quantize, convert):
        child.add_argument("source", metavar="SRC", type=values.name, help=_SOURCE)
        child.add_argument("target", metavar="DST", type=values.name, help="a new or empty folder")
        child.add_argument(
            "--format",
            default="moeq",
            help=f"moeq (the default), {', '.join(others[:-1])} or {others[-1]}",
        )
    quantize.set_defaults(exceptions=None)
    quantize.add_argument(
        "--scheme",
        metavar="[PATTERN=]NAME",
        type=values.name,
        action=_StoreScheme,
        help=f"of the routed experts: {_SCHEMES} (default: w4afp8), or best for the least loss "
        "within 4.2 bits. With a pattern as for --ignore it is of those experts, and may be "
        "repeated",
    )
    budgets = quantize.add_mutually_exclusive_group()
    budgets.add_argument(
        "--bits",
        metavar="B",
        type=values.amount,
        help="give 8 bits to the experts that need them most, up to this mean, such as 4.5",
    )
    budgets.add_argument(
        "--size", type=values.size, help="likewise, up to this size of all tensors, such as 20GiB"
    )
    quantize.add_argument(
        "--dry-run", action="store_true", help="show the schemes and the size, and write nothing"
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
        type=values.count,
        help="inputs that share a scale in the int4 schemes (default: 128)",
    )
    quantize.add_argument(
        "--hadamard",
        dest="hadamard_block",
        metavar="N",
        type=values.count,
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
        metavar="self|FILE|DATA_SET",
        type=values.name,
        help="round the experts to lose least on text that the model writes itself, on a file of "
        "text, JSON or JSON lines, or on a data set of the Hub, as NAME[:CONFIG[:SPLIT]]",
    )
    quantize.add_argument(
        "--calibration-tokens", metavar="N", type=values.count, help=f"(default: {TOKENS})"
    )
    quantize.add_argument(
        "--static", action="store_true", help="make static activation scales from that text too"
    )

    inspect = command(
        "inspect", commands.run_inspect, "show each layer's schemes, the sizes, and what runs them"
    )
    inspect.add_argument("source", metavar="DIR", help=_SOURCE)

    check = command("verify", commands.run_verify, "check every tensor, and each expert's error")
    evaluate = command("eval", run_eval, "measure KL divergence, perplexity and task scores")
    check.add_argument("source", metavar="DIR", help=_SOURCE)
    evaluate.add_argument("source", metavar="DIR", nargs="+", help=_SOURCE)
    for child in (check, evaluate):
        child.add_argument(
            "--against", metavar="SRC", required=child is evaluate, help="what DIR was made from"
        )
    check.add_argument(
        "--threshold",
        metavar="SHARE",
        type=values.share,
        help="the relative error past which a quantized matrix fails (default: by its bits)",
    )
    check.add_argument(
        "--weights-only",
        action="store_true",
        help="do not run SRC to find the experts whose error costs most",
    )
    _add_measures(evaluate)
    layouts = check.add_mutually_exclusive_group()
    layouts.add_argument("--heat-map", action="store_true", help="show layers by experts")

    generate = command("generate", commands.run_generate, "answer a prompt, greedily")
    generate.add_argument("source", metavar="DIR", help=_SOURCE)
    generate.add_argument("--prompt", metavar="TEXT", type=values.utf8, required=True)
    generate.add_argument(
        "--max-new-tokens", metavar="N", type=values.count, default=128, help="(default: 128)"
    )
    generate.add_argument(
        "--quantization", metavar="SCHEME", help="quantize a float checkpoint while it loads"
    )
    generate.add_argument(
        "--raw", action="store_true", help="continue the prompt, without the chat template"
    )
    decoding = generate.add_mutually_exclusive_group()
    for name, purpose in (
        ("compile", "on a GPU, add torch.compile to the CUDA graph; needs a C compiler"),
        ("eager", "on a GPU, decode without a CUDA graph, and with a cache that grows"),
    ):
        decoding.add_argument(
            f"--{name}", dest="decoding", action="store_const", const=name, help=purpose
        )

    bench = command("bench", commands.run_bench, "time the expert layer beside PyTorch in bf16")
    bench.add_argument("--scheme", nargs="+", action="extend", help=f"{_SCHEMES} (default: w4afp8)")
    bench.add_argument(
        "--model",
        nargs="+",
        action="extend",
        help="a name such as qwen3-30b or mixtral-8x7b, dense, host, or HIDDEN,SIZE,EXPERTS,TOP_K",
    )
    bench.add_argument("--tokens", nargs="+", action="extend", metavar="N", type=values.count)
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
