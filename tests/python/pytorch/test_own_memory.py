"""A call with the caller's output and workspace."""

import moeq
import pytest
import torch
from helpers import random_experts, random_inputs


@pytest.fixture(params=["auto", "reference"])
def experts(request, device):
    return moeq.quantize_experts(*random_experts(5, 256, 128), device=device, backend=request.param)


@pytest.mark.parametrize("tokens", [0, 1, 300])
def test_the_output_is_the_callers_and_may_be_x(experts, device, tokens):
    x, ids, weights = random_inputs(tokens, 256, 5, device=device)
    expected, out = experts(x, ids, weights), torch.full_like(x, torch.nan)
    workspace = experts.blocks.new_full([experts.workspace_bytes(300, 2)], 255)
    assert experts(x, ids, weights, out=out, workspace=workspace) is out
    assert torch.equal(out, expected)
    assert experts(x, ids, weights, out=x) is x
    assert torch.equal(x, expected)


def test_it_compiles(experts, device):
    inputs = random_inputs(3, 256, 5, device=device)
    out = torch.zeros_like(inputs[0])
    torch.compile(experts, fullgraph=True, backend="aot_eager")(*inputs, out=out)
    assert torch.equal(out, experts(*inputs))


def test_an_output_of_another_shape_or_type_is_refused(experts, device):
    inputs = random_inputs(1, 256, 5, device=device)
    for out in (inputs[0].repeat(2, 1), inputs[0].float()):
        with pytest.raises(moeq.Error, match=r"^(y|out): found"):
            experts(*inputs, out=out)


def test_autograd_notices_that_the_output_was_overwritten(experts, device):
    inputs = random_inputs(3, 256, 5, device=device)
    out, factor = torch.ones_like(inputs[0]), torch.ones((), device=device, requires_grad=True)
    product = (out * factor).sum()
    experts(*inputs, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


@pytest.mark.gpu
def test_with_both_a_call_allocates_nothing_and_a_small_workspace_is_refused():
    experts = moeq.quantize_experts(*random_experts(5, 256, 128), device="cuda")
    inputs = random_inputs(40, 256, 5, device="cuda")
    out = torch.empty_like(inputs[0])
    workspace = experts.blocks.new_empty(experts.workspace_bytes(40, 2))
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    experts(*inputs, out=out, workspace=workspace)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before
    with pytest.raises(moeq.Error, match=r"workspace: found \d+ bytes, expected at least"):
        experts(*inputs, workspace=workspace[:-1])
