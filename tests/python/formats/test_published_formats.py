"""GPTQ, AWQ, AutoRound, FP4 and per-tensor FP8, as their own tools wrote them."""

import json

import moeq
import oracle
import pytest
import torch
from helpers import DATA, assert_refused, cli, edited, inspect, read_config, row_distances, run_cli
from safetensors.torch import load_file

FP4 = ["ct-mxfp4", "ct-nvfp4", "gptoss-mxfp4", "modelopt-nvfp4", "modelopt-nvfp4-sidefile"]
STATIC_FP8 = ["ct-fp8-tensor", "fp8-tensor", "modelopt-fp8-tensor"]
NAMES = [
    *(f"autoround-{name}" for name in ("as-awq-g64", "as-gptq-g64", "sym-g32-mixed")),
    *(f"autoround-asym-g32{packing}" for packing in ("", "-gptqmodel")),
    *("awq-gemm-g128", "awq-gemm-g32-gptqmodel", "gptq-dynamic"),
    *(f"gptq-{name}" for name in ("v1-asym-g32-descact", "v1-sym-g128", "v2-asym-g64")),
    *FP4,
    *STATIC_FP8,
]
EXPERT = "model.layers.0.mlp.experts.3"


@pytest.fixture(scope="module")
def fixtures():
    return DATA / "published"


def expected_of(folder):
    expected = load_file(folder / "expected.safetensors")
    return [expected[name] for name in ("x", "topk_ids", "topk_weights")], expected


def with_settings(source, target, **changes):
    return edited(source, target, lambda config: config["quantization_config"].update(changes))


def test_no_fixture_is_left_out(fixtures):
    assert sorted(NAMES) == sorted(path.name for path in fixtures.iterdir() if path.is_dir())


@pytest.mark.parametrize("name", NAMES)
def test_the_weights_are_the_tools_own(fixtures, name):
    (x, ids, weights), expected = expected_of(fixtures / name)
    checkpoint = moeq._core.Model(fixtures / name, None)
    gate, _, down = checkpoint.expert_block(0, 3).matrices
    for matrix, key in ((gate, "last_expert_gate_rows"), (down, "last_expert_down_rows")):
        matrix.dequantize(values := torch.empty(matrix.rows, matrix.columns))
        torch.testing.assert_close(values[:16], expected[key].float(), rtol=2e-7, atol=0)

    # The expected values have float activations, which static FP8 ones depart from by some 5%.
    found = moeq.load_experts(fixtures / name, backend="reference")(x.float(), ids, weights)
    assert row_distances(found, expected["routed_output"]).max() < (
        0.1 if name in STATIC_FP8 else 1e-5
    )
    model = moeq.load_model(fixtures / name, backend="reference", dtype=torch.float32)
    logits = model(expected["input_ids"]).logits
    errors = row_distances(logits, expected["logits"])
    assert errors.median() < 0.1 if name in STATIC_FP8 else errors.max() < 1e-4


def nearest_with_either_rounding(folder, found, x, ids, weights):
    """Static FP8, where each hidden value next to a boundary falls to the side that `found` has.

    The GPU's are within bf16 of the reference's, and the other side is a whole step of FP8 away.
    """
    tensors = load_file(folder / "model.safetensors")
    checkpoint = moeq._core.Model(folder, None)

    def multiply(row, expert, projection):
        """The weights, and what they get."""
        matrix = checkpoint.expert_block(0, expert).matrices[projection]
        matrix.dequantize(values := torch.empty(matrix.rows, matrix.columns))
        name = f"model.layers.0.mlp.experts.{expert}.{('gate', 'up', 'down')[projection]}_proj"
        return values, oracle.fake_fp8(row, scale=tensors[f"{name}.input_scale"].item())

    rows = []
    for row, result, choices, factors in zip(x.float(), found, ids.tolist(), weights, strict=True):
        inner, steps = 0, []
        for expert, factor in zip(choices, factors, strict=True):
            gate, up = (torch.mv(*multiply(row, expert, projection)) for projection in (0, 1))
            sides = torch.nn.functional.silu(gate) * up * torch.tensor([[1 - 2**-7], [1 + 2**-7]])
            down, (low, high) = multiply(sides, expert, 2)
            inner += factor * down @ low
            steps.append((factor * down * (high - low))[:, high != low])
        steps = torch.cat(steps, dim=1)
        taken = torch.linalg.lstsq(steps, result - inner).solution.round().clamp(0, 1)
        rows.append(inner + steps @ taken)
    return torch.stack(rows)


@pytest.mark.parametrize("name", NAMES)
def test_the_fast_kernels_are_within_their_bounds(fixtures, name, device):
    (x, ids, weights), recorded = expected_of(fixtures / name)
    inputs = x.bfloat16(), ids, weights
    found = moeq.load_experts(fixtures / name, device=device)(*(t.to(device) for t in inputs))
    bound = 0.1 if name in STATIC_FP8 else 0.04
    assert row_distances(found, recorded["routed_output"]).max() < bound
    if name in STATIC_FP8 and device == "cuda":
        expected = nearest_with_either_rounding(fixtures / name, found.float().cpu(), *inputs)
    else:
        expected = moeq.load_experts(fixtures / name, backend="reference")(*inputs)
    assert row_distances(found, expected).max() < 0.04


@pytest.mark.parametrize("name", NAMES)
def test_convert_changes_no_value_and_writes_the_lowest_version(fixtures, name, tmp_path):
    cli("convert", fixtures / name, packed := tmp_path / "packed")
    tensors = load_file(fixtures / name / "model.safetensors")
    has_fp16 = any(k.endswith(".scales") and t.dtype == torch.half for k, t in tensors.items())
    assert inspect(packed)["format_version"] == (2 if name in FP4 or has_fp16 else 1)
    report = json.loads(cli("verify", packed, "--against", fixtures / name, "--json"))
    assert {part["error"] for part in report["experts"] + report["others"]} == {0}
    assert torch.equal(moeq.load_experts(packed).blocks, moeq.load_experts(fixtures / name).blocks)


def test_fp16_scales_stay_16_bits_wide(fixtures):
    layout = json.loads((experts := moeq.load_experts(fixtures / "awq-gemm-g32-gptqmodel"))._layout)
    [kind] = layout["kinds"]
    hidden, size = kind["hidden"], kind["intermediate"]
    tiles = [size // 32 * -(-hidden // 128), hidden // 64 * -(-size // 128)]
    # Codes, then four groups of scales and of zero points.
    block = sum(-(-count * (4096 + 4 * 64 * (2 + 1)) // 512) * 512 for count in tiles)
    assert len(experts.blocks) == layout["count"] * block


@pytest.mark.parametrize("name", FP4)
def test_inspect_tells_where_fp4_activations_stay_at_16_bits(fixtures, name):
    assert ("stay at 16 bits" in cli("inspect", fixtures / name)) == ("nvfp4" in name)


@pytest.mark.parametrize("name", ["gptq-v1-asym-g32-descact", "autoround-asym-g32"])
def test_a_side_file_alone_serves(fixtures, name, tmp_path):
    folder = edited(
        fixtures / name, tmp_path / "old", lambda config: config.pop("quantization_config")
    )
    assert torch.equal(moeq.load_experts(folder).blocks, moeq.load_experts(fixtures / name).blocks)


@pytest.mark.parametrize("preset", ["MXFP4", "MXFP4A16", "NVFP4", "NVFP4A16"])
def test_a_preset_names_the_same_scheme(fixtures, tmp_path, preset):
    source = fixtures / f"ct-{preset[:5].lower()}"
    report = inspect(with_settings(source, tmp_path / "preset", config_groups={preset: ["Linear"]}))
    assert report["layers"] == inspect(source)["layers"]
    assert bool(report["notes"]) != preset.endswith("A16")


def test_autogptqs_biases_of_zero_are_no_biases(fixtures, tmp_path):
    source, name = fixtures / "gptq-v1-sym-g128", f"{EXPERT}.up_proj.bias"
    zeros = torch.zeros(read_config(source)["moe_intermediate_size"], dtype=torch.float16)
    idle = edited(source, tmp_path / "idle", tensors=lambda tensors: tensors.update({name: zeros}))
    assert torch.equal(moeq.load_experts(idle).blocks, moeq.load_experts(source).blocks)
    real = edited(
        source, tmp_path / "real", tensors=lambda tensors: tensors.update({name: zeros + 1})
    )
    assert_refused(run_cli("inspect", real), name, "does not apply")


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("gptq-v1-sym-g128", {"checkpoint_format": "gptq_v2"}, "zero point 7 for output 0"),
        ("gptq-v1-sym-g128", {"checkpoint_format": "marlin"}, 'checkpoint_format: found "marlin"'),
        ("gptq-v1-sym-g128", {"bits": 3}, "found 3 bits, expected 4 or 8"),
        ("gptq-v1-sym-g128", {"bits": 8}, "qweight: found the shape"),
        ("gptq-v1-sym-g128", {"group_size": 32}, "qzeros: found the shape"),
        ("gptq-v1-sym-g128", {"rotation": "hadamard"}, "rotation: found"),
        ("gptq-v1-sym-g128", {"pack_dtype": "int16"}, "pack_dtype: found"),
        ("gptq-v1-asym-g32-descact", {"meta": {}}, "only GPTQModel 0.9 and later"),
        ("awq-gemm-g128", {"version": "GEMV"}, 'version: found "gemv"'),
        ("autoround-asym-g32", {"act_bits": 8}, "act_bits: found 8"),
        ("autoround-asym-g32", {"data_type": "mx_fp"}, "data_type: found"),
        ("modelopt-nvfp4", {"quant_algo": "NVFP4_AWQ"}, 'quant_algo: found "NVFP4_AWQ"'),
        ("fp8-tensor", {"activation_scheme": "dynamic"}, "input_scale: moeq does not apply"),
    ],
)
def test_settings_that_would_change_the_result_are_refused(
    fixtures, tmp_path, name, changes, words
):
    folder = with_settings(fixtures / name, tmp_path / "edited", **changes)
    assert_refused(run_cli("convert", folder, tmp_path / "packed"), words)


@pytest.mark.parametrize(
    ("name", "leaf", "change", "words"),
    [
        ("gptq-v1-asym-g32-descact", "g_idx", None, "g_idx"),
        ("gptq-v1-asym-g32-descact", "g_idx", lambda t: t * 0, "every group has 32 members"),
        ("awq-gemm-g128", "scales", lambda t: t * torch.inf, "NaN or Inf in the scales"),
        ("ct-mxfp4", "weight_scale", lambda t: t * 0 + 255, "NaN or Inf in the scales"),
        ("ct-nvfp4", "weight_global_scale", lambda t: t * 0, "expected a finite scale"),
        ("modelopt-nvfp4", "weight_scale_2", None, "weight_scale_2"),
    ],
)
def test_a_bad_tensor_is_named(fixtures, tmp_path, name, leaf, change, words):
    def spoil(tensors):
        tensor = tensors.pop(key := f"{EXPERT}.down_proj.{leaf}")
        tensors.update({key: change(tensor)} if change else {})

    folder = edited(fixtures / name, tmp_path / "edited", tensors=spoil)
    assert_refused(run_cli("convert", folder, tmp_path / "packed"), f"{EXPERT}.down_proj", words)
