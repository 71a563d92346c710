"""Every family against transformers' own float model."""

import json

import moeq
import pytest
import torch
import transformers
from all_families import HIDDEN, random_model
from helpers import assert_refused, cli, distance, edited, row_distances, run_cli
from moeq import _core
from moeq._calibration.sensitivity import measure
from moeq._calibration.streamed import StreamedModel
from tiny_models import save_tokenizer, write_text

FAMILIES = [family for family, is_known in _core.families().items() if not is_known]


def saved(family, folder, **overrides):
    """Gives transformers' own model of what it saved."""
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {family}")
    model = random_model(family, **overrides)
    model.bfloat16().save_pretrained(folder)
    save_tokenizer(folder)
    return type(model).from_pretrained(folder, dtype=torch.float32, use_kernels=False)


def experts_of(model):
    return [module for name, module in model.named_modules() if name.endswith(".experts")]


def run_theirs(module, x, ids=None, weights=None):
    if type(module).__name__ != "Llama4TextExperts":
        return module(x) if ids is None else module(x, ids, weights)
    scores = torch.zeros(len(x), module.num_experts).scatter(1, ids, weights)
    return module(scores.T[:, :, None] * x).view(-1, *x.shape).sum(dim=0)


def routed_inputs(tokens=24):
    weights, ids = torch.rand(tokens, 4).topk(2)
    return torch.randn(tokens, HIDDEN), ids, weights


def test_there_are_at_least_sixty():
    assert len(_core.families()) >= 60


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_a_family_is_quantized_loaded_and_generates(family, tmp_path):
    model, packed = saved(family, tmp_path / "float"), tmp_path / "packed"
    tokens = torch.randint(3, 96, (1, 16))
    exact = moeq.load_model(tmp_path / "float", backend="reference", dtype=torch.float32)
    assert row_distances(exact(tokens).logits, model(tokens).logits).max() < 1e-3

    # Module by module, since a random model magnifies any rounding, which would hide a slip.
    cli("quantize", tmp_path / "float", packed, "--scheme", "w8a8", "--dense", "w8a8")
    loaded = moeq.load_model(packed, backend="reference", dtype=torch.float32)
    quantized = {name: own for name, own in loaded.named_modules() if hasattr(own, "_layout")}
    assert sum(name.endswith(".experts") for name in quantized) == len(experts_of(model))
    for name, own in quantized.items():
        is_dense = hasattr(own, "in_features")
        inputs = [torch.randn(8, own.in_features)] if is_dense else routed_inputs()
        expected = run_theirs(model.get_submodule(name), *inputs)
        assert row_distances(own(*inputs), expected).max() < 0.04, name
    assert loaded.num_parameters() == model.num_parameters()
    loaded.save_pretrained(tmp_path / "saved")
    again = moeq.load_model(tmp_path / "saved", backend="reference")
    torch.testing.assert_close(again.state_dict(), loaded.state_dict(), rtol=0, atol=0)
    assert torch.equal(again(tokens[:, :3]).logits, loaded(tokens[:, :3]).logits)
    floats = model.state_dict()
    for name, tensor in loaded.state_dict().items():
        if name in floats:
            torch.testing.assert_close(tensor, floats[name], rtol=0, atol=0.005, msg=name)

    # Streamed, as `eval` and calibration run it. Quantized activations would fall either way.
    narrow = tmp_path / "narrow"
    cli("quantize", tmp_path / "float", narrow, "--scheme", "w4a16", "--dense", "w4a16")
    declared = moeq.load_model(narrow, backend="reference", dtype=torch.float32)
    for folder, whole in ((tmp_path / "float", model), (narrow, declared)):
        streamed = StreamedModel(folder, torch.device("cpu"), as_stored=True)
        found, shorter = streamed.logits([tokens, tokens[:, :5]])
        assert row_distances(found, whole(tokens).logits).max() < 1e-3
        assert row_distances(shorter, whole(tokens[:, :5]).logits).max() < 1e-3
    costs = measure(streamed, [tokens])
    assert len(costs) == len(experts_of(model))
    assert all(layer.sum() > 0 for layer in costs.values())

    # As without moeq, where transformers skips the settings, and must not make up random experts.
    bare = edited(packed, tmp_path / "bare", lambda config: config.pop("quantization_config"))
    with pytest.raises(RuntimeError, match=r"ignore_mismatched_sizes|automatic conversion"):
        type(model).from_pretrained(bare, use_kernels=False)
    assert cli("generate", packed, "--prompt", "5 6 7", "--max-new-tokens", 2, "--device", "cpu")


OTHER_FUNCTIONS = [
    "gpt_oss",
    "minimax_m3_vl",
    "deepseek_v4",
    "step3p7",
    "gemma4_text",
    "nemotron_h",
    "llama4_text",
]


@pytest.fixture(scope="module", params=OTHER_FUNCTIONS)
def other_function(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return folder, experts_of(saved(request.param, folder))[-1]


@torch.no_grad()
def test_the_function_is_transformers_own_and_no_plain_swiglu(other_function):
    folder, theirs = other_function
    inputs = routed_inputs()
    own = moeq.load_experts(folder, 3, backend="reference")
    assert row_distances(own(*inputs), run_theirs(theirs, *inputs)).max() < 1e-5
    assert "function: " in cli("inspect", folder)


@pytest.mark.parametrize("scheme", [None, "w4afp8", "w8a8", "w4a16", "fp8-block", "mxfp4"])
@pytest.mark.parametrize("tokens", [4, 300])
def test_the_fast_kernels_apply_it(other_function, device, scheme, tokens):
    folder, _ = other_function
    x, ids, weights = routed_inputs(tokens)
    ids[0, 1] = -1
    inputs = x.bfloat16(), ids, weights
    expected = moeq.load_experts(folder, 3, "cpu", scheme, "reference")(*inputs)
    found = moeq.load_experts(folder, 3, device, scheme)(*(t.to(device) for t in inputs))
    assert row_distances(found, expected).max() < (0.12 if "fp8" in (scheme or "") else 0.04)
    assert distance(found, expected) < (0.06 if "fp8" in (scheme or "") else 0.02)


@pytest.fixture(scope="module")
def wide_gpt_oss(tmp_path_factory):
    """With one float projection, so that gate and up are not fused in every expert."""
    folder = tmp_path_factory.mktemp("gpt-oss")
    saved("gpt_oss", folder / "float", intermediate_size=300)
    flags = ("--scheme", "w4a16", "--ignore", r"re:.*experts\.1\.up_proj")
    cli("quantize", folder / "float", folder / "packed", *flags)
    return folder / "packed"


def test_shards_with_biases_sum_to_the_whole(wide_gpt_oss, device):
    inputs = routed_inputs(200)
    expected = moeq.load_experts(wide_gpt_oss, backend="reference")(*inputs)
    shards = [moeq.load_experts(wide_gpt_oss, 0, device, shard=(rank, 4)) for rank in range(4)]
    found = sum(shard(*(tensor.to(device) for tensor in inputs)) for shard in shards)
    assert row_distances(found, expected).max() < 0.02


def test_another_limit_than_the_blocks_have_is_refused(wide_gpt_oss, tmp_path):
    folder = edited(wide_gpt_oss, tmp_path / "edited", lambda config: config.update(swiglu_limit=2))
    assert_refused(run_cli("inspect", folder), "min(gate, 1)", "expected", "min(gate, 2)")
    with pytest.raises(moeq.Error, match="swiglu_limit: found 2"):
        moeq.load_model(wide_gpt_oss, swiglu_limit=2.0)


def test_verify_compares_the_biases(wide_gpt_oss, tmp_path):
    source, name = wide_gpt_oss.with_name("float"), "model.layers.1.mlp.experts.down_proj_bias"
    cli("verify", wide_gpt_oss, "--against", source)
    other = edited(source, tmp_path / "other", tensors=lambda tensors: tensors[name].mul_(1.1))
    assert_refused(run_cli("verify", wide_gpt_oss, "--against", other), "biases that are off")


@pytest.fixture(scope="module")
def latent_nemotron(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nemotron")
    model = saved("nemotron_h", folder / "float", moe_latent_size=32, moe_intermediate_size=300)
    flags = ("--scheme", "w4a16", "--ignore", r"re:.*experts\.1\.up_proj")
    cli("quantize", folder / "float", folder / "packed", *flags)
    return folder, model


@torch.no_grad()
def test_experts_may_work_in_a_latent_space(latent_nemotron):
    folder, model = latent_nemotron
    tokens = torch.randint(3, 96, (1, 16))
    own = moeq.load_model(folder / "float", backend="reference", dtype=torch.float32)
    assert row_distances(own(tokens).logits, model(tokens).logits).max() < 1e-3
    assert "gate_proj" not in cli(
        "verify", folder / "packed", "--against", folder / "float", "--json"
    )


def test_an_expert_without_a_gate_holds_up_once_and_can_be_sharded(latent_nemotron, device):
    folder, _ = latent_nemotron
    # Up has 5 x 1 tiles of 64 x 128, and down 1 x 3.
    assert len(moeq.load_experts(folder / "float", 1).blocks) == 4 * (5 + 3) * 64 * 128 * 2
    x, ids, weights = routed_inputs(200)
    inputs = x[:, :32].contiguous(), ids, weights
    expected = moeq.load_experts(folder / "packed", 1, backend="reference")(*inputs)
    shards = [moeq.load_experts(folder / "packed", 1, device, shard=(r, 3)) for r in range(3)]
    found = sum(shard(*(tensor.to(device) for tensor in inputs)) for shard in shards)
    assert row_distances(found, expected).max() < 0.04


def test_a_gate_where_the_family_has_none_is_refused(latent_nemotron, tmp_path):
    def add_gate(tensors):
        name = next(name for name in tensors if name.endswith("experts.2.up_proj.weight"))
        tensors[name.replace("up_proj", "gate_proj")] = tensors[name].clone()

    folder = edited(latent_nemotron[0] / "float", tmp_path / "gated", tensors=add_gate)
    assert_refused(run_cli("inspect", folder), "experts.2.gate_proj.weight", "does not apply")


@pytest.mark.parametrize("size", [48, 32, 64])
def test_qwen3_vl_may_be_transposed_though_one_tensor_is_square(tmp_path, size):
    def transpose(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            tensors[name] = tensors[name].mT.contiguous()

    random_model("qwen3_vl_moe", moe_intermediate_size=size).save_pretrained(tmp_path / "plain")
    published = edited(tmp_path / "plain", tmp_path / "published", tensors=transpose)
    blocks = [
        moeq.load_experts(f, 1, quantization="w8a8").blocks for f in (tmp_path / "plain", published)
    ]
    assert torch.equal(*blocks)


def test_an_export_needs_the_whole_architecture(tmp_path):
    saved("qwen3_next", source := tmp_path / "float")
    result = run_cli("quantize", source, tmp_path / "out", "--format", "compressed-tensors")
    assert_refused(result, "found qwen3_next, expected one of qwen3_moe")


@pytest.mark.parametrize("family", ["gpt_oss", "nemotron_h", "llama4", "qwen3_5_moe"])
def test_calibration_lowers_the_loss_of_other_families(tmp_path, family):
    saved(family, source := tmp_path / "float")
    texts = [write_text(tmp_path / name, torch.randint(3, 12, (1024,))) for name in "ab"]
    cli("quantize", source, tmp_path / "plain", "--scheme", "w4a16")
    cli("quantize", source, tmp_path / "out", "--scheme", "w4a16", "--calibration", texts[0])
    command = (
        "eval",
        tmp_path / "plain",
        tmp_path / "out",
        "--against",
        source,
        "--text",
        texts[1],
    )
    plain, calibrated = json.loads(cli(*command, "--json"))
    assert calibrated["kl"] < 0.9 * plain["kl"]


@pytest.mark.parametrize("family", ["nemotron_h", "qwen3_vl_moe"])
def test_a_config_without_a_dtype_takes_that_of_the_embeddings(family, tmp_path):
    saved(family, tmp_path / "float")
    bare = edited(tmp_path / "float", tmp_path / "bare", lambda config: config.pop("dtype"))
    assert moeq.load_model(bare).get_input_embeddings().weight.dtype == torch.bfloat16
