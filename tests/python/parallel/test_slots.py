"""Experts in slots, with the ranks played in turn by one process."""

import copy
import re
from pathlib import Path

import balancing
import loading
import moeq
import pytest
import torch
from expert_files import HIDDEN, flip_a_bit, random_placement, save_packed_layer
from helpers import SCHEMES, cli, edited, random_inputs, replayable, worst_row
from moeq._bench.workloads import Workload

# Three kinds of expert, of three sizes.
MIXED = ("--ignore", r"re:.*experts\.2\.", "--ignore", r"re:.*experts\.5\.up_proj")


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    return save_packed_layer(tmp_path_factory.mktemp("slots"), 8, growth=2)


def load_rank(folder, rank, ranks, device="cpu", quantization=None, **options):
    parallel = moeq.ExpertParallel(exchange="none", rank=rank, ranks=ranks, **options)
    return moeq.load_experts(folder, 0, device, quantization, parallel=parallel)


def load_ranks(folder, ranks, *arguments, **options):
    return [load_rank(folder, rank, ranks, *arguments, **options) for rank in range(ranks)]


def save_with_own_inputs(folder):
    """Every matrix has an activation scale and an order of its inputs that no other expert has."""

    def declare(config):
        group = config["quantization_config"]["config_groups"]["group_0"]
        group["input_activations"].update(strategy="tensor", dynamic=False)
        group["weights"].update(actorder="group")

    def add(tensors):
        for name in [name for name in tensors if name.endswith("weight_shape")]:
            expert, columns = int(name.split(".")[5]), int(tensors[name][1])
            order = torch.randperm(columns, generator=torch.Generator().manual_seed(expert))
            tensors[name.replace("shape", "g_idx")] = order.int() // 128
            tensors[name.replace("weight_shape", "input_scale")] = torch.tensor([expert + 3]) / 448

    flags = ("--format", "compressed-tensors")
    source = save_packed_layer(folder, 8, *flags, hidden=256, size=256, growth=2)
    cli("convert", edited(source, folder / "edited", declare, add), folder / "converted")
    return folder / "converted"


@pytest.fixture(scope="module", params=[*SCHEMES, "mixed", "own inputs"])
def any_layer(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("slots")
    if request.param == "own inputs":
        return save_with_own_inputs(folder)
    flags = MIXED if request.param == "mixed" else ("--scheme", request.param)
    return save_packed_layer(folder, 8, *flags, growth=2)


def test_the_output_never_changes_over_a_hundred_placements(any_layer, device):
    whole = moeq.load_experts(any_layer, device=device)
    ranks = load_ranks(any_layer, 2, device, slots_per_rank=6)
    # With one choice a token, the sum over ranks adds only zeros.
    batches = [random_inputs(n, whole.hidden_size, 8, top_k=1, device=device) for n in (3, 70)]
    expected = torch.cat([whole(*inputs) for inputs in batches])
    loads = torch.cat([ids.flatten() for _, ids, _ in batches]).bincount(minlength=8)
    call = replayable(lambda: torch.cat([ranks[0](*b) + ranks[1](*b) for b in batches]), device)
    for seed in range(100):
        placement = random_placement(seed, 8, 2, 6)
        for rank in ranks:
            moeq.rebalance(rank, placement)
            assert torch.equal(rank.placement, placement)
        assert torch.equal(call(), expected), seed
        assert torch.equal(ranks[1].loads, loads)


@pytest.mark.parametrize("loads", [[1000] + [1] * 7, [0] * 8], ids=["one hot", "all zero"])
def test_each_choice_is_computed_once(any_layer, device, loads):
    placement = moeq.plan_placement([loads], ranks=2, slots_per_rank=6)
    assert all(len(set(own)) == 6 for own in placement[0].tolist())
    ranks = load_ranks(any_layer, 2, device, placement=placement)
    whole = moeq.load_experts(any_layer, device=device)
    x, ids, weights = random_inputs(
        200, whole.hidden_size, 8, top_k=3, dtype=torch.float32, device=device
    )
    assert worst_row(sum(rank(x, ids, weights) for rank in ranks), whole(x, ids, weights)) < 1e-6
    for choice in torch.eye(3, device=device):
        computed = [rank(x, ids, weights * choice).any(dim=1) for rank in ranks]
        assert (computed[0] ^ computed[1]).all()


def test_tokens_are_spread_over_the_copies_in_a_batch_and_between_calls(packed, device):
    ranks = load_ranks(packed, 3, device, placement=[[0, 1, 2, 3], [0, 4, 5, -1], [6, 7, 0, -1]])
    x, ids, _ = random_inputs(300, HIDDEN, 8, top_k=4, device=device)
    ids[:, 0] = 0
    first_only = torch.eye(4, device=device)[0].expand(300, 4)
    for rank in ranks:
        assert rank(x, ids[:1].expand(300, 4), first_only).any(dim=1).sum() == 100
        alone = [rank(x[:1], ids[t : t + 1], first_only[:1]).any() for t in range(300)]
        assert 70 < sum(alone) < 130


def test_other_ranks_and_bad_ids_give_zeros_and_only_real_choices_are_counted(packed, device):
    rank = load_rank(packed, 1, 2, device, placement=[[0, 1, 2, 3], [4, 5, 6, 7]])
    x, _, weights = random_inputs(3, HIDDEN, 8, device=device)
    ids = torch.tensor([[0, 3], [-1, 8], [2**32 + 4, 3]], device=device)
    assert not rank(x, ids, weights).any()
    assert rank(x[:0], ids[:0], weights[:0]).shape == (0, HIDDEN)
    assert rank.loads.tolist() == [1, 0, 0, 2, 0, 0, 0, 0]


def test_a_rebalance_follows_the_loads_and_clears_them(packed, device):
    rank = load_rank(packed, 0, 4, device, slots_per_rank=3)
    x, ids, weights = random_inputs(400, HIDDEN, 8, device=device)
    ids[:, 0] = 7
    rank(x, ids, weights)
    before, result = rank.placement, moeq.rebalance(rank)
    assert torch.equal(result.loads[0], ids.flatten().bincount().cpu())
    assert (result.placement == 7).sum() >= 3 > (before == 7).sum()
    assert result.moved == (result.placement[0] != before).sum()
    assert not rank.loads.any()
    assert moeq.rebalance(rank).moved <= result.moved


@pytest.mark.parametrize("ranks", [1, 3, 5, 11])
def test_any_number_of_ranks_share_one_checkpoint(packed, ranks):
    inputs = random_inputs(40, HIDDEN, 8, top_k=1)
    found = sum(rank(*inputs) for rank in load_ranks(packed, ranks))
    assert torch.equal(found, moeq.load_experts(packed)(*inputs))


def test_quantizing_while_loading_fills_the_same_slots(packed, device):
    stored = load_rank(packed, 1, 2, device)
    online = load_rank(packed.parent / "float", 1, 2, device, "w4afp8")
    assert torch.equal(online.blocks, stored.blocks)
    for rank in (stored, online):
        moeq.rebalance(rank, [[7, 6, 5, 4], [3, 2, 1, 0]])
    assert torch.equal(online.blocks, stored.blocks)


def test_a_rank_of_four_reads_a_quarter(tmp_path, device):
    # Blocks of 2.4 MB, which reach a GPU in two pieces.
    folder = save_packed_layer(tmp_path, 8, "--rounding", "minmax", hidden=2048, size=768)
    whole = moeq.load_experts(folder).blocks.view(8, -1)
    load_rank(folder, 0, 4, device)

    def bytes_read():
        return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])

    before = bytes_read()
    rank = load_rank(folder, 2, 4, device)
    assert 0.25 <= (bytes_read() - before) / whole.numel() < 0.255
    assert torch.equal(rank.blocks.cpu(), whole[rank.placement[2]].flatten())


def test_a_failed_read_leaves_the_old_placement_serving(tmp_path, device):
    folder = save_packed_layer(tmp_path, 8)
    flip_a_bit(folder, [6])
    rank = load_rank(folder, 0, 2, device, placement=[[0, 1, 2, 3], [4, 5, 6, 7]])
    inputs = random_inputs(50, HIDDEN, 8, device=device)
    call = replayable(lambda: rank(*inputs), device)
    before, wanted = call().clone(), [[4, 5, 6, 3], [0, 1, 2, 7]]
    with pytest.raises(moeq.Error, match=r"model\.safetensors.*experts\.6\.packed.*checksum"):
        moeq.rebalance(rank, wanted)
    assert rank.placement[0].tolist() == [0, 1, 2, 3]
    assert torch.equal(call(), before)

    wanted = [[4, 5, 7, 3], [0, 1, 2, 6]]
    moeq.rebalance(rank, wanted)
    assert torch.equal(call(), load_rank(folder, 0, 2, device, placement=wanted)(*inputs))


def test_it_compiles_whole_and_still_counts(packed):
    rank, inputs = load_rank(packed, 0, 2), random_inputs(9, HIDDEN, 8)
    compiled = torch.compile(rank, backend="aot_eager", fullgraph=True)
    for seed in range(2):
        moeq.rebalance(compiled, random_placement(seed, 8, 2, 4))
        assert torch.equal(compiled(*inputs), rank(*inputs))
        assert rank.loads.sum() == 2 * 18


def test_a_copy_moves_by_itself_and_a_state_dict_is_refused(packed):
    with torch.inference_mode():
        rank = load_rank(packed, 0, 2, placement=[[0, 1, 2, 3], [4, 5, 6, 7]])
    inputs, twin = random_inputs(20, HIDDEN, 8), copy.deepcopy(rank)
    before = rank(*inputs)
    moeq.rebalance(rank, [[4, 5, 6, 7], [0, 1, 2, 3]])
    assert torch.equal(twin(*inputs), before)
    assert not torch.equal(rank(*inputs), before)
    with pytest.raises(moeq.Error, match="state dict"):
        twin.load_state_dict(rank.state_dict())


BAD_PLACEMENTS = {
    "no slot with expert 7": [[0, 1, 2, 3], [4, 5, 6, 0]],
    "expert 4 twice on rank 1": [[0, 1, 2, 3], [4, 4, 6, 7]],
    "expert 8 on rank 0": [[0, 1, 2, 8], [4, 5, 6, 7]],
    "expert -2 on rank 0": [[0, 1, 2, -2], [4, 5, 6, 7]],
    "found 4294967299": [[0, 1, 2, 2**32 + 3], [4, 5, 6, 7]],
    r"shape \[4, 2\]": [[0, 1], [2, 3], [4, 5], [6, 7]],
    r"shape \[2, 2, 4\]": [[[0, 1, 2, 3], [4, 5, 6, 7]]] * 2,
    "torch.float32": [[0.0, 1, 2, 3], [4, 5, 6, 7]],
    "expected expert ids": [[0, 1, 2, 3, 4], [5, 6, 7]],
}


@pytest.mark.parametrize("message", BAD_PLACEMENTS)
def test_a_bad_placement_is_refused(packed, message):
    with pytest.raises(moeq.Error, match=message):
        load_rank(packed, 0, 2, placement=BAD_PLACEMENTS[message])
    with pytest.raises(moeq.Error, match=message):
        moeq.rebalance(load_rank(packed, 0, 2), BAD_PLACEMENTS[message])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "found no process group"),
        ({"exchange": "allreduce"}, "exchange: found 'allreduce'"),
        ({"rank": 0, "ranks": 2}, "only with the exchange 'none'"),
        ({"exchange": "none", "ranks": 2}, "rank: found None"),
        ({"exchange": "none", "rank": 2, "ranks": 2}, "rank: found 2"),
        ({"exchange": "none", "rank": 0, "ranks": 2, "slots_per_rank": 3}, "2 ranks of 3 slots"),
        ({"exchange": "none", "rank": 0, "ranks": 2, "slots_per_rank": 0}, "slots_per_rank"),
        ({"exchange": "none", "rank": 0, "ranks": 3, "nodes": 2}, "nodes: found 2"),
    ],
)
def test_bad_options_are_refused(packed, options, message):
    with pytest.raises(moeq.Error, match=message):
        moeq.load_experts(packed, parallel=moeq.ExpertParallel(**options))


def test_only_alike_parallel_layers_can_be_rebalanced(packed):
    with pytest.raises(moeq.Error, match="loaded with `parallel`"):
        moeq.rebalance(moeq.load_experts(packed))
    with pytest.raises(moeq.Error, match="different ranks"):
        moeq.rebalance(torch.nn.ModuleList(load_ranks(packed, 2)))


def test_the_benchmarks_run(tmp_path, device):
    workload, device = Workload.parse("256,128,16,2"), torch.device(device)
    results = loading.run(tmp_path, workload, 2, device)
    assert results["Packed"][1] == pytest.approx(results["Plain read"][1], rel=0.05)
    times = balancing.run(tmp_path / "packed", workload, 64, 4, device)
    assert [len(of_ranks) for of_ranks in times.values()] == [4, 4, 4]


def test_a_float_expert_takes_one_large_room_and_displaces_a_small_one(tiny, tmp_path, device):
    folder = tmp_path / "packed"
    cli("quantize", tiny(hidden=256, size=128), folder, "--ignore", r"re:.*experts\.5\.")
    whole = moeq.load_experts(folder, 0, device)
    large = 3 * 256 * 128 * 2
    small = (len(whole.blocks) - large) // 5
    options = {"exchange": "none", "rank": 0, "ranks": 2, "placement": [[0, 1, 2], [3, 4, 5]]}
    share = moeq.load_experts(folder, 0, device, parallel=moeq.ExpertParallel(**options))
    assert len(share.blocks) == large + 2 * small
    x, _, weights = random_inputs(6, 256, 6, top_k=1, device=device)
    ids = torch.arange(6, device=device)[:, None]
    # Whichever expert has the large room, it stays in its slot in one of these moves.
    for slot in range(3):
        for own in ([5 if i == slot else i for i in range(3)], [0, 1, 2]):
            moeq.rebalance(share, [own, sorted({*range(6)} - {*own})])
            held = torch.where(torch.isin(ids, ids.new_tensor(own)), ids, -1)
            assert torch.equal(share(x, ids, weights), whole(x, held, weights))
