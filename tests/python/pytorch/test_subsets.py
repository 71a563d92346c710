"""Experts that an engine places by itself: a map to their places, and updates."""

import moeq
import pytest
import torch
from expert_files import HIDDEN, SIZE, save_packed_layer
from helpers import random_experts, random_inputs, replayable
from moeq._engines.experts import MovableExperts


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    return save_packed_layer(tmp_path_factory.mktemp("subsets"), 6, "--ignore", r"re:.*\.2\.")


@pytest.mark.parametrize("compiled", [False, True])
def test_a_map_finds_own_experts_and_skips_all_other_ids(mixed, device, compiled):
    x, ids, weights = random_inputs(40, HIDDEN, 6, 3, device=device)
    ids[0] = torch.tensor([-1, 6, 2**32 + 4])
    own = moeq.load_experts(mixed, device=device, subset=[4, 2, 4])
    places = torch.tensor([-1, -1, 1, -1, 2, -1], dtype=torch.int32, device=device)
    call = torch.compile(own, fullgraph=True, backend="aot_eager") if compiled else own
    kept = ids.where((ids == 2) | (ids == 4), -1)
    expected = moeq.load_experts(mixed, device=device)(x, kept, weights)
    assert expected[1:].any()
    assert torch.equal(call(x, ids, weights, expert_map=places), expected)


def test_a_map_of_another_type_is_refused(mixed):
    with pytest.raises(moeq.Error, match="expert_map: found the dtype int64, expected int32"):
        moeq.load_experts(mixed)(*random_inputs(1, HIDDEN, 6), expert_map=torch.arange(6))


@pytest.mark.parametrize("tokens", [1, 50])
def test_a_live_graph_computes_with_an_updated_expert(device, tokens):
    gate_up, down = random_experts(5, HIDDEN, SIZE)
    with torch.inference_mode():
        experts = moeq.quantize_experts(gate_up[:4], down[:4], device=device)
    x, ids, weights = random_inputs(tokens, HIDDEN, 4, device=device)
    ids[:, 0] = 1
    call = replayable(lambda: experts(x, ids, weights), device)
    before = call().clone()
    experts.update(1, moeq.quantize_experts(gate_up[3:], down[3:]), 1)
    order = [0, 4, 2, 3]
    expected = moeq.quantize_experts(gate_up[order], down[order], device=device)(x, ids, weights)
    assert torch.equal(call(), expected)
    assert not torch.equal(before, expected)


@pytest.mark.parametrize(
    ("place", "expert", "message"),
    [
        (0, 2, r"expert 2: found \[96, 192\] in bf16 .*, expected .* in w4afp8 .* as in place 0"),
        (6, 0, "place: found 6, expected 0 to 5"),
        (0, -1, "expert: found -1, expected 0 to 5"),
    ],
)
def test_an_update_that_does_not_fit_changes_nothing(mixed, place, expert, message):
    experts, source = moeq.load_experts(mixed), moeq.load_experts(mixed)
    with pytest.raises(moeq.Error, match=message):
        experts.update(place, source, expert)
    assert torch.equal(experts.blocks, source.blocks)


@pytest.mark.parametrize("tokens", [1, 50])
def test_a_balancer_moves_experts_of_any_size_as_rows(mixed, device, tokens):
    own, order = [5, 2, 0, 5], [1, 3, 1, 2]
    source = moeq._core.Model(mixed, None).experts(0)
    experts = MovableExperts(source, own, 2, torch.device(device))
    x, ids, weights = random_inputs(tokens, HIDDEN, 4, 4, device=device)
    call = replayable(lambda: experts(x, ids, weights), device)
    for rows in experts.parameters():
        rows.data[:] = rows.data[order]
    moved = moeq.load_experts(mixed, device=device, subset=[own[slot] for slot in order])
    assert torch.equal(call(), moved(x, ids, weights))
