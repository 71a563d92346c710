"""A shared expert among the routed ones gives what the family's own block does."""

import moeq
import pytest
import torch
import transformers
from all_families import random_model
from helpers import cli, worst_row
from moeq import _core
from moeq._hf.shared_experts import BlockWithShared
from moeq._sources import parse_quantization
from moeq._torch.routing import Rule, choose_experts

SIZES = {"hidden": 256, "size": 128}


def last_blocks(folder, device, **settings):
    """The family's own, and that with `fuse_shared_experts`."""
    return [
        moeq.load_model(folder, device, fuse_shared_experts=fuses, **settings).model.layers[-1].mlp
        for fuses in (False, True)
    ]


def assert_alike(own, fused, device):
    assert isinstance(fused, BlockWithShared)
    for tokens in (1, 3, 200):
        x = torch.randn(1, tokens, fused.experts.hidden_size, device=device).bfloat16()
        assert worst_row(fused(x)[0], own(x)[0]) < 0.03


@pytest.mark.parametrize(
    ("family", "settings", "flags", "shared"),
    [
        ("deepseek_v3", {"routed_scaling_factor": 2.5}, [], 1),
        ("glm4_moe", {}, ["--scheme", "w8a8", "--dense", "w8a8"], 1),
        ("glm4_moe", {}, ["--scheme", "w4a8-fine", "--dense", "w8a8"], 1),
        ("ernie4_5_moe", {"moe_num_shared_experts": 2}, ["--scheme", "w4a16"], 2),
        ("deepseek_v3", {"n_shared_experts": 2}, ["--scheme", "w8a8", "--dense", "w4a16"], 2),
    ],
)
def test_in_any_scheme(tiny, tmp_path, device, family, settings, flags, shared):
    cli("quantize", tiny(family, **SIZES, **settings), tmp_path / "out", *flags)
    own, fused = last_blocks(tmp_path / "out", device)
    assert fused.experts.num_experts == own.experts.num_experts + shared
    assert_alike(own, fused, device)


def test_all_experts_in_order_keep_their_shared_one(tiny):
    """That is how SGLang asks for them."""
    model = _core.Model(tiny("glm4_moe", **SIZES), parse_quantization("w8a8"))
    layer = model.sparse_layers[-1]
    source = model.experts(layer).with_shared(model, f"model.layers.{layer}.mlp.shared_experts")
    every = [*range(model.num_experts + 1)]
    layers = [_core.Layer(source.subset(order).layout) for order in (every, every[::-1])]
    assert [each.shared_experts for each in layers] == [1, 0]


def test_with_a_gate_of_its_own(tmp_path, device):
    sizes = {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
    model = random_model("qwen3_next", **sizes)
    model.model.layers[-1].mlp.shared_expert_gate.weight.data.normal_(std=0.3)
    model.bfloat16().save_pretrained(tmp_path)
    own, fused = last_blocks(tmp_path, device)
    assert_alike(own, fused, device)
    with torch.autocast(device, torch.bfloat16):
        assert_alike(own, fused, device)
    fused.shared_expert_gate.requires_grad_()
    with pytest.raises(moeq.Error, match="no gradient"):
        fused(torch.ones(1, 1, own.experts.hidden_size, device=device).bfloat16()).sum().backward()


@pytest.mark.parametrize(
    ("count", "flags"), [(3, []), (2, ["--dense", "w8a8"])], ids=["too large", "one input scale"]
)
def test_one_that_cannot_be_cut_stays(tiny, tmp_path, count, flags):
    cli("quantize", tiny("glm4_moe", **SIZES, n_shared_experts=count), tmp_path / "out", *flags)
    own, kept = last_blocks(tmp_path / "out", "cpu")
    x = torch.randn(1, 5, 256).bfloat16()
    assert torch.equal(kept(x), own(x))


@pytest.mark.parametrize("name", ["Glm4MoeMoE", "Glm4MoeMLP"])
def test_one_that_computes_something_else_stays(tiny, monkeypatch, name):
    folder = tiny("glm4_moe", **SIZES)
    kind = getattr(transformers.models.glm4_moe.modeling_glm4_moe, name)
    plain = kind.forward
    monkeypatch.setattr(kind, "forward", lambda self, x: plain(self, x).clamp(max=7))
    assert not isinstance(last_blocks(folder, "cpu")[1], BlockWithShared)


def test_the_model_is_counted_and_generates_but_is_not_saved(tiny, tmp_path, device):
    folder = tiny("glm4_moe", **SIZES)
    decoding = "graph" if device == "cuda" else "eager"
    own = moeq.load_model(folder, device)
    fused = moeq.load_model(folder, device, fuse_shared_experts=True, decoding=decoding)
    assert fused.num_parameters() == own.num_parameters()
    tokens = fused.generate(
        torch.tensor([[5, 6]], device=device), max_new_tokens=6, do_sample=False
    )
    logits = own(tokens).logits[0, 1:-1].float()
    assert (logits.amax(dim=1) - logits.gather(1, tokens[0, 2:, None])[:, 0]).max() < 0.1
    with pytest.raises(moeq.Error, match="without `fuse_shared_experts`"):
        fused.save_pretrained(tmp_path / "out")
    with pytest.raises(moeq.Error, match="fuse_shared_experts: found it with `parallel`"):
        moeq.load_model(folder, parallel=moeq.ExpertParallel(), fuse_shared_experts=True)


@pytest.mark.parametrize("id_type", [torch.int32, torch.int64])
def test_the_top_k_appends_them_and_skips_padding(device, id_type):
    logits, gates = torch.randn(5, 80, device=device), torch.randn(5, device=device)
    is_padding = torch.arange(5, device=device) == 3
    rule = Rule(shared_experts=2, shared_weight=0.4)
    weights, ids = choose_experts(
        logits,
        None,
        40,
        torch.float32,
        rule,
        shared_logits=gates,
        is_padding=is_padding,
        id_type=id_type,
    )
    best, expected = logits.topk(40)
    expected = torch.cat([expected, expected.new_tensor([[80, 81]] * 5)], dim=1)
    assert torch.equal(ids, expected.masked_fill(is_padding[:, None], -1).to(id_type))
    shares = torch.cat([best.softmax(dim=1), 0.4 * gates.sigmoid()[:, None].expand(-1, 2)], dim=1)
    torch.testing.assert_close(weights, shares * ~is_padding[:, None])
