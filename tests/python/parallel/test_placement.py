"""plan_placement, against loads that the tests add up themselves."""

import random

import moeq
import pytest
import torch


def log_normal(layers, experts, sigma, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return (sigma * torch.randn(layers, experts, generator=generator, dtype=torch.float64)).exp()


def imbalance(loads, plan):
    """Each layer's busiest rank over its mean. Refuses a plan that drops or doubles an expert."""
    slots = plan.flatten(1)
    copies = torch.zeros_like(loads).scatter_add_(1, slots, torch.ones_like(slots).double())
    assert copies.min() >= 1
    assert (plan.sort(dim=2).values.diff(dim=2) > 0).all()
    of_ranks = (loads / copies).gather(1, slots).view(plan.shape).sum(dim=2)
    return of_ranks.amax(dim=1) / of_ranks.mean(dim=1)


@pytest.mark.parametrize("sigma", [0.8, 1.0, 1.2])
@pytest.mark.parametrize(("experts", "ranks"), [(256, 32), (64, 8)])
def test_nine_slots_to_a_rank_even_out_the_load(experts, ranks, sigma):
    loads = log_normal(58, experts, sigma)
    plan = moeq.plan_placement(loads, ranks=ranks, slots_per_rank=9)
    assert plan.shape == (58, ranks, 9)
    assert imbalance(loads, plan).mean() < 1.003


def test_two_slots_to_a_rank():
    loads = log_normal(58, 256, 0.8)
    assert imbalance(loads, moeq.plan_placement(loads, 144, 2)).mean() < 1.186


def test_one_hot_expert_is_on_every_rank():
    plan = moeq.plan_placement([[1000, 1, 1, 1, 1, 1, 1, 1]], 2, 6)
    assert (plan == 0).sum(dim=2).tolist() == [[1, 1]]


def test_any_cluster_gets_a_valid_plan_and_a_valid_change():
    rng = random.Random(1)
    for seed in range(150):
        experts, ranks = rng.randint(1, 14), rng.randint(1, 7)
        slots = rng.randint(-(-experts // ranks), experts)
        loads = log_normal(3, experts, 2.0, seed).round()
        loads[0] = 0
        plan = moeq.plan_placement(loads, ranks, slots)
        later = log_normal(3, experts, 1.0, seed + 1000)
        changed = moeq.plan_placement(later, ranks, slots, current=plan)
        assert imbalance(later, plan).min() > 0.999
        assert imbalance(later, changed).min() > 0.999


def test_a_change_moves_few_experts():
    loads = log_normal(8, 256, 1.0)
    plan = moeq.plan_placement(loads, 32, 9)
    assert torch.equal(moeq.plan_placement(loads, 32, 9, current=plan), plan)

    drifted = loads * log_normal(8, 256, 0.2, seed=1)
    changed = moeq.plan_placement(drifted, 32, 9, current=plan)
    assert imbalance(drifted, plan).mean() > 1.15
    assert imbalance(drifted, changed).max() < 1.025
    assert (changed != plan).float().mean() < 0.15


def test_groups_stay_on_their_nodes():
    def groups_of_nodes(plan):
        return [[(node // 32).unique().tolist() for node in layer.view(4, -1)] for layer in plan]

    loads, later = log_normal(6, 256, 0.8), log_normal(6, 256, 0.8, seed=1)
    plan = moeq.plan_placement(loads, 32, 9, nodes=4, groups=8)
    for nodes in groups_of_nodes(plan):
        assert sorted(group for node in nodes for group in node) == [*range(8)]
    assert imbalance(loads, plan).max() < 1.15

    changed = moeq.plan_placement(later, 32, 9, nodes=4, groups=8, current=plan)
    assert groups_of_nodes(changed) == groups_of_nodes(plan)
    assert (imbalance(later, changed) < imbalance(later, plan)).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"loads": [1, 2, 3, 4]}, r"loads: found the shape \[4\]"),
        ({"loads": [[1, 2, 3, float("nan")]]}, "layer 0: loads: found nan"),
        ({"loads": [[1, 2, 3, -1]]}, "loads: found -1"),
        ({"slots_per_rank": 1}, "found 2 ranks of 1 slots, expected 4 to"),
        ({"slots_per_rank": 5}, "slots_per_rank: found 5, expected at most the 4"),
        ({"nodes": 3}, "nodes: found 3"),
        ({"nodes": 2}, "groups: found 1"),
        ({"current": [[0, 1, 2, 3]]}, r"current: found torch.int64 of the shape \[1, 4\]"),
        ({"current": [[[0, 0], [2, 3]]]}, "current: found expert 0 on rank 0"),
        ({"current": [[[0, 1], [2, 4]]]}, "current: found expert 4 on rank 1"),
        ({"current": [[[0, 1], [0, 3]]]}, "current: found 3 different experts"),
        ({"current": [[[0, 2], [1, 3]]], "nodes": 2, "groups": 2}, "experts of 2 groups on a node"),
    ],
)
def test_what_cannot_be_planned_is_named(changes, message):
    with pytest.raises(moeq.Error, match=message):
        moeq.plan_placement(**{"loads": [[1, 2, 3, 4]], "ranks": 2, "slots_per_rank": 2} | changes)
