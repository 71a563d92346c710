"""There is no derivative, and no way of asking for one gives zeros."""

import moeq
import pytest
import torch
from expert_files import HIDDEN, save_packed_layer
from helpers import random_inputs
from moeq._bench.dense import quantize_linear
from torch.autograd import forward_ad


@pytest.fixture(scope="module")
def layers(tmp_path_factory):
    """Each as a function of one float tensor, and such a tensor."""
    folder = save_packed_layer(tmp_path_factory.mktemp("layer"), 4, "--scheme", "w4a16")
    experts, linear = moeq.load_experts(folder), quantize_linear(torch.randn(40, HIDDEN))
    share = moeq.load_experts(
        folder, parallel=moeq.ExpertParallel(exchange="none", rank=1, ranks=2)
    )
    x, ids, weights = random_inputs(3, HIDDEN, 4, dtype=torch.float32)
    operators = torch.ops.moeq
    return {
        "x": (lambda x: experts(x, ids, weights), x),
        "weights": (lambda weights: experts(x, ids, weights), weights.double()),
        "linear": (linear, x),
        "share": (lambda x: share(x, ids, weights), x),
        "operator": (
            lambda x: operators.experts(
                x, ids, weights, *experts._weights(), experts._layout, False
            ),
            x,
        ),
        "linear operator": (lambda x: operators.linear(x, linear.blocks, linear._layout, False), x),
    }


def dual(function, x):
    with torch.no_grad(), forward_ad.dual_level():
        return function(forward_ad.make_dual(x, x))


def in_another_jvp(function, x):
    """The inner transform hides the outer one's tangent."""
    one = torch.ones(())
    return torch.func.jvp(
        lambda x: torch.func.jvp(lambda factor: function(x) * factor, (one,), (one,))[1], (x,), (x,)
    )


def backward(function, x):
    x = x.clone().requires_grad_()
    (function(x).sum() + x.sum()).backward()


@pytest.fixture
def compiled():
    yield lambda function: torch.compile(function, backend="aot_eager")
    # It remembers the functions that it gave up on.
    torch.compiler.reset()


WAYS = {
    "dual": dual,
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x,)),
    "jvp of vmap": lambda f, x: torch.func.jvp(torch.vmap(f), (x[None],), (x[None],)),
    "nested": in_another_jvp,
    "jacfwd": lambda f, x: torch.func.jacfwd(lambda a: f(a * x))(torch.ones(1)),
    "grad": lambda f, x: torch.func.grad(lambda x: f(x).sum() + x.sum())(x),
    "vjp": lambda f, x: torch.func.vjp(f, x),
    "backward": backward,
    "backward of vmap": lambda f, x: backward(torch.vmap(f), x[None]),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "layer", ["x", "weights", "linear", "share", "operator", "linear operator"]
)
def test_a_derivative_is_refused(layers, layer, way):
    with pytest.raises(moeq.Error, match="no gradient"):
        WAYS[way](*layers[layer])


@pytest.mark.parametrize("layer", ["x", "linear"])
def test_it_is_refused_under_compile_too(layers, layer, compiled):
    function, x = layers[layer]
    for way in (dual, backward):
        with pytest.raises(moeq.Error, match="no gradient"):
            way(compiled(function), x)
    with pytest.raises(moeq.Error, match="no gradient"):
        compiled(lambda x: torch.func.jvp(function, (x,), (x,)))(x)


@pytest.mark.parametrize("layer", ["x", "linear"])
def test_a_derivative_that_does_not_pass_through_the_layer_is_right(layers, layer):
    function, x = layers[layer]
    y, factor = function(x), torch.tensor(3.0)
    assert torch.equal(torch.func.jvp(lambda a: a * function(x), (factor,), (factor,))[1], 3 * y)
    assert torch.equal(torch.func.grad(lambda a: (a * function(x)).sum())(torch.ones_like(y)), y)
