"""`--static` holds inputs that the calibration text did not have."""

import moeq
import pytest
import torch
import transformers
from helpers import cli, edited, random_inputs, read_tensors, row_distances, run_cli
from tiny_models import EXPERTS, experts_of, save_tokenizer, write_text

OPENING = [95, 7, 8]


@pytest.fixture
def text(tmp_path):
    return write_text(tmp_path / "text.txt", torch.randint(90, (1024,)))


@pytest.mark.parametrize("scheme", ["w4afp8", "fp8-channel"])
def test_fp8_is_as_good_as_dynamic_on_larger_and_smaller_inputs(tiny, text, tmp_path, scheme):
    source, flags = tiny(tokenizer=True, num_hidden_layers=1), ("--scheme", scheme)
    cli("quantize", source, tmp_path / "dynamic", *flags, "--calibration", text)
    result = run_cli(
        "quantize", source, tmp_path / "static", *flags, "--calibration", text, "--static"
    )
    assert (result.code, result.err) == (0, "")
    x, ids, weights = random_inputs(64, 192, EXPERTS, dtype=torch.float32)
    # The text's inputs have a size of 1, and down's grow with the square.
    for size in (0.25, 1.0, 2.0):
        found, expected = (
            moeq.load_experts(tmp_path / name, backend="reference")(x * size, ids, weights)
            for name in ("static", "dynamic")
        )
        assert row_distances(found, expected).max() < 0.12


@pytest.mark.parametrize(("scheme", "limit"), [("w8a8", 127.5), ("fp8-channel", 448)])
def test_the_scales_hold_an_outlier_that_only_a_chat_has(tiny, text, tmp_path, scheme, limit):
    def make_a_sink(tensors):
        embeddings = tensors["model.embed_tokens.weight"]
        embeddings[OPENING[0], 3] = 50
        for layer in range(2):
            tensors[f"model.layers.{layer}.post_attention_layernorm.weight"][3] = 2

    source = edited(tiny(), tmp_path / "source", tensors=make_a_sink)
    flags = (
        "--scheme",
        scheme,
        "--format",
        "compressed-tensors",
        "--calibration",
        text,
        "--static",
    )
    save_tokenizer(source)
    cli("quantize", source, tmp_path / "base", *flags)
    save_tokenizer(source, chat_template=" ".join(map(str, OPENING)))
    result = run_cli("quantize", source, tmp_path / "chat", *flags)
    assert result.err.count("static int8 scales") == (scheme == "w8a8")

    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    calls = []
    experts_of(model, 1).register_forward_pre_hook(lambda _, arguments: calls.append(arguments))
    model.requires_grad_(False)(torch.tensor([OPENING]))
    x, ids, _ = calls[0]
    base, chat = read_tensors(tmp_path / "base"), read_tensors(tmp_path / "chat")
    widened = 0
    for expert in range(EXPERTS):
        name = f"model.layers.1.mlp.experts.{expert}.up_proj.input_scale"
        needed = float((x * (ids == expert).any(dim=1, keepdim=True)).abs().max()) / limit
        assert float(chat[name]) == pytest.approx(max(needed, float(base[name])), rel=2**-7)
        widened += needed > 1.1 * float(base[name])
    assert widened or scheme != "w8a8"
    for name in filter(lambda name: "input_scale" not in name, base):
        assert torch.equal(chat[name].view(torch.uint8), base[name].view(torch.uint8)), name
