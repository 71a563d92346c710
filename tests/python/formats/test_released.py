"""What a release wrote opens, whole, in every later one. Never change the files to pass these."""

import json

import moeq
import pytest
import torch
from helpers import SCHEMES, cli, distance, inspect, worst_row
from released import RELEASED, TOKENS, digest_of_weights, load_kept_experts
from safetensors.torch import load_file

CHECKPOINTS = [
    path.parent for path in sorted(RELEASED.rglob("config.json")) if path.parent.name != "source"
]
every_checkpoint = pytest.mark.parametrize(
    "folder", CHECKPOINTS, ids=lambda path: "-".join(path.relative_to(RELEASED).parts)
)


def recorded(folder, name):
    tensors = load_file(folder.parent / "outputs.safetensors")
    return [tensors[key] for key in ("x", "ids", "weights")], tensors[f"{folder.name}.{name}"]


@pytest.mark.parametrize("scheme", [*SCHEMES, "mxfp4", "nvfp4", "w4a8-fine"])
def test_each_scheme_is_kept_in_the_version_that_is_written(tiny, tmp_path, scheme):
    cli("quantize", tiny(), tmp_path / "new", "--scheme", scheme)
    version = RELEASED / f"v{inspect(tmp_path / 'new')['format_version']}"
    assert scheme in {path.name for path in CHECKPOINTS if path.is_relative_to(version)}


@every_checkpoint
def test_the_weights_are_those_that_were_written(folder):
    cli("verify", folder, "--against", folder.parent / "source")
    digests = json.loads((folder.parent / "weights.json").read_text())
    assert digest_of_weights(folder) == digests[folder.name]


@every_checkpoint
def test_the_reference_gives_what_it_gave(folder):
    inputs, y = recorded(folder, "y")
    assert worst_row(load_kept_experts(folder, backend="reference")(*inputs), y) < 2**-8
    _, logits = recorded(folder, "logits")
    assert distance(moeq.load_model(folder, backend="reference")(TOKENS).logits, logits) < 0.02


@every_checkpoint
def test_the_kernels_give_what_the_reference_gave(folder, device):
    inputs, y = recorded(folder, "y")
    found = load_kept_experts(folder, device=device)(*(t.to(device) for t in inputs)).cpu()
    # The bounds are those of docs/schemes.md.
    has_16_bits = "a16" in folder.name or folder.name in ("mxfp4", "nvfp4", "awq")
    assert worst_row(found, y) < (0.008 if device == "cuda" and has_16_bits else 0.04)
    # Rounding errors have no direction, so a wrong scale shows long before that.
    assert abs((found.double() * y).sum() / y.double().square().sum() - 1) < 0.005


@pytest.mark.parametrize(
    ("release", "place"),
    [
        ("0.1.0", "v1/w4afp8"),
        ("0.1.0", "v1/mixed"),
        ("0.2.0", "v1/mixed"),
        ("0.2.0", "v2/qwen3_moe/two-widths"),
        ("0.2.0", "v2/gpt_oss/mxfp4"),
    ],
)
def test_a_state_dict_of_a_release_loads(release, place, device):
    folder = RELEASED / place
    inputs = [tensor.to(device) for tensor in recorded(folder, "y")[0]]
    experts = load_kept_experts(folder, device=device)
    expected = experts(*inputs)
    experts.blocks.zero_()
    experts.load_state_dict(torch.load(RELEASED / f"state-dicts-{release}.pt")[folder.name])
    assert torch.equal(experts(*inputs), expected)
