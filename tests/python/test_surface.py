"""What is public stays for good, so nothing becomes public by accident or without its docs."""

import argparse
import dataclasses
import inspect
import re
import tomllib
from pathlib import Path

import moeq
import torch
from helpers import random_experts
from moeq._cli.arguments import make_parser

ROOT = Path(__file__).resolve().parents[2]


def manual(*pages):
    return "\n".join((ROOT / "docs" / f"{page}.md").read_text() for page in pages)


def undocumented(names, text):
    return [name for name in names if not re.search(rf"(?<![\w-]){name}(?![\w-])", text)]


def test_the_package_shows_its_documented_names_alone():
    assert {name for name in vars(moeq) if not name.startswith("_")} <= {*moeq.__all__}
    assert all(path.name.startswith("_") for path in Path(moeq.__file__).parent.glob("*.py"))
    assert all(path.parent.name[0] == "_" for path in Path(moeq.__file__).parent.glob("*/*.py"))
    assert not undocumented(moeq.__all__, manual("api"))
    for name in {*moeq.__all__} - {"Error"}:
        arguments = inspect.signature(getattr(moeq, name)).parameters
        assert not undocumented(arguments, manual("api", "expert-parallelism")), name


def test_the_modules_show_their_documented_attributes_alone(tiny):
    def own(module):
        return {name for name in {*dir(module)} - {*dir(torch.nn.Module())} if name[0] != "_"}

    share = moeq.load_experts(
        tiny(), parallel=moeq.ExpertParallel(exchange="none", rank=0, ranks=2)
    )
    whole = moeq.quantize_experts(*random_experts(2, 8, 8))
    assert own(whole) == {"blocks", "hidden_size", "num_experts", "update", "workspace_bytes"}
    assert own(share) == own(whole) | {"loads", "placement"}
    results = [field.name for field in dataclasses.fields(moeq.rebalance(share))]
    assert not undocumented([*own(share), *results], manual("api", "expert-parallelism"))


def test_every_flag_is_in_its_commands_section():
    def flags(parser):
        return {flag for a in parser._actions for flag in a.option_strings} - {"-h", "--help"}

    introduction, *sections = manual("commands").split("\n## ")
    sources, parser = sections[0], make_parser()
    assert not undocumented(flags(parser), introduction)
    [commands] = (a for a in parser._actions if isinstance(a, argparse._SubParsersAction))
    for name, command in commands.choices.items():
        [section] = (text for text in sections if text.startswith(f"{name}\n"))
        assert not undocumented(flags(command), section + sources), name


def test_the_version_is_the_same_everywhere():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert project["version"] == moeq.__version__
    assert f"project(moeq VERSION {moeq.__version__} " in (ROOT / "CMakeLists.txt").read_text()
