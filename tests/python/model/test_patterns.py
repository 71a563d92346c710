"""A `re:` pattern means what it means to Python's `re.match`."""

import json
import random
import re
import warnings

import moeq
import numpy as np
import pytest
from compressed_tensors.utils.consolidate import consolidate_module_names
from helpers import assert_refused, inspect, run_cli
from safetensors.numpy import save_file

PROJECTIONS = ["gate_proj", "up_proj", "down_proj"]
EXPERT = [f"model.layers.0.mlp.experts.0.{projection}" for projection in PROJECTIONS]
ATOMS = r"a a b B 1 . \. \d \W [ab] [^a] [A-b] [\d.] (?<=a) (?<![b1]) \b $"
ONE = np.ones((1, 1), np.float16)


def save(folder, tensors, groups, ignore=(), layers=1, experts=1):
    settings = {"quant_method": "compressed-tensors", "config_groups": groups, "ignore": ignore}
    config = {
        "model_type": "qwen3_moe",
        "num_hidden_layers": layers,
        "num_experts": experts,
        "hidden_size": 1,
        "moe_intermediate_size": 1,
        "quantization_config": settings,
    }
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return folder


def with_patterns(folder, patterns, name="other"):
    tensors = {f"{module}.weight": ONE for module in [*EXPERT, name]}
    return save(folder, tensors, {}, [f"re:{pattern}" for pattern in patterns])


def assert_as_in_python(folder, patterns, name):
    """No pattern may match the modules that every checkpoint has."""
    unmatched = inspect(with_patterns(folder, patterns, name))["unmatched_patterns"]
    with warnings.catch_warnings(action="ignore"):
        expected = {f"re:{pattern}" for pattern in patterns if not re.match(pattern, name)}
    assert set(unmatched) == expected
    assert len(patterns) / 10 < len(expected) < len(patterns) * 0.95


def test_what_perl_would_read_otherwise(tmp_path):
    patterns = r"""
        Top Top\Z op T.*(?<=2\.)x T.*(?<!2\.)x T.*(?<=(?:11|22)\.)x (?P<t>T)op.*(?P=t) T.*(\d)\1
        T.*(?P<digit>\d)(?P=digit) (?i)top\.L (?i:t)OP (?i:to(?-i:P)) (?s)T.*x$ (?a)T\w+\.l
        T(?#note)op T\w*+p T(?>o|op)\. T(?>op|o)\. Top{,1}\. To{,}p To{1 T\w{2}\.\w{3,}\.
        \<Top T\w+\> T[[:alpha:]]p T[]o]p T[\D\S]p T[^\W\d]p T[o-]p T[a-c-p]p T\x6fp T.*x\B T\Bop
        (?i)top.[A-z]+\. ^(?:Top|Bottom)\Z ^(?:a|Top\.layer_s\.22\.x)\Z (Top.layer_s.22.x|a)$
        (?:a|Top\.layer_s\.22\.x)$ ^(?:a|Top\.layer_s\.22\.\w)\Z ^(?:a)|(?:Top\.layer_s\.22\.x)\Z
    """
    assert_as_in_python(tmp_path, patterns.split(), "Top.layer_s.22.x")


def test_a_list_may_have_as_many_ordinary_patterns_as_its_limit_says(tmp_path):
    patterns = [rf".*\.{i}\.mlp\.gate$" for i in range(1024)]
    folder = with_patterns(tmp_path, patterns, "model.language_model.layers.1000.mlp.gate")
    assert len(inspect(folder)["unmatched_patterns"]) == 1023


def random_pattern(generator, depth=0):
    def item():
        if depth < 2 and generator.random() < 0.3:
            kind = generator.choice(["", "", "?:", "?=", "?!", "?>", "?i:"])
            text = f"({kind}{random_pattern(generator, depth + 1)})"
        else:
            text = generator.choice(ATOMS.split())
        is_place = text.startswith((r"\b", "$"))
        return text + ("" if is_place else generator.choice(["", "", "", "*", "+?", "{,2}"]))

    choices = range(generator.randint(1, 2))
    return "|".join("".join(item() for _ in range(generator.randint(1, 3))) for _ in choices)


@pytest.mark.parametrize("name", ["aB.1", "b.a_b", "aab11"])
def test_random_patterns(tmp_path, name):
    generator = random.Random(name)
    patterns = {f"X(?:{random_pattern(generator)})" for _ in range(500)}
    assert_as_in_python(tmp_path, patterns, f"X{name}")


@pytest.mark.parametrize(
    ("pattern", "words"),
    [
        ("(?x) a", "found (?x"),
        ("(a)?(?(1)b|c)", "found (?("),
        (r"\Qa", r"found \Q"),
        ("a(?R)", "found (?R"),
        ("(*ACCEPT)", "found *"),
        (r"\1(a)", r"found \1"),
        ("a)(b", "closes nothing"),
        ("[a", "end too early"),
        ("aé?", "not ASCII"),
        ("(?<=a+)b", "lookbehind"),
        ("(?<=" + "(?:a|b)" * 60 + ")", "more than 4096 alternatives"),
        ("(" * 5000 + ")" * 5000, "nested"),
        (r"(?:\w+\.?)+!|" + "x" * 60_000, "backtracks too long"),
        ("(?:" + "(?:|)" * 60 + ")*!", "backtracks too long"),
    ],
    ids=lambda text: text[:20],
)
def test_what_cannot_be_matched_so_is_refused(tmp_path, pattern, words):
    assert_refused(run_cli("inspect", with_patterns(tmp_path, [pattern])), "config.json", words)


def test_the_patterns_that_the_library_writes_at_the_size_of_kimi_k2(tmp_path):
    """Gate's targets are all of some layers, and the others are one long list each."""
    layers, experts, kept = 61, 384, "model.layers.60.mlp.experts.383."
    names = [
        f"model.layers.{layer}.mlp.experts.{expert}.{projection}"
        for layer in range(layers)
        for expert in range(experts)
        for projection in PROJECTIONS
    ]
    floats = [f"{kept}up_proj", f"{kept}down_proj"]
    targets = consolidate_module_names([name for name in names if name not in floats])
    assert [len(target) > 10**6 for target in targets] == [False, True, True]
    # A layer's experts load without the tensors of the others.
    tensors = {f"{name}.weight": ONE for name in floats}
    for name in set(names[-3 * experts :]) - set(floats):
        tensors |= {f"{name}.weight": ONE.astype(np.int8), f"{name}.weight_scale": ONE}
    groups = {"group_0": {"targets": targets, "weights": {"strategy": "channel"}}}
    save(tmp_path, tensors, groups, layers=layers, experts=experts)
    assert moeq.load_experts(tmp_path, layers - 1).num_experts == experts

    tensors[f"{kept}gate_proj.weight"] = ONE
    del tensors[f"{kept}gate_proj.weight_scale"]
    save(tmp_path, tensors, groups, layers=layers, experts=experts)
    with pytest.raises(moeq.Error, match=r"383\.gate_proj.*as group_0 declares"):
        moeq.load_experts(tmp_path, layers - 1)
