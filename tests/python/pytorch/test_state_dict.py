"""A state dict holds the blocks' bytes, which mean something else under another scheme."""

import copy
import io

import moeq
import pytest
import torch
from helpers import cli, random_experts, random_inputs
from safetensors.torch import load, save

SMALLER_ROTATION = {
    "quantization": "mix_quant",
    "moe_quant_type": "w4afp8",
    "hadamard_block_size": 64,
    "rounding": "search",
}


def through_torch_save(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()))


def as_first_released(state):
    """Version 0.1.0 had the layout in the metadata alone."""
    state._metadata["experts"]["layout"] = bytes(state.pop("experts.layout").tolist()).decode()
    return through_torch_save(state)


def holder(scheme):
    layer = moeq.quantize_experts(*random_experts(2, 128, 128), scheme)
    return torch.nn.ModuleDict({"experts": layer})


@pytest.mark.parametrize(
    "saved",
    [through_torch_save, dict, lambda state: load(save(state)), as_first_released],
    ids=["torch.save", "dict", "safetensors", "released"],
)
@pytest.mark.parametrize("other", ["w4a8", SMALLER_ROTATION])
def test_that_of_another_scheme_is_refused_though_its_size_fits(other, saved):
    model, alike, unlike = holder("w4afp8"), holder("w4afp8"), holder(other)
    before = model.experts.blocks.clone()
    assert unlike.experts.blocks.shape == before.shape
    with pytest.raises(moeq.Error, match=r"experts\.blocks: found those of .* expected .*w4afp8"):
        model.load_state_dict(saved(unlike.state_dict()), strict=False)
    assert torch.equal(model.experts.blocks, before)
    state = saved(alike.state_dict())
    names = [*state]
    model.load_state_dict(state, strict=True)
    assert torch.equal(model.experts.blocks, alike.experts.blocks)
    assert [*state] == names


def test_blocks_alone_still_load():
    model, other = holder("w8a8"), holder("w8a8")
    model.load_state_dict({"experts.blocks": other.experts.blocks}, strict=True)
    assert torch.equal(model.experts.blocks, other.experts.blocks)


def test_a_damaged_layout_is_named():
    model = holder("w8a8")
    state = model.state_dict()
    state["experts.layout"][:3] = 255
    with pytest.raises(moeq.Error, match=r"^experts\.layout: "):
        model.load_state_dict(state)


def test_a_models_dense_layers_are_tied_to_their_scheme_too(tiny, tmp_path):
    for scheme in ("w8a8", "fp8-channel"):
        cli("quantize", tiny(), tmp_path / scheme, "--dense", scheme)
    first, second = (moeq.load_model(tmp_path / "w8a8") for _ in range(2))
    state, tokens = dict(first.state_dict()), torch.tensor([[4, 8, 15]])
    with pytest.raises(moeq.Error, match=r"q_proj\.blocks: found those of .*w8a8"):
        moeq.load_model(tmp_path / "fp8-channel").load_state_dict(state)
    second.model.layers[1].self_attn.o_proj.blocks.zero_()
    second.load_state_dict(state)
    assert torch.equal(second(tokens).logits, first(tokens).logits)


@pytest.mark.parametrize("way", ["to_empty", "assign"])
def test_a_module_from_the_meta_device_finds_its_experts(way, device):
    original = moeq.quantize_experts(*random_experts(5, 128, 128), device=device)
    inputs = random_inputs(9, 128, 5, device=device)
    empty = copy.deepcopy(original).to("meta")
    if way == "to_empty":
        empty.to_empty(device=device)
    empty.load_state_dict(original.state_dict(), assign=way == "assign")
    assert torch.equal(empty(*inputs), original(*inputs))
