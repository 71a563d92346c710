"""What counts as load, when there is enough of it, and keeping it in a file."""

import json

import moeq
import pytest
import torch
from expert_files import HIDDEN, save_packed_layer
from helpers import random_inputs
from processes import run_ranks


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    return save_packed_layer(tmp_path_factory.mktemp("loads"), 8)


def load_rank(folder, ranks=4, **options):
    parallel = moeq.ExpertParallel(exchange="none", rank=0, ranks=ranks, **options)
    return moeq.load_experts(folder, parallel=parallel)


def serve_skewed(experts, tokens):
    x, ids, weights = random_inputs(tokens, HIDDEN, 8)
    ids[:, 0] = 7
    experts(x, ids, weights)


def test_too_small_a_sample_moves_nothing_and_is_kept(packed):
    rank = load_rank(packed, slots_per_rank=3)
    serve_skewed(rank, 127)  # 32 choices for each of 8 experts are 128 tokens.
    before, loads = rank.placement, rank.loads.clone()
    assert moeq.rebalance(rank).moved == 0
    assert torch.equal(rank.placement, before)
    assert torch.equal(rank.loads, loads)
    serve_skewed(rank, 1)
    assert moeq.rebalance(rank).moved > 0
    assert not rank.loads.any()


@pytest.fixture
def saved(packed, tmp_path):
    rank = load_rank(packed, slots_per_rank=3)
    serve_skewed(rank, 400)
    result = moeq.rebalance(rank)
    result.save(tmp_path / "placement.json")
    return tmp_path / "placement.json", result


def test_a_saved_placement_is_restored_at_the_start_or_later(packed, saved):
    path, result = saved
    restarted, running = load_rank(packed, placement=path), load_rank(packed, slots_per_rank=3)
    assert moeq.rebalance(running, str(path)).moved > 0
    inputs = random_inputs(20, HIDDEN, 8)
    for rank in (restarted, running):
        assert torch.equal(rank.placement, result.placement[0])
        assert torch.equal(rank.loads, result.loads[0])
    assert torch.equal(restarted(*inputs), running(*inputs))
    assert [*path.parent.iterdir()] == [path]


def test_another_cluster_is_planned_from_the_saved_loads(packed, saved):
    path, result = saved
    rank = load_rank(packed, 3, slots_per_rank=4, placement=path)
    assert torch.equal(rank.placement, moeq.plan_placement(result.loads, 3, 4)[0])
    assert (rank.placement == 7).sum() == 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "found another kind of file"),
        ({"loads": [[1] * 7]}, r"found 1 layers with loads of \[1, 7\], expected 1 layers of 8"),
        ({"loads": [[-1] * 8]}, "loads: found -1"),
        ({"loads": [[10**30] * 8]}, "loads: expected a table of integers"),
        ({"placement": [[[0], [1, 2]]]}, "placement: expected a table of integers"),
        ({"placement": None}, "placement: expected a table of integers"),
    ],
)
def test_a_bad_file_is_named(packed, saved, change, message):
    path, _ = saved
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(moeq.Error, match=rf"placement\.json: {message}"):
        load_rank(packed, placement=path)


def test_a_file_that_cannot_be_written_or_read_is_named(packed, saved, tmp_path):
    with pytest.raises(moeq.Error, match=r"absent/p\.json: No such file"):
        saved[1].save(tmp_path / "absent" / "p.json")
    with pytest.raises(moeq.Error, match=r"absent/p\.json: No such file"):
        load_rank(packed, placement=tmp_path / "absent" / "p.json")


def count_without_padding(rank, ranks, folder, exchange, path):
    def load(**options):
        parallel = moeq.ExpertParallel(exchange=exchange, **options)
        return moeq.load_model(folder, parallel=parallel, dtype=torch.float32)

    def loads_of(call, *arguments, **named):
        call(*arguments, **named)
        return moeq.rebalance(model, min_sample=0).loads

    model = load()
    tokens = torch.randint(3, 96, (2, 9))
    mask = torch.arange(9) >= torch.tensor([[0], [6]])
    alone = loads_of(model, tokens[:1]) + loads_of(model, tokens[1:, 6:])
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    assert torch.equal(loads_of(model, tokens, attention_mask=mask, position_ids=positions), alone)

    # The first sequence ends with one new token, and is then fed padding while the second goes on.
    options = {"attention_mask": mask, "max_new_tokens": 4, "do_sample": False}
    first, second = model.generate(tokens, **options | {"eos_token_id": []})[:, 9:].tolist()
    assert not {first[0], model.config.pad_token_id} & {*second}
    moeq.rebalance(model, min_sample=0)
    choices = (9 + 1 + 3 + 3) * model.config.num_experts_per_tok
    copies = ranks if exchange == "all_to_all" else 1
    for cache in ("dynamic", "static"):
        model.generate(tokens, eos_token_id=first[0], cache_implementation=cache, **options)
        result = moeq.rebalance(model, min_sample=0)
        assert result.loads.sum(dim=1).tolist() == [choices * copies] * 2

    result.save(path)
    assert torch.equal(moeq.rebalance(load(placement=path)).loads, result.loads)


@pytest.mark.parametrize("exchange", ["all_reduce", "all_to_all"])
def test_a_model_counts_no_padding_and_gets_its_loads_back(tiny, tmp_path, exchange):
    run_ranks(2, count_without_padding, tiny(), exchange, tmp_path / "placement.json")
