"""quantize_experts and the module that it returns."""

import copy
import pickle

import moeq
import oracle
import pytest
import torch
from helpers import SCHEMES, distance, random_experts, random_inputs, replayable, worst_row
from hypothesis import given
from hypothesis import strategies as st
from moeq._bench.dense import quantize_linear


def stored_weights(experts, count, hidden, size):
    blocks = experts.blocks.cpu().view(count, -1)
    pairs = [oracle.read_int4_block(block, hidden, size) for block in blocks]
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


@pytest.mark.parametrize("size", [96, 320, 1408])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_last_rows_and_columns_are_quantized(scheme, size, device):
    # Nothing else has a weight, and with one weight to a row only its scale is rounded.
    gate_up, down = torch.zeros(1, 2 * size, 200), torch.zeros(1, 200, size)
    gate_up[0, size - 1, -1], gate_up[0, -1, -1], down[0, -1, -1] = 3, -2, 5
    inputs = torch.ones(1, 200), torch.zeros(1, 1).int(), torch.ones(1, 1)
    y = moeq.quantize_experts(gate_up, down, scheme, device)(*(t.to(device) for t in inputs))
    assert worst_row(y, oracle.layer(gate_up, down, *inputs)) < 0.03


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


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("magnitude", [0.0, 1e-38])
def test_zero_and_tiny_weights_give_zeros(scheme, magnitude, device):
    gate_up, down = random_experts(2, 128, 128)
    experts = moeq.quantize_experts(gate_up * magnitude, down * magnitude, scheme, device)
    assert not experts(*random_inputs(3, 128, 2, device=device)).any()


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_weight_that_is_not_finite_is_refused(scheme, value):
    gate_up, down = random_experts(3, 256, 128)
    down[2, 130, 5] = value
    with pytest.raises(moeq.Error, match=r"down\[2\]: found NaN or Inf in row 130"):
        moeq.quantize_experts(gate_up, down, scheme)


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


@pytest.fixture(params=SCHEMES)
def any_experts(request, device):
    return moeq.quantize_experts(*random_experts(5, 200, 96), request.param, device)


# A few tokens and many take different kernels.
TOKEN_COUNTS = pytest.mark.parametrize("tokens", [2, 137])


@TOKEN_COUNTS
def test_every_form_of_the_arguments_gives_the_same_bits(any_experts, device, tokens):
    x, ids, weights = random_inputs(tokens, 200, 5, device=device)
    weights = weights.bfloat16()
    expected = any_experts(x, ids, weights)
    shifted = torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x)
    for arguments in [
        (x.T.contiguous().T, ids.T.contiguous().T, weights.T.contiguous().T),
        (x.repeat(1, 2)[:, :200], ids.int().repeat(1, 2)[:, :2], weights.repeat(1, 2)[:, :2]),
        (shifted, ids.int(), weights.float()),
        (x, ids, weights.half()),
        (x, ids, weights.double()),
    ]:
        assert torch.equal(any_experts(*arguments), expected)
    assert any_experts(x[:0], ids[:0], weights[:0]).shape == (0, 200)


@TOKEN_COUNTS
def test_an_int64_id_is_not_cut_to_32_bits(any_experts, device, tokens):
    x, ids, weights = random_inputs(tokens, 200, 5, device=device)
    assert not any_experts(x, ids + 2**32, weights).any()
    assert not any_experts(x, ids - 2**32, weights).any()


@TOKEN_COUNTS
def test_a_new_token_count_is_captured_without_a_compiler(any_experts, device, tokens, monkeypatch):
    for name in ("PATH", "CC", "CXX", "CUDA_HOME"):
        monkeypatch.setenv(name, "/nonexistent")
    linear = quantize_linear(torch.randn(200, 200)).to(device)
    static = random_inputs(tokens, 200, 5, device=device)
    replay = replayable(lambda: linear(any_experts(*static)), device)
    for skew in (1, 2, 100):
        x, ids, weights = random_inputs(tokens, 200, 5, device=device)
        for target, source in zip(static, (x, ids // skew, weights), strict=True):
            target.copy_(source)
        assert torch.equal(replay(), linear(any_experts(x, ids // skew, weights)))


@pytest.mark.parametrize(
    ("device", "scheme"),
    [("cpu", "w4afp8"), *(pytest.param("cuda", name, marks=pytest.mark.gpu) for name in SCHEMES)],
)
def test_the_last_of_38000_tokens_equals_a_copy_placed_first(scheme, device):
    weights = random_experts(8, 7168, 32)
    x = torch.zeros(38_000, 7168, dtype=torch.bfloat16, device=device)
    x[0] = x[-1] = torch.randn(7168).to(x)
    ids = torch.arange(8, device=device).repeat(38_000, 1)
    if device == "cpu":
        # Its workspace holds some of the tokens at a time, so the others would only cost seconds.
        ids[1:-1] = -1
    factors = torch.full(ids.shape, 0.125, device=device)
    experts = moeq.quantize_experts(*weights, scheme, device)
    y = experts(x, ids, factors)
    assert y[0].any()
    assert torch.equal(y[[0, -1]], experts(x[:1], ids[:1], factors[:1]).expand(2, -1))
    assert not y[1:-1:97].any()


@pytest.mark.gpu
@pytest.mark.parametrize(("home", "away"), [("cuda:0", "cpu"), ("cpu", "cuda:0")])
def test_each_argument_on_another_device_is_named(home, away):
    experts = moeq.quantize_experts(*random_experts(5, 200, 96), device=home)
    inputs = random_inputs(4, 200, 5, device=home)
    for name, moved in zip(("x", "topk_ids", "topk_weights"), inputs, strict=True):
        with pytest.raises(moeq.Error, match=f"{name}: found it on {away}, expected {home}"):
            experts(*(t.to(away) if t is moved else t for t in inputs))
    with pytest.raises(moeq.Error, match=f"x: found it on {away}, expected {home}"):
        quantize_linear(torch.randn(72, 200)).to(home)(inputs[0].to(away))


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
    inputs = random_inputs(3, 200, 5, device=device)
    arguments = (*inputs, *experts._weights(), experts._layout, False)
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
