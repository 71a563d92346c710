"""The command line's options."""

import argparse
from collections.abc import Sequence
from itertools import pairwise

from moeq import __version__, _core
from moeq._cli import commands, values
from moeq._cli.evaluate import run_eval
from moeq._cli.help import epilog
from moeq._cli.options import TOKENS
from moeq._cli.parser import Parser, StoreScheme
from moeq._cli.quantize import run_convert, run_quantize

_SOURCE = "a checkpoint folder or a Hub name"


def _add_place(command: Parser, *, has_against: bool = False) -> None:
    add = command.add_argument_group("for models on the Hub").add_argument
    add("--revision", metavar="REV", type=values.name, help="a branch, a tag or a commit")
    add("--subfolder", metavar="NAME", type=values.name, help="where in it the model lies")
    if has_against:
        add("--against-revision", metavar="REV", type=values.name, help="the same for SRC")
        add("--against-subfolder", metavar="NAME", type=values.name, help="the same for SRC")
    add("--cache-dir", metavar="DIR", type=values.name, help="(default: the Hub's own cache)")
    add("--token", type=values.name, help="other users can see it here; HF_TOKEN is safer")
    add("--local-files-only", action="store_true", help="take the model from the cache alone")


def _add_device(command: Parser) -> None:
    command.add_argument("--device", help="cpu or cuda (default: the GPU if there is one)")


def _add_json(command: Parser) -> None:
    command.add_argument("--json", action="store_true", help="print JSON")


def _convert(command: Parser) -> None:
    add = command.add_argument
    others = [name for name in _core.target_names() if name != "moeq"]
    add("source", metavar="SRC", type=values.name, help=_SOURCE)
    add("target", metavar="DST", type=values.name, help="a new or empty folder")
    add(
        "--format",
        default="moeq",
        help=f"moeq (the default), {', '.join(others[:-1])} or {others[-1]}",
    )
    add("--max-shard-size", metavar="SIZE", type=values.size, help="of a file (default: 4GiB)")
    _add_place(command)


def _quantize(command: Parser) -> None:
    _convert(command)
    add = command.add_argument
    command.set_defaults(exceptions=None)
    add(
        "--scheme",
        metavar="[PATTERN=]NAME",
        type=values.name,
        action=StoreScheme,
        help="of the routed experts (default: w4afp8). With a pattern as for --ignore it is of "
        "those experts, and may be repeated",
    )
    budget = command.add_mutually_exclusive_group().add_argument
    budget(
        "--bits",
        metavar="B",
        type=values.amount,
        help="give 8 bits to the experts that need them most, up to this mean, such as 4.5",
    )
    budget("--size", type=values.size, help="likewise, up to this size of all tensors, as 20GiB")
    add("--dry-run", action="store_true", help="show the schemes and the size, and write nothing")
    add("--dense", metavar="SCHEME", help="quantize attention, dense and shared-expert layers too")
    add("--config", metavar="FILE_OR_JSON", help="mix_quant settings; other flags override them")
    add(
        "--group-size",
        metavar="N",
        type=values.count,
        help="inputs that share a scale in the int4 schemes (default: 128)",
    )
    add(
        "--hadamard",
        dest="hadamard_block",
        metavar="N",
        type=values.count,
        help="block of the rotation before the down projection; 1 for none",
    )
    add(
        "--ignore",
        metavar="PATTERN",
        action="append",
        help="leave unquantized a module, all under a parent module, or re:REGEX; may be repeated",
    )
    add("--rounding", help="search (the default), minmax as in LLM Compressor, or fastdeploy")
    add(
        "--calibration",
        metavar="self|FILE|DATA_SET",
        type=values.name,
        help="round the experts to lose least on text that the model writes itself, on a file of "
        "text, JSON or JSON lines, or on a data set of the Hub, as NAME[:CONFIG[:SPLIT]]",
    )
    add("--calibration-tokens", metavar="N", type=values.count, help=f"(default: {TOKENS})")
    add("--static", action="store_true", help="make static activation scales from that text too")
    _add_device(command)


def _inspect(command: Parser) -> None:
    command.add_argument("source", metavar="DIR", help=_SOURCE)
    _add_json(command)
    _add_place(command)


def _verify(command: Parser) -> None:
    add = command.add_argument
    add("source", metavar="DIR", help=_SOURCE)
    add("--against", metavar="SRC", help="what DIR was made from")
    add(
        "--threshold",
        metavar="SHARE",
        type=values.share,
        help="the relative error past which a quantized matrix fails (default: by its bits)",
    )
    add(
        "--weights-only",
        action="store_true",
        help="do not run SRC to find the experts whose error costs most",
    )
    add(
        "--heat-map",
        metavar="FILE.png",
        nargs="?",
        const="",
        type=values.picture,
        help="show each expert's error, in a picture or without a name as text",
    )
    _add_json(command)
    _add_place(command, has_against=True)


def _eval(command: Parser) -> None:
    command.add_argument("source", metavar="DIR", nargs="+", help=_SOURCE)
    command.add_argument("--against", metavar="SRC", required=True, help="what DIR was made from")
    text = command.add_argument_group("on a text").add_argument
    text("--text", metavar="FILE", help="text, JSON or JSON lines; not the calibration text")
    text("--tokens", metavar="N", type=values.count, help=f"at most (default: {TOKENS})")
    text("--window", metavar="N", type=values.count, help="tokens of context (default: 2048)")
    text("--max-kl", metavar="X", type=values.amount, help="fail if a KL divergence is larger")
    task = command.add_argument_group("on tasks of lm-evaluation-harness").add_argument
    task("--tasks", metavar="NAME,...", type=values.names, help="such as gsm8k,mmlu,ceval-valid")
    task("--task-folder", metavar="DIR", type=values.name, help="with tasks of your own")
    task("--limit", metavar="N", type=values.count, help="problems of each task (default: all)")
    task("--shots", metavar="N", type=values.count_or_zero, help="examples (default: the task's)")
    task("--batch-size", metavar="N", type=values.count, help="(default: 8)")
    task("--chat", action="store_true", help="put the problems into the chat template")
    _add_device(command)
    _add_json(command)
    _add_place(command, has_against=True)


def _add_answering(command: Parser, most: int, otherwise: str) -> None:
    add = command.add_argument
    add("source", metavar="DIR", help=_SOURCE)
    add("--system", metavar="TEXT", type=values.utf8, help="the system message")
    add("--max-new-tokens", metavar="N", type=values.count, default=most, help=f"(default: {most})")
    add("--quantization", metavar="SCHEME", help="quantize the checkpoint while it loads")
    _add_device(command)
    add(
        "--gpu-memory",
        metavar="SIZE",
        type=values.size,
        help="for the weights, such as 20GiB. Experts that do not fit stay on the host, behind a "
        "cache (default: what is free)",
    )
    add("--cpu-assist", action="store_true", help="let the CPU compute some of that cache's misses")
    decoding = command.add_mutually_exclusive_group().add_argument
    for name, purpose in (
        ("compile", "on a GPU, add torch.compile to the CUDA graph; needs a C compiler"),
        ("eager", "on a GPU, decode without a CUDA graph, and with a cache that grows"),
    ):
        decoding(f"--{name}", dest="decoding", action="store_const", const=name, help=purpose)
    sampling = command.add_argument_group("sampling", f"Without the first three, {otherwise}.")
    add = sampling.add_argument
    add("--temperature", metavar="T", type=values.amount, help="0 takes the likeliest token")
    add("--top-p", metavar="P", type=values.share, help="keep the likeliest tokens up to this sum")
    add("--top-k", metavar="K", type=values.count_or_zero, help="keep so many; 0 keeps all")
    add("--seed", metavar="N", type=values.seed, help="makes sampling repeat")
    _add_place(command)


def _generate(command: Parser) -> None:
    add = command.add_argument
    add("--prompt", metavar="TEXT", type=values.utf8, required=True)
    add("--raw", action="store_true", help="continue the prompt, without the chat template")
    _add_answering(command, 128, "it takes the likeliest token each time")


def _chat(command: Parser) -> None:
    _add_answering(command, 4096, "it follows the model's generation_config.json")


def _bench(command: Parser) -> None:
    add = command.add_argument
    add("--scheme", nargs="+", action="extend", help="(default: w4afp8)")
    add(
        "--model",
        nargs="+",
        action="extend",
        help="a name such as qwen3-30b, dense, host, offload, or HIDDEN,SIZE,EXPERTS,TOP_K",
    )
    add("--tokens", nargs="+", action="extend", metavar="N", type=values.count)
    add("--routing", nargs="+", action="extend", choices=["uniform", "zipf"])
    add(
        "--cliffs",
        action="store_true",
        help="default to other models' shapes, odd token counts and both routings",
    )
    add("--no-baseline", action="store_true", help="do not time PyTorch")
    add("--no-stages", action="store_true", help="do not time the stages")
    _add_device(command)
    _add_json(command)


_COMMANDS = {
    "quantize": (_quantize, run_quantize, "quantize a checkpoint"),
    "convert": (_convert, run_convert, "write the same numbers in another format"),
    "inspect": (_inspect, commands.run_inspect, "show the schemes, the sizes, and what runs them"),
    "verify": (_verify, commands.run_verify, "check every tensor, and each expert's error"),
    "eval": (_eval, run_eval, "measure KL divergence, perplexity and task scores"),
    "generate": (_generate, commands.run_generate, "answer one prompt"),
    "chat": (_chat, commands.run_chat, "hold a conversation"),
    "bench": (_bench, commands.run_bench, "time the expert layer beside PyTorch in bf16"),
}


def make_parser() -> Parser:
    parser = Parser(
        prog="moeq",
        description="Quantize and run Mixture-of-Experts models.",
        epilog="`moeq COMMAND --help` has each command's options, and examples.",
    )
    parser.add_argument("--version", action="version", version=f"moeq {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (add_options, run, summary) in _COMMANDS.items():
        command = subparsers.add_parser(
            name, help=summary, description=summary, epilog=epilog(name)
        )
        command.set_defaults(run=run, parser=command)
        add_options(command)
    return parser


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    # In `--heat-map DIR`, argparse would take the checkpoint for the picture's name.
    words = [
        f"{word}=" if word == "--heat-map" and not values.names_picture(following) else word
        for word, following in pairwise([*arguments, ""])
    ]
    return make_parser().parse_args(words)
