"""Several processes against one. On a GPU they all share it."""

import json
import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import moeq
import pytest
import torch
import torch.distributed as dist
from expert_files import (
    HIDDEN,
    flip_a_bit,
    random_placement,
    save_packed_layer,
)
from helpers import cli, random_inputs, worst_row
from processes import outcomes_of_ranks, run_ranks

EXCHANGES = ["all_reduce", "all_to_all"]
EXPERTS = 7
FLAGS = {
    "w4afp8": (),
    "w8a8": ("--scheme", "w8a8"),
    "w4a16": ("--scheme", "w4a16"),
    "fp8-block": ("--scheme", "fp8-block"),
    "mixed": ("--ignore", r"re:.*experts\.2\.", "--ignore", r"re:.*experts\.5\.up_proj"),
}


on_every_link = pytest.mark.parametrize(
    ("device", "transport"),
    [
        ("cpu", "gloo"),
        pytest.param("cuda", "gloo", marks=pytest.mark.gpu),
        pytest.param("cuda", "nccl", marks=pytest.mark.gpu),
    ],
)


@pytest.fixture(scope="module")
def layers(tmp_path_factory):
    return {
        name: save_packed_layer(tmp_path_factory.mktemp("ranks"), EXPERTS, *flags)
        for name, flags in FLAGS.items()
    }


def load(folder, device="cpu", backend="auto", **options):
    return moeq.load_experts(folder, 0, device, None, backend, moeq.ExpertParallel(**options))


def assert_matches(found, whole, x, ids, weights):
    """Within what rounding each rank's share, and their sums, to the dtype can change."""
    assert (found.shape, found.dtype) == (x.shape, x.dtype)
    choices = torch.eye(ids.shape[1], device=x.device)
    size = sum(whole(x, ids, weights * choice).double().abs() for choice in choices)
    error = (found.double() - whole(x, ids, weights).double()).abs()
    steps = (ids.shape[1] + 1) * torch.finfo(x.dtype).eps
    assert (error <= steps * size).all()


def serve_and_rebalance(rank, ranks, layers, exchange, device):
    torch.manual_seed(rank if exchange == "all_to_all" else 0)
    slots = -(-EXPERTS // ranks) + 1
    for folder in layers.values():
        whole = moeq.load_experts(folder, device=device)
        experts = load(folder, device, exchange=exchange, slots_per_rank=slots)
        for step in range(4):
            # In turn, a rank has no tokens of its own.
            tokens = 37 if exchange == "all_reduce" else 23 * ((rank + step) % ranks)
            dtype = torch.float32 if step % 2 else torch.bfloat16
            x, ids, weights = random_inputs(tokens, HIDDEN, EXPERTS, 3, dtype, device)
            ids[::5, 0], ids[1::5, 1], ids[2::5, 2] = -1, EXPERTS, ids[2::5, 0]
            assert_matches(experts(x, ids, weights), whole, x, ids, weights)
            # Ranks without this expert are idle.
            ids = torch.full_like(ids, step)
            assert_matches(experts(x, ids, weights), whole, x, ids, weights)

            placement = random_placement(step, EXPERTS, ranks, slots) if step % 2 else None
            result = moeq.rebalance(experts, placement, from_file=step == 3, min_sample=0)
            assert result.moved > 0 or placement is None
            assert torch.equal(result.placement[0], experts.placement)
        x, ids, weights = random_inputs(50, HIDDEN, EXPERTS, 3, torch.float32, device)
        assert_matches(experts(x, ids, weights), whole, x, ids, weights)
        assert experts(x[:0], ids[:0], weights[:0]).shape == (0, HIDDEN)
        copies = ranks if exchange == "all_to_all" else 1
        assert moeq.rebalance(experts, min_sample=0).loads.sum() == 150 * copies


@pytest.mark.parametrize("exchange", EXCHANGES)
@pytest.mark.parametrize("ranks", [2, 4])
@on_every_link
def test_ranks_match_one_process_around_rebalances(layers, ranks, exchange, device, transport):
    run_ranks(ranks, serve_and_rebalance, layers, exchange, device, transport=transport)


def replay_around_rebalances(rank, ranks, folder):
    whole, experts = moeq.load_experts(folder, device="cuda"), load(folder, "cuda")
    x, ids, weights = random_inputs(30, HIDDEN, EXPERTS, 3, torch.float32, "cuda")
    experts(x, ids, weights)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = experts(x, ids, weights)
    for step in range(4):
        x.normal_()
        graph.replay()
        assert_matches(y, whole, x, ids, weights)
        placement = random_placement(step, EXPERTS, ranks, 4)
        assert moeq.rebalance(experts, placement, from_file=step % 2).moved > 0


@pytest.mark.gpu
def test_a_graph_with_the_sum_stays_valid_while_experts_move(layers):
    run_ranks(2, replay_around_rebalances, layers["w4afp8"], transport="nccl")


def send_quantized(rank, ranks, layers, device):
    torch.manual_seed(rank)
    for name, folder in layers.items():
        for backend in ("auto", "reference"):
            whole = moeq.load_experts(folder, device=device, backend=backend)
            experts = load(folder, device, backend, exchange="all_to_all")
            for dtype in (torch.bfloat16, torch.float16, torch.float32):
                x, ids, weights = random_inputs(60, HIDDEN, EXPERTS, 1, dtype, device)
                x[3], x[4, 9], x[5, 150], x[6, 7] = 0, float("nan"), float("inf"), -40
                with mock.patch.object(
                    dist, "all_to_all_single", wraps=dist.all_to_all_single
                ) as spy:
                    found = experts(x, ids, weights)
                real = [0, 1, 2, 3, *range(6, 60)]
                assert torch.equal(found[real], whole(x, ids, weights)[real]), (name, dtype)
                assert not found[4:6].isfinite().all(dim=1).any()
                messages = spy.call_args_list[1].args[1]
                if name not in ("w4a16", "mixed"):
                    assert HIDDEN < messages.shape[1] <= HIDDEN + 32
                assert len(messages) == 60


@on_every_link
def test_tokens_travel_quantized_and_lose_nothing(layers, device, transport):
    run_ranks(2, send_quantized, layers, device, transport=transport)


def hold_different_numbers(rank, ranks, folder, exchange, device):
    placement = [[0, 1, 2, 3, 4], [5, -1, -1, -1, -1], [-1] * 5, [-1, 6, -1, 0, -1]]
    experts = load(folder, device, exchange=exchange, placement=placement)
    whole = moeq.load_experts(folder, device=device)
    inputs = random_inputs(30, HIDDEN, EXPERTS, 3, torch.float32, device)
    assert_matches(experts(*inputs), whole, *inputs)
    assert (moeq.rebalance(experts, min_sample=0).placement >= 0).all()
    assert_matches(experts(*inputs), whole, *inputs)


@pytest.mark.parametrize("exchange", EXCHANGES)
@on_every_link
def test_ranks_may_hold_few_experts_or_none(layers, exchange, device, transport):
    run_ranks(4, hold_different_numbers, layers["w4afp8"], exchange, device, transport=transport)


def negate_lazily(rank, ranks, folder):
    torch.manual_seed(0)
    inputs = random_inputs(9, HIDDEN, EXPERTS, 3, torch.float32)
    for exchange in EXCHANGES:
        experts = load(folder, exchange=exchange)
        found = experts(*(torch._neg_view(-tensor) for tensor in inputs))
        assert torch.equal(found, experts(*inputs)), exchange


def test_a_pending_negation_is_applied(layers):
    run_ranks(2, negate_lazily, layers["w4afp8"])


def work_in_pairs(rank, ranks, folder):
    groups = [dist.new_group([0, 2]), dist.new_group([1, 3])]
    torch.manual_seed(rank % 2)
    whole, inputs = moeq.load_experts(folder), random_inputs(9, HIDDEN, EXPERTS, 2, torch.float32)
    for exchange in EXCHANGES:
        experts = load(folder, exchange=exchange, process_group=groups[rank % 2])
        moeq.rebalance(experts, random_placement(rank % 2, EXPERTS, 2, 4))
        assert_matches(experts(*inputs), whole, *inputs)
    with pytest.raises(moeq.Error, match="without this process"):
        load(folder, process_group=groups[1 - rank % 2])


def test_process_groups_are_independent(layers):
    run_ranks(4, work_in_pairs, layers["w4afp8"])


def fail_on_one_rank(rank, ranks, folders, device):
    old, new = [[0, 1, 2, 3], [4, 5, 6, 0]], [[4, 5, 2, 3], [0, 1, 6, 3]]
    experts = load(folders[rank], device, placement=old)
    inputs = random_inputs(30, HIDDEN, EXPERTS, device=device)
    before = experts(*inputs)

    def assert_all_fail(message, *arguments, **options):
        with pytest.raises(moeq.Error, match=message):
            moeq.rebalance(experts, *arguments, **options)
        assert experts.placement.tolist() == old
        assert torch.equal(experts(*inputs), before)

    assert_all_fail(r"experts\.1\.packed.*checksum", new, from_file=True)
    assert_all_fail("rank 1: found a move .* expected rank 0's", [new, old][rank])
    assert_all_fail("twice on rank 0", [new, [[0] * 4] * 2][rank])

    def break_off(received, *arguments, **options):
        received.fill_(255)
        raise moeq.Error("the link is down")

    with mock.patch.object(dist, "all_to_all_single", break_off):
        assert_all_fail("the link is down", new)

    moeq.rebalance(experts, new)
    assert_matches(experts(*inputs), moeq.load_experts(folders[0], device=device), *inputs)
    with pytest.raises(moeq.Error, match=r"experts\.1\.packed.*checksum"):
        load(folders[rank], device, placement=new)


@on_every_link
def test_a_failure_on_one_rank_leaves_all_serving(tmp_path, device, transport):
    folders = []
    for name in "ab":
        torch.manual_seed(0)
        folders.append(save_packed_layer(tmp_path / name, EXPERTS))
    flip_a_bit(folders[1], [1])
    run_ranks(2, fail_on_one_rank, folders, device, transport=transport)


def disagree(rank, ranks, layers):
    folder = layers["w4afp8"]
    with pytest.raises(moeq.Error, match=r"rank 1: found .*w8a8.* expected rank 0's .*w4afp8"):
        load([folder, layers["w8a8"]][rank])
    with pytest.raises(moeq.Error, match="rank 1: found all_to_all"):
        load(folder, exchange=EXCHANGES[rank])
    with pytest.raises(moeq.Error, match="rank 1: found all_reduce"):
        load(folder, placement=random_placement(rank, EXPERTS, 2, 4))
    with pytest.raises(moeq.Error, match="missing: found nothing"):
        load([folder, folder / "missing"][rank])
    experts = load(folder, exchange="all_to_all")
    with pytest.raises(moeq.Error, match=f"rank {1 - rank}: found top {3 - rank} "):
        experts(*random_inputs(4, HIDDEN, EXPERTS, top_k=2 + rank))


def test_ranks_that_disagree_are_refused(layers):
    run_ranks(2, disagree, layers)


def compile_and_refuse_gradients(rank, ranks, folder):
    for exchange in EXCHANGES:
        experts, (x, *routing) = load(folder, exchange=exchange), random_inputs(9, HIDDEN, EXPERTS)
        compiled = torch.compile(experts, backend="aot_eager", fullgraph=exchange == "all_reduce")
        expected = experts(x, *routing)
        assert torch.equal(compiled(x, *routing), expected)
        y = experts(x.requires_grad_(), *routing)
        assert torch.equal(y, expected)
        with pytest.raises(moeq.Error, match="no gradient"):
            y.sum().backward()


def test_both_exchanges_compile_and_have_no_gradient(layers):
    run_ranks(2, compile_and_refuse_gradients, layers["w4afp8"])


def lose_a_rank(rank, ranks, folder, exchange, during, device="cpu"):
    experts = load(folder, device, exchange=exchange)
    inputs = random_inputs(9, HIDDEN, EXPERTS, device=device)
    experts(*inputs)
    dist.barrier()

    def die(*arguments, **options):
        os.kill(os.getpid(), signal.SIGKILL)

    if rank == 2:
        dist.all_to_all_single = die
        if during == "call":
            dist.all_reduce = die
    if during == "call":
        experts(*inputs)
    else:
        moeq.rebalance(experts, experts.placement.roll(1, 0))


@pytest.mark.parametrize(
    ("exchange", "during"),
    [("all_reduce", "call"), ("all_to_all", "call"), ("all_reduce", "rebalance")],
)
def test_a_killed_rank_ends_the_others_with_an_error(layers, exchange, during):
    outcomes = outcomes_of_ranks(4, lose_a_rank, layers["w4afp8"], exchange, during)
    assert outcomes.pop(2)[0] == -signal.SIGKILL
    for code, log in outcomes:
        assert code == 1
        assert "Error" in log
        assert f"_parallel/{'rebalance' if during == 'rebalance' else 'experts'}.py" in log


@pytest.mark.gpu
def test_a_killed_rank_ends_the_others_with_nccl_too(layers):
    arguments = layers["w4afp8"], "all_reduce", "call", "cuda"
    outcomes = outcomes_of_ranks(3, lose_a_rank, *arguments, transport="nccl")
    assert outcomes.pop(2)[0] == -signal.SIGKILL
    # By an exception, or by PyTorch's watchdog.
    assert {code for code, _ in outcomes} <= {1, -signal.SIGABRT}


def run_a_model(rank, ranks, folder, exchange, device):
    torch.manual_seed(rank if exchange == "all_to_all" else 0)
    parallel = moeq.ExpertParallel(exchange=exchange, slots_per_rank=4)
    model = moeq.load_model(folder, device, parallel=parallel, dtype=torch.float32)
    whole = moeq.load_model(folder, device, dtype=torch.float32)
    tokens = torch.randint(3, 96, (2, 9 + (rank if exchange == "all_to_all" else 0)), device=device)

    # Ranks add a token's experts in another order. A GPU rounds the next layer's input to bf16,
    # where that last bit can become a whole step. So each layer is compared on the same input.
    def compare(name, experts, inputs, found):
        expected = whole.get_submodule(name)(*inputs)
        assert (error := worst_row(found, expected)) < 1e-5, (name, error)
        return expected

    layers = {name: each for name, each in model.named_modules() if name.endswith(".experts")}
    hooks = [each.register_forward_hook(partial(compare, name)) for name, each in layers.items()]
    assert len(hooks) == 2
    for step in range(3):
        assert worst_row(model(tokens).logits, whole(tokens).logits) < 1e-5
        placement = torch.stack([random_placement(step + layer, 6, 2, 4) for layer in range(2)])
        result = moeq.rebalance(model, placement if step else None, min_sample=0)
        assert result.placement.shape == (2, 2, 4)
    for hook in hooks:
        hook.remove()

    # With their own tokens, ranks end at different times.
    options = {"max_new_tokens": 4 + (2 * rank if exchange == "all_to_all" else 0)}
    found = model.generate(tokens, do_sample=False, synced_gpus=exchange == "all_to_all", **options)
    assert torch.equal(found, whole.generate(tokens, do_sample=False, **options))
    if exchange == "all_reduce":
        with pytest.raises(moeq.Error, match="rank 1: found the tokens"):
            model(tokens - rank)


@pytest.mark.parametrize("exchange", EXCHANGES)
@on_every_link
def test_a_model_matches_one_process(tiny, tmp_path, exchange, device, transport):
    # Experts in 16 bits: one step of quantized activations would hide any smaller fault.
    cli("quantize", tiny(), tmp_path / "packed", "--ignore", r"re:.*experts\.")
    run_ranks(2, run_a_model, tmp_path / "packed", exchange, device, transport=transport)


def python_on_loopback(*arguments):
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    return result


def torchrun(*arguments):
    command = ["-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    result = python_on_loopback(*command, *loopback, *arguments)
    lines = [line for line in result.stdout.splitlines() if line and "Gloo" not in line]
    return lines, result.stderr


def test_generate_under_torchrun_prints_the_same_text_once(tiny):
    # A random model's logits are so close that rounding the ranks' shares to bf16 can reorder them.
    folder = tiny(dtype=torch.float32, tokenizer=True)
    options = ("--prompt", "5 6 7", "--max-new-tokens", 6, "--device", "cpu")
    arguments = ("generate", folder, "--quantization", "w8a8", *options)
    lines, errors = torchrun("-m", "moeq", *arguments)
    assert lines == cli(*arguments).splitlines()
    assert len(lines[0].split()) == 6
    assert errors.count("on 2 x cpu") == 1
    # Ranks that drew different tokens would be refused.
    assert torchrun("-m", "moeq", *arguments, "--temperature", 9)[0] != lines


def test_the_example_evens_out_the_ranks(tmp_path):
    example = Path(__file__).parents[3] / "examples" / "expert_parallel.py"
    (before, after, summary), _ = torchrun(example, save_packed_layer(tmp_path, 16))
    before, after = (json.loads(line.partition(":")[2]) for line in (before, after))
    assert max(before) > 5 * min(before)
    assert max(after) < 1.2 * min(after)
    assert float(summary.split()[-1]) < 2**-7


SERVE_AND_LEAVE = """
import {before}, sys, weakref
import torch.distributed as dist

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
group = weakref.ref(dist.group.WORLD)
import {after}
model = moeq.load_model(sys.argv[1], "cpu", "w8a8", parallel=moeq.ExpertParallel())
model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=2)
moeq.rebalance(model)
assert group() is not None
dist.destroy_process_group()
assert group() is None, "the group outlives destroy_process_group"
"""


@pytest.mark.parametrize(
    ("before", "after"), [("moeq", "torch"), ("torch", "torch.distributed.nn, moeq")]
)
def test_the_group_can_be_destroyed(tiny, before, after):
    """The threads of one that lives on abort the process now and then, as it exits."""
    python_on_loopback("-c", SERVE_AND_LEAVE.format(before=before, after=after), tiny())
