"""Every model family and way of storing it, from the float checkpoint to logits."""

import json
import subprocess
import sys

import moeq
import pytest
import torch
import transformers
from helpers import assert_equal_but_for_ties, cli, distance, edited, inspect, read_tensors
from oracle import fake_fp8, hadamard, read_int4_block
from tiny_models import EXPERTS, FAMILIES, experts_of, tiny_model

TOKENS = torch.arange(3, 27).view(2, 12)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "storage",
    [
        {},
        {"dtype": torch.float16, "shard_size": "200KB"},
        {"dtype": torch.float32, "original_names": False},
    ],
    ids=["bf16", "fp16-sharded", "fp32-fused"],
)
def test_online_offline_and_in_memory_give_the_same_bytes(tiny, tmp_path, family, storage):
    source = tiny(family, **storage)
    cli("quantize", source, tmp_path / "packed")
    plain = experts_of(tiny_model(family, storage.get("dtype", torch.bfloat16)), 1)
    expected = moeq.quantize_experts(plain.gate_up_proj, plain.down_proj).blocks

    assert torch.equal(moeq.load_experts(source, 1, quantization="w4afp8").blocks, expected)
    assert torch.equal(moeq.load_experts(str(tmp_path / "packed"), layer=1).blocks, expected)
    stored = read_tensors(tmp_path / "packed")
    blocks = [
        stored[name] for name in sorted(stored) if ".1." in name[:16] and name.endswith("packed")
    ]
    assert torch.equal(torch.cat(blocks), expected)


def simulate(plain, packed):
    """Makes transformers' own experts compute W4AFP8, with the weights that moeq stored."""
    pairs = [read_int4_block(block, 192, 160) for block in packed.blocks.cpu().view(EXPERTS, -1)]

    def forward(x, ids, weights):
        y = torch.zeros_like(x)
        for expert, (gate_up, down) in enumerate(pairs):
            gate, up = (fake_fp8(x) @ gate_up.T).chunk(2, dim=1)
            hidden = fake_fp8(hadamard(plain.act_fn(gate) * up, 32))
            y += (weights * (ids == expert)).sum(1, keepdim=True) * (hidden @ down.T)
        return y

    plain.forward = forward


@pytest.mark.parametrize("family", FAMILIES)
def test_the_whole_model_matches_a_simulation(tiny, tmp_path, family):
    cli("quantize", tiny(family), tmp_path / "packed")
    model = moeq.load_model(tmp_path / "packed", backend="reference", dtype=torch.float32)
    expected = transformers.AutoModelForCausalLM.from_pretrained(tiny(family), dtype=torch.float32)
    for layer in inspect(tmp_path / "packed")["layers"]:
        simulate(experts_of(expected, layer["layer"]), experts_of(model, layer["layer"]))
    with torch.no_grad():
        assert_equal_but_for_ties(model(TOKENS).logits, expected(TOKENS).logits, 1e-5, 0.5)


@pytest.mark.parametrize("family", FAMILIES)
def test_all_ways_to_load_generate_the_same(tiny, tmp_path, family, device):
    settings = {
        "quantization": "mix_quant",
        "moe_quant_type": "w4afp8",
        "dense_quant_type": "block_wise_fp8",
        "hadamard_block_size": 32,
    }
    cli("quantize", tiny(family), tmp_path / "packed", "--config", json.dumps(settings))
    models = [
        moeq.load_model(tmp_path / "packed", device),
        moeq.load_model(tiny(family), device, quantization=settings),
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "packed").to(device),
    ]
    tokens = TOKENS.to(device)
    texts = [model.generate(tokens, max_new_tokens=4, do_sample=False) for model in models]
    for model, text in zip(models, texts, strict=True):
        assert type(model.model.layers[0].self_attn.o_proj).__module__.startswith("moeq")
        assert torch.equal(text, texts[0])
        assert torch.equal(model(tokens).logits, models[0](tokens).logits)


@pytest.mark.parametrize("family", FAMILIES)
def test_int8_everywhere_stays_close_to_the_float_model(tiny, tmp_path, family, device):
    # With every expert chosen, no routing decision can flip.
    source = tiny(family, num_experts_per_tok=EXPERTS, moe_k=EXPERTS)
    cli("quantize", source, tmp_path / "packed", "--scheme", "w8a8", "--dense", "w8a8")
    logits = moeq.load_model(tmp_path / "packed", device)(TOKENS.to(device)).logits
    with torch.no_grad():
        expected = transformers.AutoModelForCausalLM.from_pretrained(source)(TOKENS).logits
    assert distance(logits, expected) < 0.1


def test_a_model_compiles(tiny, device):
    model = moeq.load_model(tiny(), device, quantization="w4afp8")
    tokens = TOKENS.to(device)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(tokens, use_cache=False).logits, model(tokens).logits)


def python(code, *arguments):
    return subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)


def test_from_pretrained_needs_only_an_earlier_import_moeq(tiny, tmp_path):
    cli("quantize", tiny(), tmp_path / "packed")
    load = (
        "from transformers import AutoModelForCausalLM as M\n"
        "print(M.from_pretrained(sys.argv[1]).model.layers[0].mlp.experts)"
    )
    result = python(
        f"import sys, moeq\nassert 'torch' not in sys.modules\n{load}", tmp_path / "packed"
    )
    assert "w4afp8" in result.stdout, result.stderr
    assert "UNEXPECTED" not in result.stderr

    without_moeq = python(f"import sys\n{load}", tmp_path / "packed")
    assert without_moeq.returncode != 0
    assert "experts.down_proj" in without_moeq.stderr


def test_load_experts_needs_only_its_layers_shards(tiny, tmp_path):
    source = tiny(shard_size="200KB")
    folder = edited(source, tmp_path / "partial")
    weight_map = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    needed = {file for name, file in weight_map.items() if "layers.1.mlp.experts" in name}
    for file in set(weight_map.values()) - needed:
        (folder / file).unlink()
    (folder / "other.safetensors").write_text("not part of the checkpoint")
    assert torch.equal(moeq.load_experts(folder, 1).blocks, moeq.load_experts(source, 1).blocks)
    with pytest.raises(moeq.Error, match=r"model-\d+-of-\d+\.safetensors: cannot open"):
        moeq.load_model(folder)


def test_a_dense_layer_has_no_experts(tiny):
    with pytest.raises(
        moeq.Error, match=r"no experts in layer 0, expected one of the layers \[1\]"
    ):
        moeq.load_experts(tiny("deepseek_v3"), 0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop("model.layers.1.self_attn.q_norm.weight"), "q_norm.weight is missing"),
        (lambda t: t.update({"model.norm.weight": torch.ones(1)}), r"\[1\], expected \[192\]"),
    ],
)
def test_load_model_never_makes_up_a_tensor(tiny, tmp_path, change, message):
    with pytest.raises(moeq.Error, match=message):
        moeq.load_model(edited(tiny(), tmp_path / "bad", tensors=change), quantization="w4afp8")


def test_a_multi_token_prediction_layer_is_kept_and_not_run(tiny, tmp_path):
    extra = {"model.layers.2.mlp.experts.0.up_proj.weight": torch.ones(160, 192)}
    source = edited(tiny("deepseek_v3"), tmp_path / "source", tensors=lambda t: t.update(extra))
    cli("quantize", source, tmp_path / "packed", "--dense", "w8a8")
    assert read_tensors(tmp_path / "packed").keys() >= extra.keys()
    assert moeq.load_model(tmp_path / "packed")(TOKENS).logits.isfinite().all()
