"""The shards and the model card of a checkpoint, and moeq.quantize."""

import shlex

import moeq
import pytest
import torch
from helpers import assert_same_tensors, cli, edited, read_tensors, run_cli
from huggingface_hub import ModelCard
from interruption import interrupt
from safetensors.torch import load_file
from tiny_models import write_text

SOURCE_CARD = """---
license: other
license_name: lab-terms
extra_gated_prompt: Agree first.
language: [en, zh]
library_name: transformers
base_model: lab/base
model-index: [{name: moe, results: []}]
---
# The lab's model
"""


def card_of(folder):
    card = ModelCard((folder / "README.md").read_text())
    return card.data.to_dict(), card.text


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def source(tiny, tmp_path):
    folder = edited(tiny(tokenizer=True), tmp_path / "source")
    (folder / "README.md").write_text(SOURCE_CARD)
    (folder / "LICENSE").write_text("The lab's terms.")
    return folder


@pytest.mark.parametrize("name", ["moeq", "compressed-tensors"])
def test_no_shard_is_larger_than_asked_for(tiny, tmp_path, name):
    cli("quantize", tiny(), tmp_path / "one", "--format", name, "--scheme", "w8a8")
    cli("convert", tmp_path / "one", tmp_path / "many", "--format", name, "--max-shard-size=300KB")
    shards = [*(tmp_path / "many").glob("*.safetensors")]
    sizes = [sum(t.nbytes for t in load_file(shard).values()) for shard in shards]
    assert 200_000 < max(sizes) <= 300_000
    assert_same_tensors(read_tensors(tmp_path / "many"), read_tensors(tmp_path / "one"))
    cli("verify", tmp_path / "many")


def test_a_run_with_another_shard_size_leaves_no_old_shard(tiny, tmp_path):
    interrupt("quantize", tiny(), tmp_path / "out", "--max-shard-size", "100KB", share=0.5)
    for name in ("out", "fresh"):
        cli("quantize", tiny(), tmp_path / name, "--max-shard-size", "400KB")
    assert files_of(tmp_path / "out") == files_of(tmp_path / "fresh")


def test_the_card_has_the_source_its_terms_and_a_recipe_that_repeats(hub, source, tmp_path):
    commit = hub.add("lab/moe", source)
    flags = ["--scheme", r"re:.*\.experts\.3\.=w8a8", "--dense", "w8a8", "--calibration", "self"]
    flags += ["--calibration-tokens", 64, "--ignore", "model.layers.0.self_attn"]
    cli("quantize", "lab/moe", "out", *flags)
    metadata, text = card_of(tmp_path / "out")
    _, command = metadata.pop("moeq_recipe")
    assert metadata == {
        "license": "other",
        "license_name": "lab-terms",
        "extra_gated_prompt": "Agree first.",
        "language": ["en", "zh"],
        "base_model": "lab/moe",
        "base_model_relation": "quantized",
        "tags": ["moeq", "quantized"],
    }
    for words in (
        commit,
        "64 tokens of text that the model wrote",
        "2 routed experts",
        "vllm serve",
    ):
        assert words in text
    assert (tmp_path / "out" / "README_SOURCE.md").read_text() == SOURCE_CARD
    assert (tmp_path / "out" / "LICENSE").read_text() == "The lab's terms."
    cli(*shlex.split(command)[1:])
    assert files_of(tmp_path / "MODEL") == files_of(tmp_path / "out")


def test_a_conversion_keeps_the_first_card_and_the_recipe(hub, source, tmp_path):
    hub.add("lab/moe", source)
    cli("quantize", "lab/moe", "packed", "--scheme", "fp8-channel")
    cli("convert", "packed", "export", "--format", "compressed-tensors")
    metadata, text = card_of(tmp_path / "export")
    assert (metadata["base_model"], metadata["license_name"]) == ("lab/moe", "lab-terms")
    assert [step.split()[1] for step in metadata["moeq_recipe"][1::2]] == ["quantize", "convert"]
    assert "To serve it without moeq:\n\n    vllm serve MODEL\n" in text
    assert (tmp_path / "export" / "README_SOURCE.md").read_text() == SOURCE_CARD


def test_the_card_offers_no_engine_that_cannot_run_it(tiny, tmp_path):
    cli(
        "quantize",
        tiny(),
        tmp_path,
        "--scheme",
        "w4a8",
        "--format",
        "compressed-tensors",
        "--group-size",
        32,
    )
    assert "without moeq" not in card_of(tmp_path)[1]


def test_the_card_says_what_best_was_and_shows_no_path(source, tmp_path):
    text = write_text(tmp_path / "patients.txt", torch.randint(96, (64,)))
    (config := tmp_path / "private.json").write_text(
        '{"quantization": "mix_quant",\n"moe_quant_type": "w4afp8", "hadamard_block_size": 32}'
    )
    cli("quantize", source, tmp_path / "best", "--scheme", "best", "--calibration", text)
    cli("quantize", source, tmp_path / "set", "--config", config)
    cards = [(tmp_path / name / "README.md").read_text() for name in ("best", "set")]
    assert "best is --scheme w4a8-fine --bits 4.2" in cards[0]
    assert '"hadamard_block_size": 32' in cards[1]
    for private in (str(tmp_path.parent), "patients", "private", "base_model"):
        assert private not in "".join(cards)


@pytest.mark.parametrize(
    "saved", [SOURCE_CARD.encode("utf-8-sig"), SOURCE_CARD.replace("\n", "\r\n").encode()]
)
def test_a_card_as_editors_save_it_keeps_its_licence(source, tmp_path, saved):
    (source / "README.md").write_bytes(saved + b"caf\xe9")
    cli("quantize", source, tmp_path / "out")
    assert card_of(tmp_path / "out")[0]["license_name"] == "lab-terms"


def test_a_broken_card_is_told_of_and_kept(source, tmp_path):
    (source / "README.md").write_text("---\nlicense: [mit\n---\n")
    result = run_cli("quantize", source, tmp_path / "out")
    assert (result.code, "no licence" in result.err) == (0, True)
    assert (tmp_path / "out" / "README_SOURCE.md").exists()


def test_text_from_the_source_stays_text(source, tmp_path):
    steps = r'["```\n<script>\e[2J"]'
    (source / "README.md").write_text(f"---\nmoeq_recipe: {steps}\nbase_model: a/b)<img>\n---\n")
    cli("quantize", source, tmp_path / "out")
    lines = card_of(tmp_path / "out")[1].splitlines()
    assert [line for line in lines if "<" in line] == ["    ``` <script>?[2J"]


def test_the_function_writes_what_the_command_does(source, tmp_path, capsys):
    text = write_text(tmp_path / "self", torch.randint(96, (64,)))
    flags = ["--scheme=w4a16", "--scheme=model.layers.1=w8a8", "--group-size=32", "--dense=w8a8"]
    flags += [
        "--ignore=model.layers.0.self_attn",
        "--max-shard-size=300KB",
        f"--calibration={text}",
    ]
    cli("quantize", source, tmp_path / "command", *flags)
    with pytest.warns(UserWarning, match="tokens"):
        plan = moeq.quantize(
            source,
            tmp_path / "function",
            "w4a16",
            schemes={"model.layers.1": "w8a8"},
            group_size=32,
            dense="w8a8",
            ignore="model.layers.0.self_attn",
            max_shard_size="300KB",
            calibration=text,
        )
    assert files_of(tmp_path / "function") == files_of(tmp_path / "command")
    assert plan["bytes"] == sum(t.nbytes for t in read_tensors(tmp_path / "function").values())
    assert not capsys.readouterr().out


def test_the_function_plans_and_refuses_as_the_command_does(source, tmp_path):
    target = tmp_path / "out"
    assert 8 < moeq.quantize(source, target, "w8a8", dry_run=True)["bits_per_weight"] < 16
    for settings, words in [
        ({"static": True}, "needs --calibration"),
        ({"bits": 5, "size": "1GB"}, "not allowed with"),
        ({"group_size": 0}, "positive integer"),
        ({"scheme": "w3a3"}, "w3a3"),
    ]:
        with pytest.raises(moeq.Error, match=words):
            moeq.quantize(source, target, **settings)
    assert not target.exists()
