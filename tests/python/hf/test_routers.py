"""moeq's top k chooses the experts that the family's own code does."""

import copy
import importlib
import pickle

import moeq
import pytest
import torch
import transformers
from moeq import _core
from moeq._hf import routers
from moeq._torch.routing import Rule, choose_experts, compute_logits

EXPERTS = 72
SIZES = {
    **dict.fromkeys(
        ["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], EXPERTS
    ),
    **dict.fromkeys(["num_experts_per_tok", "moe_k"], 6),
    "n_group": 6,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
}


def router_classes():
    for family in _core.families():
        folder = transformers.models.auto.configuration_auto.model_type_to_module_name(family)
        if family in transformers.CONFIG_MAPPING:
            module = importlib.import_module(f"transformers.models.{folder}.modeling_{folder}")
            yield from (
                (family, kind)
                for name, kind in vars(module).items()
                if name.lower() in routers._SCORES
            )


def router_of(family, kind, dtype, device, **settings):
    config = transformers.CONFIG_MAPPING[family]().get_text_config()
    for key, value in (SIZES | {"hidden_size": 64} | settings).items():
        if hasattr(config, key):
            setattr(config, key, value)
    router = kind(config).requires_grad_(False)
    for tensor in router.state_dict().values():
        tensor.normal_(std=0.2 if tensor.dim() == 2 and len(tensor) > 1 else 0.02)
    return router.to(device, dtype)


def is_adapted(router):
    return type(router).__name__.startswith("Fused")


def as_rows(weights, ids):
    return torch.zeros(len(ids), EXPERTS).scatter(1, ids.cpu(), weights.float().cpu())


@pytest.mark.parametrize("normalizes", [False, True])
def test_every_known_router_keeps_its_choices_and_weights(normalizes, device):
    seen = set()
    for family, kind in router_classes():
        if transformers.__version__.startswith("5.17") and "granite" in family:
            continue  # It returns them in another order, and is left alone.
        seen.add(kind.__name__.lower())
        router = router_of(family, kind, torch.float32, device, norm_topk_prob=normalizes)
        x = torch.randn(300, 64, device=device)
        logits, *expected = router(x)
        routers.adapt_routers(router)
        assert is_adapted(router), family
        own_logits, *found = router(x)
        assert torch.equal(own_logits, logits)
        torch.testing.assert_close(as_rows(*found), as_rows(*expected), msg=family)
    assert len(seen) >= 20


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_in_16_bits_only_ties_fall_otherwise(dtype, device):
    [(family, kind)] = [each for each in router_classes() if each[0] == "qwen3_moe"]
    router = router_of(family, kind, dtype, device)
    x = torch.randn(300, 64, device=device, dtype=dtype)
    logits, weights, ids = router(x)
    routers.adapt_routers(router)
    assert is_adapted(router)
    _, own_weights, own_ids = router(x)
    assert torch.equal(logits.gather(1, own_ids), logits.gather(1, ids))
    torch.testing.assert_close(own_weights, weights)


def test_a_router_with_another_rule_is_left_alone(monkeypatch):
    [(family, kind)] = [each for each in router_classes() if each[0] == "mixtral"]
    router = router_of(family, kind, torch.float32, "cpu")
    own = kind.forward
    monkeypatch.setattr(
        kind, "forward", lambda self, x: (lambda a, b, c: (a, 2 * b, c))(*own(self, x))
    )
    routers.adapt_routers(router)
    assert not is_adapted(router)


def test_load_model_adapts_its_routers_but_not_for_the_reference(tiny):
    for backend in ("auto", "reference"):
        gate = moeq.load_model(tiny(), backend=backend).model.layers[-1].mlp.gate
        x = torch.randn(3, gate.weight.shape[1], dtype=gate.weight.dtype)
        for each in (gate, copy.deepcopy(gate), pickle.loads(pickle.dumps(gate))):
            assert is_adapted(each) == (backend == "auto")
            assert torch.equal(each(x)[1], gate(x)[1])


def test_the_routers_logits_are_still_recorded(tiny):
    tokens = torch.tensor([[1, 2]])
    found, expected = (
        moeq.load_model(tiny(), backend=backend)(tokens, output_router_logits=True).router_logits
        for backend in ("auto", "reference")
    )
    assert len(found) == len(expected) > 0
    assert torch.equal(found[0], expected[0])


def test_a_routers_gradient_is_refused_and_not_zero(tiny):
    model = moeq.load_model(tiny())
    model.model.layers[-1].mlp.gate.weight.requires_grad_()
    with pytest.raises(moeq.Error, match="no gradient"):
        model(torch.tensor([[1, 2]])).logits.sum().backward()


@pytest.mark.parametrize("rule", [Rule(), Rule(is_sigmoid=True, groups=4, kept_groups=1)])
def test_ties_extremes_and_nan(rule, device):
    logits = torch.zeros(4, 2048)
    logits[1] = -torch.inf
    logits[1, 2040:] = 1e30
    logits[2, 700] = -torch.nan
    logits[3] = -50
    weights, ids = (
        t.cpu() for t in choose_experts(logits.to(device), None, 40, torch.float32, rule)
    )
    assert ids[0].tolist() == ids[3].tolist() == [*range(40)]
    assert ids[1, :8].tolist() == [*range(2040, 2048)]
    assert all(len({*row}) == 40 and min(row) >= 0 and max(row) < 2048 for row in ids.tolist())
    torch.testing.assert_close(weights[[0, 3]], torch.full((2, 40), 1 / 40))
    torch.testing.assert_close(weights[1], (torch.arange(40) < 8) / 8)
    assert weights[2].isnan().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("experts", [3, 128, 129, 257, 513])
def test_every_number_of_keys_in_a_lane(experts, dtype, device):
    logits = torch.randn(70, experts, device=device).to(dtype)
    logits[0, -1] = 9
    weights, ids = choose_experts(logits, None, 3, torch.float32, Rule(normalizes=False))
    order = logits.sort(dim=1, descending=True, stable=True).indices
    assert torch.equal(ids, order[:, :3])
    torch.testing.assert_close(weights, logits.float().softmax(dim=1).gather(1, ids))


@pytest.mark.parametrize("experts", [60, 128, 512])
@pytest.mark.parametrize("is_sigmoid", [False, True])
def test_ties_extremes_nan_and_padding_among_few(experts, is_sigmoid, device):
    logits = torch.zeros(4, experts, device=device)
    logits[1] = -torch.inf
    logits[1, -2:] = 1e30
    logits[2, 37] = -torch.nan
    is_padding = torch.arange(4, device=device) == 3
    rule = Rule(is_sigmoid)
    weights, ids = choose_experts(logits, None, 4, torch.bfloat16, rule, is_padding=is_padding)
    assert ids.tolist() == [[0, 1, 2, 3], [experts - 2, experts - 1, 0, 1], [37, 0, 1, 2], [-1] * 4]
    assert weights[[0, 1, 3]].tolist() == [[0.25] * 4, [0.5, 0.5, 0, 0], [0] * 4]
    assert weights[2].isnan().all()


def test_groups_count_their_best_two_and_the_first_wins_a_tie(device):
    biases = torch.zeros(256, device=device)
    biases[[70, 71, 100, 200, 201, 250, 251]] = torch.tensor([2, 2, 3.0, 2, 2, 2, 2], device=device)
    rule = Rule(is_sigmoid=True, groups=4, kept_groups=1)
    _, ids = choose_experts(torch.zeros(1, 256, device=device), biases, 4, torch.float32, rule)
    assert ids.tolist() == [[100, 70, 71, 64]]
    rule = rule._replace(groups=8, kept_groups=2)
    _, ids = choose_experts(torch.zeros(1, 256, device=device), biases, 5, torch.float32, rule)
    assert ids.tolist() == [[70, 71, 200, 201, 64]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("tokens", "columns"), [(0, 64), (1, 64), (64, 72), (65, 64), (2, 61)])
def test_logits_of_any_shape(tokens, columns, dtype, device):
    """Sums of small integers are exact in any order."""
    x = torch.randint(-3, 4, (tokens, 2 * columns), device=device).to(dtype)[:, columns:]
    weight = torch.nn.Parameter(torch.randint(-1, 2, (20, columns), device=device).to(dtype))
    assert torch.equal(compute_logits(x, weight).double(), x.double() @ weight.double().T)


@pytest.mark.parametrize(
    ("experts", "top_k", "rule", "words"),
    [
        (2049, 2, Rule(), "2049 experts"),
        (8, 9, Rule(), "top k of 9, expected 1 to 8"),
        (8, 3, Rule(groups=4, kept_groups=1), "top k of 3, expected 1 to 2"),
        (8, 2, Rule(groups=3, kept_groups=2), "2 of 3 groups"),
        (8, 2, Rule(groups=8, kept_groups=2), "at least two"),
    ],
)
def test_a_rule_that_does_not_fit_is_refused(experts, top_k, rule, words):
    with pytest.raises(moeq.Error, match=words):
        choose_experts(torch.zeros(1, experts), None, top_k, torch.float32, rule)
