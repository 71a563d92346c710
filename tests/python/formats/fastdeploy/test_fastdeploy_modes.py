"""A whole ERNIE-4.5 model in each of mix_quant's five modes, and calibration."""

import json
import statistics

import moeq
import oracle
import pytest
import torch
import transformers
from helpers import (
    assert_equal_but_for_ties,
    assert_refused,
    assert_same_tensors,
    cli,
    distance,
    edited,
    inspect,
    read_config,
    read_tensors,
    run_cli,
)
from tiny_models import EXPERTS, experts_of

BASE = {
    "quantization": "mix_quant",
    "dense_quant_type": "block_wise_fp8",
    "moe_quant_type": "w4afp8",
    "hadamard_block_size": 512,
}
STORED = BASE | {"is_moe_quantized": True}
MODES = {
    1: {"quantization_config": BASE},
    2: {"quantization_config": STORED | {"moe_dynamic_quant": True, "is_permuted": False}},
    3: {"quantization_config": STORED | {"moe_dynamic_quant": True, "is_permuted": True}},
    4: {"quantization_config": STORED | {"is_permuted": True}},
    5: {"is_quantized": True, "quantization_config": BASE | {"is_permuted": True}},
}
SIZES = {
    "hidden": 256,
    "size": 512,
    "intermediate_size": 384,
    "tie_word_embeddings": False,
}
TOKENS = torch.arange(3, 35).view(8, 4)


def to_paddle_style(tensors):
    for name in [name for name in tensors if ".q_proj." in name or ".gate_proj." in name]:
        first, *rest, fused = (
            ("q", "k", "v", "qkv") if ".q_proj." in name else ("gate", "up", "up_gate")
        )
        parts = [tensors.pop(name.replace(f".{first}_proj", f".{p}_proj")) for p in (first, *rest)]
        tensors[name.replace(f".{first}_proj", f".{fused}_proj")] = torch.cat(parts)
    for name in list(tensors):
        tensor = tensors.pop(name)
        is_linear = name.endswith(("_proj.weight", "gate.weight", "lm_head.weight"))
        tensors[name.replace("model.", "ernie.")] = tensor.T.contiguous() if is_linear else tensor


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    return tmp_path_factory.mktemp("modes")


@pytest.fixture(scope="module")
def source(tiny):
    """Torch-style bf16."""
    return tiny("ernie4_5_moe", tokenizer=True, **SIZES)


@pytest.fixture(scope="module")
def text(work):
    (work / "text.txt").write_text(" ".join(str(i * (i + 5) // 7 % 96) for i in range(1280)))
    return work / "text.txt"


@pytest.fixture(scope="module")
def modes(source, text, work):
    folders = {1: edited(source, work / "1", lambda c: c.update(MODES[1]), to_paddle_style)}
    for mode in (2, 3, 4, 5):
        folders[mode] = work / str(mode)
        flags = [
            "--config",
            json.dumps(MODES[mode]),
            *(["--calibration", text] if mode > 3 else []),
        ]
        cli("quantize", source, folders[mode], "--format", "fastdeploy", *flags)
    return folders


def logits(folder, device="cpu", **options):
    backend = "reference" if device == "cpu" else "auto"
    return moeq.load_model(folder, device, backend=backend, dtype=torch.float32, **options)(
        TOKENS.to(device)
    ).logits


@pytest.mark.parametrize("mode", [2, 3, 4, 5])
def test_each_mode_is_written_as_fastdeploy_spells_it(modes, mode):
    config = read_config(modes[mode])
    assert {
        key: config[key] for key in ("is_quantized", "quantization_config") if key in config
    } == MODES[mode]
    assert ("dtype" in config, "torch_dtype" in config) == (True, False)
    assert (modes[mode] / "model.safetensors.index.json").exists()

    written, plain = read_tensors(modes[mode]), read_tensors(modes[1])
    qkv = "ernie.layers.0.self_attn.qkv_proj"
    assert (f"{qkv}.quant_weight" in written) == (mode == 5)
    unquantized = {name: t for name, t in written.items() if name in plain}
    assert len(unquantized) >= 9
    assert_same_tensors(unquantized, {name: plain[name] for name in unquantized})
    if mode == 5:
        blocks = plain[f"{qkv}.weight"].float().view(2, 128, 4, 128)
        factors = torch.tensor(448.0) / blocks.abs().amax(dim=(1, 3), keepdim=True)
        codes = (blocks * factors).to(torch.float8_e4m3fn).view(256, 512)
        assert torch.equal(written[f"{qkv}.quant_weight"].float(), codes.float())
        assert torch.equal(written[f"{qkv}.weight_scale"], 1 / factors.view(2, 4))


@pytest.mark.parametrize("mode", MODES)
def test_each_mode_runs_as_intended(source, modes, mode, device):
    report = inspect(modes[mode])
    static = " static" if mode > 3 else ""
    assert (
        report["layers"][0]["groups"][0]["down"]
        == f"w4afp8 {'channel' if static else 'g128'}{static} hadamard512"
    )
    assert set(report["linears"].values()) == {"fp8 block128x128 act-g128"}
    assert {name.rpartition(".")[2] for name in report["linears"]} == {
        f"{p}_proj" for p in ("q", "k", "v", "o", "gate", "up", "down")
    }
    assert distance(logits(modes[mode], device), logits(source)) < 0.3
    model = moeq.load_model(modes[mode], device)
    assert model.generate(TOKENS.to(device), max_new_tokens=2, min_new_tokens=2).shape == (8, 6)


def test_modes_that_differ_only_in_when_give_the_same_logits(source, modes, device):
    found = {mode: logits(folder, device) for mode, folder in modes.items()}
    assert torch.equal(logits(source, device, quantization=MODES[1]), found[1])
    assert torch.equal(found[4], found[5])
    for mode in (2, 3):
        assert_equal_but_for_ties(found[mode], found[1], 1e-5, 0.5)


@pytest.mark.parametrize("mode", MODES)
def test_converting_to_the_packed_format_keeps_the_logits(modes, tmp_path, mode):
    cli("convert", modes[mode], tmp_path / "packed")
    assert torch.equal(logits(tmp_path / "packed"), logits(modes[mode]))
    assert "is_quantized" not in read_config(tmp_path / "packed")


def test_the_offline_permute_step_gives_mode_3(modes, tmp_path):
    cli("convert", modes[2], tmp_path / "permuted", "--format", "fastdeploy")
    assert_same_tensors(read_tensors(tmp_path / "permuted"), read_tensors(modes[3]))
    assert read_config(tmp_path / "permuted") == read_config(modes[3])


def test_dense_blocks_may_straddle_the_parts_of_a_fused_matrix(tiny, tmp_path):
    # q, k and v have 192, 96 and 96 outputs.
    source = edited(tiny("ernie4_5_moe"), tmp_path / "paddle", tensors=to_paddle_style)
    name = "ernie.layers.0.self_attn.qkv_proj"
    codes, scales = torch.randn(192, 384).to(torch.float8_e4m3fn), torch.rand(2, 3)

    def store_qkv(tensors):
        del tensors[f"{name}.weight"]
        tensors.update(
            {f"{name}.quant_weight": codes.view(torch.int8), f"{name}.weight_scale": scales}
        )

    config = {"quantization_config": BASE | {"hadamard_block_size": 32}}
    folder = edited(source, tmp_path / "stored", lambda c: c.update(config), store_qkv)
    attention = moeq.load_model(folder, backend="reference").model.layers[0].self_attn
    found = torch.cat([getattr(attention, f"{p}_proj")(torch.eye(192)) for p in "qkv"], dim=1)
    expected = codes.float() * scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:192]
    torch.testing.assert_close(found, expected)


def test_static_scales_are_four_times_the_largest_inputs_of_each_expert(source, text, modes):
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    experts, calls = experts_of(model, 1), []
    experts.register_forward_pre_hook(lambda _, inputs: calls.append(inputs))
    with torch.no_grad():
        model(torch.tensor([int(word) for word in text.read_text().split()]).view(-1, 64))
        x, ids, _ = calls[0]
        stored = read_tensors(modes[4])
        for expert in range(EXPERTS):
            rows = x[(ids == expert).any(dim=1)]
            gate, up = (rows @ experts.gate_up_proj[expert].T).chunk(2, dim=1)
            hidden = oracle.hadamard(experts.act_fn(gate) * up, 512) * 512**0.5
            prefix = f"ernie.layers.1.mlp.experts.{expert}"
            assert 1 / stored[f"{prefix}.up_gate_proj.activation_scale"].item() == pytest.approx(
                4 * float(rows.abs().max()), rel=1e-4
            )
            assert 1 / stored[f"{prefix}.down_proj.activation_scale"].item() == pytest.approx(
                4 * float(hidden.abs().max()), rel=1e-4
            )


def test_calibrating_into_the_packed_format_keeps_groups(source, text, tmp_path, device):
    cli("quantize", source, tmp_path / "static", "--calibration", text, "--static")
    assert inspect(tmp_path / "static")["layers"][0]["groups"][0]["up"] == "w4afp8 g128 static"
    cli("quantize", source, tmp_path / "dynamic", "--calibration", text)
    dynamic = logits(tmp_path / "dynamic", device)
    assert distance(logits(tmp_path / "static", device), dynamic) < 0.05


def test_an_export_without_settings_searches_within_the_formats_codes(source, modes, tmp_path):
    def median_error(folder):
        report = json.loads(cli("verify", folder, "--against", source, "--json"))
        return statistics.median(expert["error"] for expert in report["experts"])

    cli("quantize", source, tmp_path / "searched", "--format", "fastdeploy")
    assert median_error(tmp_path / "searched") < 0.93 * median_error(modes[3])
    scales = [t for name, t in read_tensors(tmp_path / "searched").items() if "_scale" in name]
    assert min(scale.min() for scale in scales) > 0


def test_what_fastdeploy_cannot_hold_is_refused(tiny, source, text, tmp_path):
    def refused(folder, *flags, command="quantize"):
        return run_cli(command, folder, tmp_path / "out", "--format", "fastdeploy", *flags)

    cli("quantize", source, tmp_path / "packed")
    assert_refused(refused(tmp_path / "packed", command="convert"), "code -8")
    assert_refused(refused(tiny()), "qwen3_moe", "ernie4_5_moe")
    assert_refused(refused(tiny("ernie4_5_moe")), "192 inputs")
    assert_refused(refused(source, "--rounding", "minmax"), "-7 to 7")
    assert_refused(refused(source, "--scheme", "w4a16"), "w4a16", "expected w4afp8")
    assert_refused(refused(source, "--hadamard", "64"), "128 to 1024")
    assert_refused(refused(source, "--ignore", r"re:.*experts\.3"), "bf16")
    assert_refused(refused(source, "--config", json.dumps(MODES[4])), "--calibration")
    assert_refused(
        refused(source, "--config", json.dumps(MODES[3]), "--calibration", text, "--static"),
        "moe_dynamic_quant",
    )
    assert_refused(refused(source, "--calibration", tmp_path / "absent.txt"), "absent.txt")
    assert [path.name for path in tmp_path.iterdir()] == ["packed"]
