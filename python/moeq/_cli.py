"""The `moeq` command."""

import argparse
import json
import os
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from moeq import __version__, _core
from moeq._lazy import require_torch
from moeq._progress import progress_bar
from moeq._report import format_evaluation, format_report, size_text
from moeq._sources import find_checkpoint, local_path
from moeq._terminal import one_line, printable, printable_libraries, warn
from moeq._text import read_sample
from moeq._verify import name_of, past_the_limit, report_lines, verify

if TYPE_CHECKING:
    import torch

    from moeq._calibrate import Calibrator

_SCHEMES = "w4afp8, w8a8, w4a16, w4a16-asym, w4a8, fp8-block or fp8-channel"
_SOURCE = "a checkpoint folder or a Hub name"
_TOKENS = 16384


def _device(options: argparse.Namespace) -> "torch.device":
    """Calibrating and evaluating need only PyTorch's BLAS, so any GPU will do."""
    import torch

    from moeq._devices import parse_device

    return parse_device(options.device or ("cuda" if torch.cuda.is_available() else "cpu"))


def _write_calibrated(
    source: Path, options: argparse.Namespace, write: Callable[[_core.Calibration], list[str]]
) -> list[str]:
    tokens = options.calibration_tokens or _TOKENS
    sample = read_sample(local_path(options.calibration), tokens)
    inputs = f"{tokens} tokens of {sample.digest()}"

    # Made for the first expert, so that what the core refuses is refused before PyTorch loads.
    @cache
    def calibrator() -> "Calibrator":
        with require_torch("--calibration"):
            from moeq._calibrate import Calibrator, read_inputs
        return Calibrator(read_inputs(source, sample, tokens, _device(options)), warn)

    warnings = write(_core.Calibration(lambda *turn: calibrator()(*turn), options.static, inputs))
    return warnings + calibrator().warnings()


def _write(options: argparse.Namespace, quantization: _core.Quantization | None) -> None:
    source, target = find_checkpoint(options.source, warn), local_path(options.target)
    with progress_bar("Writing", of_bytes=True) as progress:
        write = partial(
            _core.write_checkpoint,
            source,
            target,
            quantization,
            options.format,
            progress,
            warn=warn,
        )
        is_calibrated = quantization and options.calibration is not None
        warnings = _write_calibrated(source, options, write) if is_calibrated else write(None)
    for warning in warnings:
        warn(warning)
    report = json.loads(_core.Model(target, None).inspect())
    experts = report["bytes"]["experts"]
    weights = (
        3
        * len(report["layers"])
        * report["num_experts"]
        * report["hidden_size"]
        * report["expert_size"]
    )
    groups = [group for layer in report["layers"] for group in layer["groups"]]
    schemes = {g[name].partition(" hadamard")[0] for g in groups for name in ("gate", "up", "down")}
    print(
        f"Wrote {one_line(target)}: experts of {size_text(experts)}, "
        f"{experts / (2 * weights):.0%} of bf16; "
        f"{groups[0]['down'] if len(schemes) == 1 else 'several schemes'}"
    )


def _is_inline(config: str) -> bool:
    return config.lstrip().startswith("{")


def _read_config(config: str) -> str:
    try:
        text = config if _is_inline(config) else local_path(config).read_text("utf-8")
    except UnicodeDecodeError:
        raise _core.Error(f"{config}: found another encoding, expected UTF-8") from None
    if not text:
        raise _core.Error(f"{config}: found an empty file, expected mix_quant settings")
    return text


def _require(options: argparse.Namespace, needed: str, *dependents: str) -> None:
    """Refuses options that would do nothing without another."""
    for name in dependents:
        if getattr(options, name) and getattr(options, needed) is None:
            options.parser.error(f"--{name.replace('_', '-')} needs --{needed}")


def _quantize(options: argparse.Namespace) -> None:
    _require(options, "calibration", "static", "calibration_tokens", "device")
    quantization = _core.Quantization()
    if options.config is not None:
        quantization.config = _read_config(options.config)
    for name in ("scheme", "dense", "hadamard_block", "ignore", "rounding"):
        if (value := getattr(options, name)) is not None:
            setattr(quantization, name, value)
    try:
        _write(options, quantization)
    except _core.Error as error:
        # The core is given the settings, and not the name of their file.
        if options.config and not _is_inline(options.config) and "mix_quant: " in str(error):
            raise _core.Error(str(error).replace("mix_quant: ", f"{options.config}: ", 1)) from None
        raise


def _convert(options: argparse.Namespace) -> None:
    _write(options, None)


def _inspect(options: argparse.Namespace) -> None:
    report = json.loads(_core.Model(find_checkpoint(options.source), None).inspect())
    print(json.dumps(report, indent=2) if options.json else format_report(report))


def _verify(options: argparse.Namespace) -> None:
    _require(options, "against", "threshold", "heat_map")
    source = None if options.against is None else find_checkpoint(options.against)
    folder = find_checkpoint(options.source)
    report = verify(folder, source, options.threshold)
    lines = report_lines(report, options.heat_map)
    print(json.dumps(report, indent=2) if options.json else printable(lines), flush=True)
    if failed := past_the_limit(report):
        worst = failed[0]
        raise _core.Error(
            f"{folder}: {name_of(worst)}: found an error of {worst['error']:.2%}, "
            f"expected at most {worst['limit']:.2%}; past their limits: {len(failed)}"
        )


def _eval(options: argparse.Namespace) -> None:
    with require_torch("moeq eval"):
        from moeq._evaluate import evaluate
    figures = evaluate(
        find_checkpoint(options.source),
        find_checkpoint(options.against),
        local_path(options.text),
        tokens=options.tokens,
        window=options.window,
        device=_device(options),
    )
    print(json.dumps(figures, indent=2) if options.json else format_evaluation(figures))


def _generate(options: argparse.Namespace) -> None:
    with require_torch("moeq generate"):
        from moeq._generate import generate
    generate(
        options.source,
        options.prompt,
        device=options.device,
        quantization=options.quantization,
        max_new_tokens=options.max_new_tokens,
        raw=options.raw,
    )


def _bench(options: argparse.Namespace) -> None:
    with require_torch("moeq bench"):
        from moeq._bench import bench
    bench(
        device=options.device,
        schemes=options.scheme,
        models=options.model,
        token_counts=options.tokens,
        routings=options.routing,
        cliffs=options.cliffs,
        baseline=not options.no_baseline,
        stages=not options.no_stages,
        as_json=options.json,
    )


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


def _parser() -> argparse.ArgumentParser:
    # Abbreviated flags would break whenever a later release adds a similar one.
    parser = _Parser(
        prog="moeq", description="Quantize and run Mixture-of-Experts models.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"moeq {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: object, summary: str) -> argparse.ArgumentParser:
        child = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        child.set_defaults(run=run, parser=child)
        return child

    quantize = command("quantize", _quantize, "quantize a float checkpoint")
    convert = command(
        "convert", _convert, "write a quantized checkpoint in another format, with the same numbers"
    )
    for child in (quantize, convert):
        child.add_argument("source", metavar="SRC", type=_name, help=_SOURCE)
        child.add_argument("target", metavar="DST", type=_name, help="a new or empty folder")
        child.add_argument(
            "--format",
            default="moeq",
            help="moeq (the default), compressed-tensors, fastdeploy or fastdeploy-unpermuted",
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
        "--calibration-tokens", metavar="N", type=_count, help=f"(default: {_TOKENS})"
    )
    quantize.add_argument(
        "--static", action="store_true", help="make static activation scales from that text too"
    )

    inspect = command(
        "inspect", _inspect, "show each layer's schemes, the sizes, and what runs them"
    )
    inspect.add_argument("source", metavar="DIR", help=_SOURCE)

    check = command("verify", _verify, "check every tensor, and each expert's error")
    evaluate = command("eval", _eval, "measure perplexity, KL divergence and top-1 agreement")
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
        "--tokens", metavar="N", type=_count, default=_TOKENS, help=f"at most (default: {_TOKENS})"
    )
    evaluate.add_argument(
        "--window", metavar="N", type=_count, default=2048, help="tokens of context (default: 2048)"
    )
    layouts = check.add_mutually_exclusive_group()
    layouts.add_argument("--heat-map", action="store_true", help="show layers by experts")

    generate = command("generate", _generate, "answer a prompt, greedily")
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

    bench = command("bench", _bench, "time the expert layer beside PyTorch in bf16")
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


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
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
