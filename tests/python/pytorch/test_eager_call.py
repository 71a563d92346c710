"""An eager call skips PyTorch's dispatcher, unless something has to see the operator."""

import moeq
import pytest
import torch
from helpers import random_experts, random_inputs
from moeq import _core
from moeq._bench.dense import quantize_linear
from moeq._torch import ops
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx


@pytest.fixture
def experts(device):
    return moeq.quantize_experts(*random_experts(5, 200, 96), device=device)


@pytest.fixture
def inputs(device):
    return random_inputs(3, 200, 5, device=device)


@pytest.fixture
def linear(device):
    return quantize_linear(torch.randn(72, 200)).to(device)


def test_it_gives_the_operators_bits_without_the_operator(experts, linear, inputs, monkeypatch):
    expected = ops.experts(*inputs, *experts._weights(), experts._layout, False)
    expected_linear = ops.linear(inputs[0], linear.blocks, linear._layout, False)
    monkeypatch.setattr(ops, "experts", None)
    monkeypatch.setattr(ops, "linear", None)
    assert torch.equal(experts(*inputs), expected)
    assert torch.equal(linear(inputs[0]), expected_linear)


def test_a_tensor_of_another_type_takes_the_operator(experts, inputs, monkeypatch):
    monkeypatch.setattr(ops, "experts", lambda *arguments: "the operator")
    x = torch.nn.Parameter(inputs[0], requires_grad=False)
    assert experts(x, *inputs[1:]) == "the operator"


@pytest.mark.parametrize(
    "trace",
    [
        lambda module, inputs: make_fx(module)(*inputs),
        lambda module, inputs: make_fx(module, pre_dispatch=True)(*inputs),
        lambda module, inputs: torch.export.export(module, inputs).module(),
    ],
    ids=["make_fx", "pre_dispatch", "export"],
)
def test_a_trace_computes_other_inputs(experts, inputs, device, trace):
    other = random_inputs(3, 200, 5, device=device)
    assert torch.equal(trace(experts, tuple(inputs))(*other), experts(*other))


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="PyTorch removed it")
@pytest.mark.filterwarnings("ignore")
def test_torchscript_is_refused(experts, inputs):
    with pytest.raises(moeq.Error, match=r"expected torch\.export"):
        torch.jit.trace(experts, tuple(inputs))


def test_transforms_work(experts, inputs):
    x, ids, weights = inputs
    expected = experts(*inputs)
    assert torch.equal(torch.func.functionalize(experts)(*inputs), expected)
    mapped = torch.vmap(lambda one: experts(one, ids, weights))(torch.stack([x * 2, x]))
    assert torch.equal(mapped[1], expected)


def test_fake_and_meta_tensors_give_shapes(experts, linear, inputs):
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        fakes = [mode.from_tensor(tensor) for tensor in inputs]
    assert experts(*fakes).fake_mode is mode
    assert experts(*fakes).shape == (3, 200)
    assert experts.to("meta")(*(tensor.to("meta") for tensor in inputs)).shape == (3, 200)
    assert linear.to("meta")(inputs[0].to("meta")[None]).shape == (1, 3, 72)


def test_a_linear_layer_takes_any_leading_axes(linear, device):
    x = torch.randn(2, 3, 200, device=device).bfloat16()
    expected = linear(x.view(6, 200)).view(2, 3, 72)
    assert torch.equal(linear(x), expected)
    assert torch.equal(linear(x.transpose(0, 1)), expected.transpose(0, 1))
    assert torch.equal(linear(x[1, 2]), expected[1, 2])
    assert torch.equal(torch.compile(linear, fullgraph=True, backend="aot_eager")(x), expected)
    assert linear(x[:, :0]).shape == (2, 0, 72)
    with pytest.raises(moeq.Error, match=r"x: found the shape \[6, 100\], expected \[any, 200\]"):
        linear(x[..., :100])
    with pytest.raises(moeq.Error, match=r"x: found the shape \[\]"):
        linear(x[0, 0, 0])


def test_the_binding_refuses_a_strided_tensor(experts, inputs):
    x, ids, weights = inputs
    rest = (
        ids,
        weights,
        torch.empty_like(x),
        *experts._weights(),
        experts.blocks.new_empty,
        False,
        5,
        False,
    )
    with pytest.raises(moeq.Error, match=r"x: .* expected a contiguous one"):
        ops.layer_of(experts._layout).forward(x.T.contiguous().T, *rest)


def test_the_binding_writes_to_no_converted_copy(tiny):
    matrix = _core.Model(tiny(), None).expert_block(0, 0).matrices[0]
    with pytest.raises(moeq.Error, match=r"weights: .* expected a contiguous one"):
        matrix.dequantize(torch.empty(matrix.columns, matrix.rows).T)
    with pytest.raises(moeq.Error, match="weights: found fp16 on cpu, expected fp32"):
        matrix.dequantize(torch.empty(matrix.rows, matrix.columns).half())


def test_views_are_read_from_their_offset(experts, inputs, device):
    def shifted(tensor):
        return torch.cat([tensor, tensor])[len(tensor) :]

    assert torch.equal(experts(*map(shifted, inputs)), experts(*inputs))
    weights = random_experts(2, 200, 96, device=device)
    expected = moeq.quantize_experts(*weights).blocks
    assert torch.equal(moeq.quantize_experts(*map(shifted, weights)).blocks, expected)
    assert torch.equal(moeq.quantize_experts(*map(torch.nn.Parameter, weights)).blocks, expected)


def test_a_pending_negation_is_applied(experts, linear, inputs, device):
    def pending(tensor):
        return torch._neg_view(-tensor)

    expected = experts(*inputs)
    for index, tensor in enumerate(inputs):
        found = experts(*inputs[:index], pending(tensor), *inputs[index + 1 :])
        assert torch.equal(found, expected), index
    assert torch.equal(linear(pending(inputs[0])), linear(inputs[0]))
    weights = random_experts(2, 200, 96, device=device)
    blocks = moeq.quantize_experts(*weights).blocks
    assert torch.equal(moeq.quantize_experts(*map(pending, weights)).blocks, blocks)


def test_weights_without_memory_are_refused():
    gate_up, down = random_experts(2, 200, 96)
    with pytest.raises(moeq.Error, match=r"gate_up: found a FakeTensor, expected a plain"):
        moeq.quantize_experts(FakeTensorMode().from_tensor(gate_up), down)
    with pytest.raises(moeq.Error, match="down: found it on meta"):
        moeq.quantize_experts(gate_up, down.to("meta"))
