"""A scheme for each expert: by hand, or by what its error costs within a budget."""

import json
import re

import moeq
import pytest
import torch
import transformers
from all_families import random_model
from helpers import assert_refused, assert_same_tensors, cli, edited, inspect, read_tensors, run_cli
from moeq._calibration.sensitivity import measure
from moeq._calibration.streamed import StreamedModel
from tiny_models import EXPERTS, save_tokenizer, write_text

SIZES = {"hidden": 256, "size": 128, "tokenizer": True}
TOKENS = torch.randint(96, (32, 64), generator=torch.Generator().manual_seed(0))


def schemes_of(folder):
    return {
        (layer["layer"], expert): [group[p].split()[0] for p in ("gate", "up", "down")]
        for layer in inspect(folder)["layers"]
        for group in layer["groups"]
        for expert in group["experts"]
    }


def wide_experts(folder):
    return {expert for expert, names in schemes_of(folder).items() if names == ["w8a8"] * 3}


def tensor_bytes(folder):
    return sum(tensor.nbytes for tensor in read_tensors(folder).values())


def test_the_last_pattern_that_matches_gives_an_expert_its_scheme(tiny, tmp_path):
    source, packed = tiny(**SIZES), tmp_path / "packed"
    flags = [
        *("--scheme", "model.layers.1=w8a8", "--scheme", "w4a16"),
        *("--scheme", r"re:.*experts\.(?=2\.)\d\.down=mxfp4"),
        *("--ignore", "model.layers.1.mlp.experts.3"),
    ]
    cli("quantize", source, packed, *flags)
    expected = {(n, e): [("w4a16", "w8a8")[n]] * 3 for n in (0, 1) for e in range(EXPERTS)}
    expected[0, 2][2] = expected[1, 2][2] = "mxfp4"
    assert schemes_of(packed) == expected | {(1, 3): ["bf16"] * 3}
    assert not inspect(packed)["linears"]
    for layer, scheme in enumerate(("w4a16", "w8a8")):
        alone = moeq.load_experts(source, layer, quantization=scheme, subset=[5])
        assert torch.equal(moeq.load_experts(packed, layer, subset=[5]).blocks, alone.blocks)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--scheme", "re:.*self_attn=w8a8"], "no routed expert"),
        (["--scheme", "model.layers.1=w9a9"], "found the scheme 'w9a9'"),
        (["--scheme", "=w8a8"], "PATTERN=NAME"),
        (["--scheme", "w8a8", "--scheme", "model.layers.1=w4a8", "--scheme", "w4a8"], "one value"),
        (["--scheme", "w4a16-g32", "--group-size", 64], "expected one"),
        (["--bits", 4.1], "expected at least 4.125 bits"),
        (["--bits", "nan"], "expected a number"),
        (["--bits", 9, "--scheme", "w8a8"], "expected one of 4 bits"),
        (["--bits", 5, "--size", "1GB"], "not allowed with"),
        (["--size", "20 apples"], "such as 20GiB"),
    ],
)
def test_a_wrong_request_is_refused_before_any_work(tiny, tmp_path, flags, words):
    # Without a tokenizer, running the model would be refused for that.
    assert_refused(run_cli("quantize", tiny(hidden=256, size=128), tmp_path / "out", *flags), words)
    assert not [*tmp_path.iterdir()]


def test_a_full_destination_is_refused_before_the_model_runs(tiny, tmp_path):
    (tmp_path / "notes").touch()
    assert_refused(run_cli("quantize", tiny(hidden=256, size=128), tmp_path, "--bits", 5), "exists")


@pytest.fixture(scope="module")
def with_a_loud_expert(tiny, tmp_path_factory):
    """Its weights are as well rounded as any, but its output is the largest by far."""

    def amplify(tensors):
        for expert in range(EXPERTS):
            for layer in (0, 1):
                name = f"model.layers.{layer}.mlp.experts.{expert}.down_proj.weight"
                tensors[name] *= 2 if (layer, expert) == (0, 4) else 0.25

    folder = tmp_path_factory.mktemp("loud")
    source = edited(tiny(**SIZES), folder / "source", tensors=amplify)
    return source, write_text(folder / "text.txt", TOKENS)


def test_a_budget_goes_to_the_expert_whose_error_costs_most(with_a_loud_expert, tmp_path):
    source, text = with_a_loud_expert
    cli("quantize", source, tmp_path / "plain")
    cli("quantize", source, tmp_path / "mixed", "--bits", 4.5)
    assert wide_experts(tmp_path / "mixed") == {(0, 4)}
    command = ("eval", tmp_path / "plain", tmp_path / "mixed", "--against", source, "--text", text)
    plain, mixed = json.loads(cli(*command, "--json"))
    assert mixed["kl"] < plain["kl"] / 2

    lines = cli("verify", tmp_path / "plain", "--against", source).splitlines()
    first = lines[next(i for i, line in enumerate(lines) if "costs most" in line) + 1]
    assert first.endswith("layer 0, expert 4")
    assert "costs most" not in cli("verify", source, "--against", source, "--weights-only")


def test_verify_says_why_it_does_not_weigh_the_errors(tiny):
    assert "were not weighed by their cost" in cli("verify", tiny(), "--against", tiny())


def test_what_is_set_by_hand_counts_against_the_budget(with_a_loud_expert, tmp_path):
    source, text = with_a_loud_expert
    flags = (
        "--scheme",
        "model.layers.0.mlp.experts.4=w4a16",
        "--ignore",
        r"re:.*0\.mlp\.experts\.0",
    )
    cli("quantize", source, tmp_path / "out", "--bits", 6, "--calibration", text, *flags)
    schemes = schemes_of(tmp_path / "out")
    assert (schemes[0, 4], schemes[0, 0]) == (["w4a16"] * 3, ["bf16"] * 3)
    # The float expert takes 11.9 bits of the 22.5 that are spare, and a wide one 4.
    assert len(wide_experts(tmp_path / "out")) == 2


@pytest.mark.parametrize("file_format", ["moeq", "compressed-tensors"])
def test_a_size_is_filled_and_a_dry_run_foretells_it(with_a_loud_expert, tmp_path, file_format):
    source, out = with_a_loud_expert[0], tmp_path / "out"
    command = ("quantize", source, out, "--format", file_format)
    refusal = run_cli(*command, "--size", "1KB").err
    least = int(re.search(r"or (\d+) bytes in all", refusal)[1])
    assert_refused(run_cli(*command, "--size", least - 1), "at least")
    assert "w8a8" not in cli(*command, "--size", least, "--dry-run")

    extra = 3 * 256 * 128 // 2
    budget = least + 8 * extra + 100
    plan = cli(*command, "--size", budget, "--dry-run")
    assert not [*tmp_path.iterdir()]
    cli(*command, "--size", budget)
    assert f"Would write {tensor_bytes(out) / 2**20:.4g} MiB" in plan
    assert tensor_bytes(out) <= budget
    wide = wide_experts(out)
    if file_format == "moeq":
        assert len(wide) == 8
    else:  # Its engines take one scheme in a layer.
        assert wide == {(0, expert) for expert in range(EXPERTS)}
    shown = [line for line in cli("inspect", out).splitlines() if line.startswith("  experts")]
    assert [line for line in plan.splitlines() if line.startswith("  experts")] == shown


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "nemotron_h", "llama4_text"])
def test_the_cost_foretells_what_noise_does_to_transformers_model(tmp_path, family):
    """With every expert chosen, since noise that tips a router has no derivative."""
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {family}")
    random_model(family, num_experts_per_tok=4).save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    costs = measure(StreamedModel(tmp_path, torch.device("cpu"), as_stored=True), [TOKENS])[1]

    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, use_kernels=False)
    expected = model.requires_grad_(False)(TOKENS).logits.double().log_softmax(dim=2)
    experts = next(m for n, m in model.model.layers[1].named_modules() if n.endswith("experts"))
    inputs = 1 if family in ("gpt_oss", "llama4_text") else 2
    up = experts.up_proj if family == "nemotron_h" else experts.gate_up_proj
    share = 1e-3
    for weights, cost in ((up, costs[:, :2].sum()), (experts.down_proj, costs[:, 2].sum())):
        original, losses = weights.clone(), []
        for _ in range(5):
            size = original.square().mean(dim=inputs, keepdim=True).sqrt()
            weights.copy_(original + share * size * torch.randn_like(original))
            found = model(TOKENS).logits.double().log_softmax(dim=2)
            losses.append(float((expected.exp() * (expected - found)).sum(dim=2).mean()))
        weights.copy_(original)
        assert sum(losses) / 5 == pytest.approx(float(cost) * share**2, rel=0.3)


def test_best_is_what_it_says_that_it_picked(tiny, tmp_path):
    # Shorter rows take 4.2 bits as they are, with their scales.
    source = tiny(hidden=512, size=256, tokenizer=True, num_experts=64)
    said = cli("quantize", source, tmp_path / "best", "--scheme", "best").splitlines()[0]
    cli("quantize", source, tmp_path / "named", *said.partition("best is ")[2].split())
    assert_same_tensors(read_tensors(tmp_path / "best"), read_tensors(tmp_path / "named"))
    assert len(wide_experts(tmp_path / "best")) == 1
    groups = [group for layer in inspect(tmp_path / "best")["layers"] for group in layer["groups"]]
    assert all(group[p].endswith("hadamard128") for group in groups for p in ("gate", "down"))


@pytest.mark.parametrize(
    ("file_format", "scheme"),
    [("moeq", "w4a8"), ("compressed-tensors", "w4a16"), ("fastdeploy", "w4afp8")],
)
def test_every_format_holds_its_best(tiny, tmp_path, file_format, scheme):
    # In the packed format, padding takes it past 4.2 bits.
    hidden = 192 if file_format == "moeq" else 256
    source = tiny("ernie4_5_moe", hidden=hidden, size=128)
    cli("quantize", source, tmp_path / "out", "--scheme", "best", "--format", file_format)
    assert {name for names in schemes_of(tmp_path / "out").values() for name in names} == {scheme}
