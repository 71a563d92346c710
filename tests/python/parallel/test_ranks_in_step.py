"""Ranks that differ in weights or tokens are refused, and none waits for another for ever."""

import copy

import moeq
import pytest
import torch
import torch.distributed as dist
from expert_files import HIDDEN, save_float_layer, save_packed_layer
from helpers import cli, edited, random_experts, random_inputs, worst_row
from moeq._parallel.digests import add_digest
from processes import outcomes_of_ranks, run_ranks

EXPERTS = 5
OTHER_TOKENS = "rank 1: found the tokens .* expected rank 0's"


def digest_of(*tensors):
    return add_digest(torch.zeros(1, dtype=torch.int64, device=tensors[0].device), tensors).item()


def test_a_digest_sees_every_byte_and_its_place(device):
    data = torch.randint(256, (600_013,), dtype=torch.uint8, device=device)
    found = {digest_of(data), digest_of(data.roll(8)), digest_of(data[None])}
    for index in (0, 7, 300_000, 600_007, 600_012):
        changed = data.clone()
        changed[index] ^= 128
        found.add(digest_of(changed))
    empty = [data.new_empty(0, size) for size in (1, 2)]
    found |= {*map(digest_of, empty), digest_of(*empty), digest_of(*reversed(empty))}
    assert len(found) == 12
    # Neither the address nor the device counts.
    assert digest_of(data[3:]) == digest_of(data[3:].clone()) == digest_of(data[3:].cpu())


def load_each_own(rank, ranks, cases):
    for load, folders, options, message in cases:
        options = {"parallel": moeq.ExpertParallel()} | options[rank]
        if message is None:
            load(folders[rank], **options)
            continue
        with pytest.raises(moeq.Error, match=f"rank 1: found .*{message}.* expected rank 0's"):
            load(folders[rank], **options)


def test_ranks_with_other_weights_are_refused(tiny, tmp_path):
    gate_up, down = random_experts(EXPERTS, HIDDEN, 128)
    floats = [save_float_layer(tmp_path / "old", gate_up, down)]
    down[3] *= 2
    floats.append(save_float_layer(tmp_path / "new", gate_up, down))
    cases = [(moeq.load_experts, floats, [{}, {}], "weights")]
    for form in ("moeq", "compressed-tensors"):
        for folder in floats:
            cli("quantize", folder, f"{folder}-{form}", "--scheme", "w8a8", "--format", form)
        cases.append((moeq.load_experts, [f"{f}-{form}" for f in floats], [{}, {}], "weights"))
    request = {"quantization": "mix_quant", "moe_quant_type": "w4afp8"}
    roundings = [{"quantization": request | {"rounding": name}} for name in ("search", "minmax")]
    cases.append((moeq.load_experts, floats[:1] * 2, roundings, "weights"))

    def change_one(tensors):
        tensors["model.layers.1.self_attn.v_proj.weight"][7, 9] += 1

    def change_a_stacked_expert(tensors):
        tensors["model.layers.0.mlp.experts.down_proj"][4] *= 2

    model = tiny(original_names=False)
    for name, changes, message in (
        ("copy", {}, None),
        ("dense", {"tensors": change_one}, "other weights"),
        ("stacked", {"tensors": change_a_stacked_expert}, "weights"),
        ("config", {"config": lambda c: c.update(rms_norm_eps=0.1)}, "config"),
    ):
        other = edited(model, tmp_path / name, **changes)
        cases.append((moeq.load_model, [model, other], [{}, {}], message))
    run_ranks(2, load_each_own, cases)


def call_with_other_tokens(rank, ranks, folder, device):
    experts = moeq.load_experts(folder, device=device, parallel=moeq.ExpertParallel())
    x, ids, weights = inputs = random_inputs(6, HIDDEN, EXPERTS, device=device)
    expected = experts(*inputs)
    compiled = torch.compile(experts, backend="aot_eager", fullgraph=True)
    for call, other in (
        (experts, (-x, ids, weights)),
        (experts, (x, ids, weights / 2)),
        (experts, (x[:4], ids[:4], weights[:4])),
        (compiled, (x, ids.flip(1), weights)),
    ):
        with pytest.raises(moeq.Error, match=OTHER_TOKENS):
            call(*[inputs, other][rank])
        assert torch.equal(call(*inputs), expected)
    assert experts.loads.sum() == 5 * ids.numel()

    for exchange in ("all_reduce", "all_to_all"):
        layer = moeq.load_experts(
            folder, 0, device, parallel=moeq.ExpertParallel(exchange=exchange)
        )
        with pytest.raises(moeq.Error, match="no gradient"):
            torch.func.jvp(lambda x: layer(x, ids, weights), (x,), (x,))  # noqa: B023


def test_a_lone_layer_refuses_other_tokens(tmp_path, device):
    run_ranks(2, call_with_other_tokens, save_packed_layer(tmp_path, EXPERTS), device)


def replay_with_other_tokens(rank, ranks, folder):
    experts = moeq.load_experts(folder, device="cuda", parallel=moeq.ExpertParallel())
    inputs = random_inputs(6, HIDDEN, EXPERTS, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    expected = experts(*inputs)
    torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = experts(*inputs)
    graph.replay()
    assert torch.equal(y, expected)
    (folder / f"served-{rank}").touch()
    inputs[0][5, 100] += rank
    graph.replay()
    y.cpu()
    (folder / "wrong").touch()


@pytest.mark.gpu
def test_with_nccl_the_device_refuses_and_the_host_does_not_wait(tmp_path):
    folder = save_packed_layer(tmp_path, EXPERTS)
    outcomes = outcomes_of_ranks(2, replay_with_other_tokens, folder, transport="nccl")
    assert len([*folder.glob("served-*")]) == 2, outcomes
    assert not (folder / "wrong").exists()
    assert all(code != 0 for code, _ in outcomes)


def run_a_model_apart(rank, ranks, folder):
    model = moeq.load_model(folder, parallel=moeq.ExpertParallel(), dtype=torch.float32)
    tokens = torch.tensor([[8, 50, 3, 21]])
    expected = model(tokens).logits
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    with torch.no_grad():
        assert worst_row(compiled(tokens, use_cache=False).logits, expected) < 1e-5
        with pytest.raises(moeq.Error, match=OTHER_TOKENS):
            compiled(tokens + rank, use_cache=False)
    with pytest.raises(moeq.Error, match=OTHER_TOKENS):
        copy.deepcopy(model)(tokens, attention_mask=torch.tensor([[rank, 1, 1, 1]]))
    x, ids, weights = random_inputs(2, HIDDEN, 6)
    with pytest.raises(moeq.Error, match=OTHER_TOKENS):
        model.model.layers[0].mlp.experts(x + rank, ids, weights)
    with pytest.raises(moeq.Error, match=OTHER_TOKENS):
        model.generate(tokens, min_new_tokens=2, max_new_tokens=1 + rank)
    assert torch.equal(model(tokens).logits, expected)


def test_a_model_refuses_other_inputs_and_an_early_end(tiny):
    run_ranks(2, run_a_model_apart, tiny(num_hidden_layers=1))


def generate_apart(rank, ranks, folder):
    # The third process takes no part, so the default group must not be used.
    group = dist.new_group([0, 1])
    if rank == 2:
        return
    parallel = moeq.ExpertParallel(exchange="all_to_all", process_group=group)
    model = moeq.load_model(folder, parallel=parallel, dtype=torch.float32)
    whole = moeq.load_model(folder, dtype=torch.float32)
    tokens = torch.tensor([[8, 50, 3, 21]])[:, rank:]
    for options in (
        {"max_new_tokens": 2 + 5 * rank},
        {"max_new_tokens": 9 - 7 * rank, "cache_implementation": "static", "synced_gpus": True},
        {"max_new_tokens": 3 + rank, "num_beams": 2 - rank, "output_hidden_states": True},
    ):
        found = model.generate(tokens, return_dict_in_generate=True, **options)
        expected = whole.generate(
            tokens, return_dict_in_generate=True, **options | {"synced_gpus": False}
        )
        assert torch.equal(found.sequences, expected.sequences)
    assert len(found.hidden_states[0]) == 3


def test_ranks_with_their_own_tokens_generate_to_their_own_ends(tiny):
    run_ranks(3, generate_apart, tiny())
