"""quantize_experts and the module that it returns."""

import copy
import pickle

import moeq
import oracle
import pytest
import torch
from helpers import distance, random_experts, random_inputs, worst_row
from hypothesis import given
from hypothesis import strategies as st


def stored_weights(experts, count, hidden, size):
    blocks = experts.blocks.cpu().view(count, -1)
    pairs = [oracle.read_w4afp8_block(block, hidden, size) for block in blocks]
    return tuple(torch.stack(matrices) for matrices in zip(*pairs, strict=True))


@given(hidden=st.integers(40, 300), size=st.integers(20, 300), tokens=st.integers(1, 9))
def test_the_reference_computes_what_the_documented_bytes_say(hidden, size, tokens):
    torch.manual_seed(hidden)
    experts = moeq.quantize_experts(*random_experts(3, hidden, size), backend="reference")
    block = min(size & -size, 128)
    x, ids, weights = random_inputs(tokens, hidden, 3)
    expected = oracle.layer(
        *stored_weights(experts, 3, hidden, size),
        x,
        ids,
        weights,
        lambda row, _: oracle.fake_fp8(row),
        lambda row, _: oracle.fake_fp8(oracle.hadamard(row, block)),
    )
    assert worst_row(experts(x.float(), ids, weights), expected) < 1e-5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_weights_use_all_codes_and_lose_under_a_tenth(dtype):
    gate_up, down = random_experts(2, 512, 256, dtype)
    found_gate_up, found_down = stored_weights(moeq.quantize_experts(gate_up, down), 2, 512, 256)
    # Plain rounding to -7..7 loses 11.7% of Gaussian weights.
    assert distance(found_gate_up, gate_up) < 0.1
    assert distance(oracle.hadamard(found_down, 128), down) < 0.1
    assert max(len(group.unique()) for group in found_gate_up.view(-1, 128)[:50]) == 16


@pytest.mark.parametrize(
    ("scheme", "bound"),
    [
        ("w4afp8", 0.185),
        ("w4a16", 0.18),
        ("w4a16-asym", 0.19),
        ("w4a8", 0.18),
        ("w8a8", 0.035),
        ("fp8-block", 0.075),
        ("fp8-channel", 0.075),
    ],
)
def test_each_scheme_approximates_the_float_layer(scheme, bound, device):
    weights = random_experts(4, 512, 384)
    inputs = random_inputs(32, 512, 4)
    y = moeq.quantize_experts(*weights, scheme, device)(*(t.to(device) for t in inputs))
    assert (y.dtype, y.device.type) == (torch.bfloat16, device)
    assert distance(y, oracle.layer(*weights, *inputs)) < bound


def test_the_search_beats_fastdeploys_rounding_and_does_not_shrink_the_output():
    weights, inputs = random_experts(2, 1024, 512), random_inputs(32, 1024, 2, dtype=torch.float32)
    expected = oracle.layer(*weights, *inputs)
    settings = {"quantization": "mix_quant", "moe_quant_type": "w4afp8"}
    searched, plain = (
        moeq.quantize_experts(*weights, scheme, backend="reference")(*inputs)
        for scheme in ("w4afp8", settings)
    )
    assert distance(searched, expected) < 0.185 < 0.205 < distance(plain, expected)
    assert (searched * expected).sum() / expected.square().sum() > 0.985


def test_each_groups_scale_is_close_to_the_best_of_an_exhaustive_search():
    gate_up = torch.distributions.StudentT(5).sample((1, 256, 256)).bfloat16()
    experts = moeq.quantize_experts(gate_up, torch.zeros(1, 256, 128))
    found, groups = stored_weights(experts, 1, 256, 128)[0].view(-1, 128), gate_up.view(-1, 128)
    groups = groups.float()
    importance = 1 + groups.square() / groups.square().mean(dim=1, keepdim=True) / 4

    def loss(values):
        return (importance * (values - groups).square()).sum(dim=-1)

    steps = torch.linspace(5, 14, 100)
    scales = groups.abs().amax(dim=1, keepdim=True) / torch.cat([steps, -steps])[:, None, None]
    ratios = loss(found) / loss((groups / scales).round().clamp(-8, 7) * scales).amin(dim=0)
    assert ratios.mean() < 1.03
    assert ratios.max() < 1.3


def test_the_rotation_tames_outliers():
    gate_up, down = random_experts(2, 256, 512)
    down[:, :, ::128] *= 12
    inputs = random_inputs(16, 256, 2)
    expected = oracle.layer(gate_up, down, *inputs)

    def error(block):
        settings = {
            "quantization": "mix_quant",
            "moe_quant_type": "w4afp8",
            "hadamard_block_size": block,
            "rounding": "search",
        }
        return distance(moeq.quantize_experts(gate_up, down, settings)(*inputs), expected)

    assert error(128) < 0.85 * error(1)


@pytest.mark.parametrize("scheme", ["w4afp8", "w8a8", "w4a16-asym", "fp8-block"])
@pytest.mark.parametrize("magnitude", [0.0, 1e-38])
def test_zero_and_tiny_weights_give_zeros(scheme, magnitude, device):
    gate_up, down = random_experts(2, 128, 128)
    experts = moeq.quantize_experts(gate_up * magnitude, down * magnitude, scheme, device)
    assert not experts(*random_inputs(3, 128, 2, device=device)).any()


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_weight_that_is_not_finite_is_refused(value):
    gate_up, down = random_experts(3, 256, 128)
    down[2, 130, 5] = value
    with pytest.raises(moeq.Error, match=r"down\[2\]: found NaN or Inf in row 130"):
        moeq.quantize_experts(gate_up, down)


def test_wrong_weights_are_refused():
    gate_up, down = random_experts(3, 256, 128)
    with pytest.raises(moeq.Error, match=r"down: .*\[3, 128, 256\], expected \[3, 256, 128\]"):
        moeq.quantize_experts(gate_up, down.mT)
    with pytest.raises(moeq.Error, match=r"gate_up.*int8"):
        moeq.quantize_experts(gate_up.to(torch.int8), down)
    with pytest.raises(moeq.Error, match=r"'w3a3', expected one of w4afp8"):
        moeq.quantize_experts(gate_up, down, "w3a3")


@pytest.fixture
def experts(device):
    return moeq.quantize_experts(*random_experts(5, 200, 96), device=device)


def test_every_form_of_the_arguments_gives_the_same_bits(experts, device):
    x, ids, weights = random_inputs(9, 200, 5, device=device)
    weights = weights.bfloat16()
    expected = experts(x, ids, weights)
    shifted = torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x)
    for arguments in [
        (x.T.contiguous().T, ids.T.contiguous().T, weights.T.contiguous().T),
        (shifted, ids.int(), weights.float()),
        (x, ids, weights.half()),
        (x, ids, weights.double()),
    ]:
        assert torch.equal(experts(*arguments), expected)
    assert experts(x[:0], ids[:0], weights[:0]).shape == (0, 200)


def test_an_int64_id_is_not_cut_to_32_bits(experts, device):
    x, ids, weights = random_inputs(4, 200, 5, device=device)
    assert not experts(x, ids + 2**32, weights).any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda x, i, w: (x[:, :100], i, w),
            r"x: found the shape \[4, 100\], expected \[any, 200\]",
        ),
        (lambda x, i, w: (x[None], i, w), r"x: found the shape \[1, 4, 200\]"),
        (lambda x, i, w: (x.double(), i, w), r"x: found an unsupported dtype"),
        (lambda x, i, w: (x, i[:3], w), r"topk_ids: found the shape \[3, 2\], expected \[4, any\]"),
        (lambda x, i, w: (x, i.float(), w), r"topk_ids: found the dtype fp32"),
        (lambda x, i, w: (x, i[:, :0], w[:, :0]), r"topk_ids: found 0 choices"),
        (lambda x, i, w: (x, i, w[:, :1]), r"topk_weights: found the shape \[4, 1\]"),
        (lambda x, i, w: (x, i, i), r"topk_weights: found the dtype int64"),
    ],
)
def test_a_wrong_argument_is_named(experts, device, change, message):
    with pytest.raises(moeq.Error, match=message):
        experts(*change(*random_inputs(4, 200, 5, device=device)))


def test_it_compiles_into_one_graph_for_any_token_count(experts, device):
    def function(x, ids, weights):
        return experts(x * 2, ids, weights) + 1

    compiled = torch.compile(function, fullgraph=True, dynamic=True)
    for tokens in (3, 17):
        inputs = random_inputs(tokens, 200, 5, device=device)
        assert torch.equal(compiled(*inputs), function(*inputs))


def test_the_operator_passes_pytorchs_checks(experts, device):
    arguments = (*random_inputs(3, 200, 5, device=device), experts.blocks, experts._layout, False)
    results = torch.library.opcheck(torch.ops.moeq.experts.default, arguments)
    assert set(results.values()) == {"SUCCESS"}


def test_backward_is_refused(experts, device):
    x, ids, weights = random_inputs(3, 200, 5, device=device)
    y = experts(x.requires_grad_(), ids, weights)
    with pytest.raises(moeq.Error, match="no gradient"):
        (y + x).sum().backward()


def test_copies_and_casts_keep_the_weights(experts, device):
    inputs = random_inputs(3, 200, 5, device=device)
    expected = experts(*inputs)
    other = moeq.quantize_experts(*random_experts(5, 200, 96), device=device)
    other.load_state_dict(experts.state_dict())
    moved = copy.deepcopy(experts).cpu().half().to(device)
    for twin in (other, moved, pickle.loads(pickle.dumps(experts))):
        assert torch.equal(twin(*inputs), expected)
