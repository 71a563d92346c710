"""The model card of a checkpoint that moeq writes. It names no path, and no file of the user's."""

import argparse
import re
import shlex
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import yaml

from moeq import __version__
from moeq._calibration.data_sets import names_data_set
from moeq._cli.options import TOKENS
from moeq._cli.report import schemes_text
from moeq._hub import origin_of
from moeq._sizes import size_text
from moeq._sources import HUB_NAME, could_be_hub_name
from moeq._terminal import one_line

_METADATA = re.compile(r"\s*---[ \t]*\r?\n(.*?)\r?\n---[ \t]*(?:\r?\n|\Z)", re.DOTALL)
# The source's terms and its purpose still hold. Its scores and its library do not.
_INHERITED = ("license", "extra_gated", "language", "pipeline_tag")
_STEPS = "moeq_recipe"
_FLAGS = {
    "dense": "--dense",
    "bits": "--bits",
    "size": "--size",
    "group_size": "--group-size",
    "hadamard_block": "--hadamard",
    "rounding": "--rounding",
    "calibration_tokens": "--calibration-tokens",
}


def _read_metadata(card: bytes, warn: Callable[[str], None]) -> dict[str, Any]:
    match = _METADATA.match(card.decode("utf-8-sig", "replace"))
    try:
        metadata = yaml.safe_load(match[1]) if match else None
    except (yaml.YAMLError, ValueError, RecursionError):
        warn("the metadata of the source's README.md are no YAML, so the new card has no licence")
        return {}
    return metadata if isinstance(metadata, dict) else {}


def _code(lines: Iterable[str]) -> str:
    """Indented, since text from a checkpoint could close a fence."""
    return "\n".join(f"    {one_line(line)}" for line in lines)


def _data_set(calibration: str) -> str | None:
    """Its name, if it is one on the Hub."""
    name = calibration.partition(":")[0]
    return name if names_data_set(calibration) and could_be_hub_name(name) else None


def _recipe_flags(options: argparse.Namespace, config: str) -> Iterator[str]:
    schemes = [options.scheme, *map("=".join, options.exceptions or ())]
    pairs: list[tuple[str, object]] = [("--scheme", scheme) for scheme in schemes]
    pairs += [(flag, getattr(options, name)) for name, flag in _FLAGS.items()]
    pairs += [("--ignore", pattern) for pattern in options.ignore or ()]
    pairs.append(("--config", " ".join(config.lstrip("\ufeff").split()) or None))
    if text := options.calibration:
        pairs.append(("--calibration", text if text == "self" or _data_set(text) else "FILE"))
    yield from (str(word) for pair in pairs if pair[1] is not None for word in pair)
    yield from ["--static"] * options.static


def _calibration_text(options: argparse.Namespace) -> str:
    if options.calibration is None:
        return "The weights were rounded without calibration."
    if options.calibration == "self":
        text = "text that the model wrote itself"
    else:
        name = _data_set(options.calibration)
        text = f"the data set `{name}`" if name else "a text that is not part of this repository"
    tokens = options.calibration_tokens or TOKENS
    return f"The experts were calibrated on up to {tokens:,} tokens of {text}."


def _schemes(plan: dict[str, Any]) -> list[str]:
    experts: Counter[str] = Counter()
    for group in (group for layer in plan["layers"] for group in layer["groups"]):
        experts[schemes_text(group)] += len(group["experts"])
    linears = Counter(plan["linears"].values())
    return [
        *(f"{count} routed experts: {scheme}" for scheme, count in experts.most_common()),
        *(f"{count} dense layers: {scheme}" for scheme, count in linears.most_common()),
    ]


def _usage(plan: dict[str, Any]) -> Iterator[str]:
    yield "`MODEL` stands for this folder, or for its name on the Hub."
    if plan["serve_command"]:
        yield "To serve it without moeq:"
        yield _code([f"{plan['serve_command']} MODEL"])
    if not plan["weighs_input"]:  # The plugins refuse such experts.
        yield "To serve it on moeq's kernels, with `moeq[vllm]` installed:"
        yield _code(["vllm serve MODEL --quantization moeq"])
    yield "To talk to it, with `moeq[torch]` installed:"
    yield _code(["moeq chat MODEL"])


class Card:
    """`config` is the text of --config, and `picked` says what --scheme best stood for."""

    def __init__(
        self,
        source: Path,
        options: argparse.Namespace,
        warn: Callable[[str], None],
        config: str = "",
        picked: str | None = None,
    ) -> None:
        self._warn = warn
        self._base: str | None = None
        named = ["SOURCE"]
        if (origin := origin_of(source)) and HUB_NAME.fullmatch(origin[0]):
            self._base, place = origin
            named = [self._base, "--revision", str(place.revision)]
            named += ["--subfolder", place.subfolder] if place.subfolder else []
        quantizes = "scheme" in options
        words = ["moeq", "quantize" if quantizes else "convert", named[0], "MODEL", *named[1:]]
        words += _recipe_flags(options, config) if quantizes else []
        words += ["--format", options.format] * (options.format != "moeq")
        notes = [f"moeq {__version__}.", picked and f"{picked}."]
        notes += [_calibration_text(options)] if quantizes else []
        self._steps = [f"# {' '.join(filter(None, notes))}", shlex.join(words)]

    def __call__(self, plan: dict[str, Any], source_card: bytes) -> str:
        old = _read_metadata(source_card, self._warn)
        earlier = old.get(_STEPS)
        steps = [s for s in earlier if isinstance(s, str)] if isinstance(earlier, list) else []
        base = old.get("base_model") if steps else self._base
        base = base if isinstance(base, str) and HUB_NAME.fullmatch(base) else None
        steps = [*map(one_line, steps + self._steps)]

        metadata = {key: value for key, value in old.items() if str(key).startswith(_INHERITED)}
        metadata |= {"base_model": base, "base_model_relation": "quantized"} if base else {}
        metadata |= {"tags": ["moeq", "quantized"], _STEPS: steps}
        source = f"[`{base}`](https://huggingface.co/{base})" if base else "a local checkpoint"
        parts = [
            f"---\n{yaml.safe_dump(metadata, sort_keys=False, width=2**20)}---",
            f"# `{base or plan['model_type']}`, quantized",
            f"moeq made this checkpoint from {source}, whose licence still applies."
            + " Its model card is in [README_SOURCE.md](README_SOURCE.md)." * bool(source_card),
            f"The tensors take {size_text(plan['bytes'])}, with {plan['bits_per_weight']:.2f} bits "
            "for each weight of the routed experts. What is not listed here is not quantized.",
            _code(_schemes(plan)),
            "## Use",
            *_usage(plan),
            "## Recipe",
            _code(steps),
        ]
        return "\n\n".join(parts) + "\n"
