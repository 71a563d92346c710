"""vLLM's own EPLB code on moeq's layer. Its server refuses EPLB on a CPU, so there is none."""

import random

import moeq
import pytest
import torch
from comparison import quantized

RANKS, EXPERTS, SLOTS, PLACEMENTS = 2, 6, 8, 100


def build_layer(rank, folder, store):
    import vllm.v1.worker.cpu.shm  # noqa: F401 - It replaces CUDA's calls.
    from vllm.config import set_current_vllm_config
    from vllm.distributed import init_distributed_environment, initialize_model_parallel
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.models.qwen3_moe import Qwen3MoeSparseMoeBlock

    config = EngineArgs(
        model=str(folder),
        dtype="float32",
        enforce_eager=True,
        tensor_parallel_size=RANKS,
        enable_expert_parallel=True,
    ).create_engine_config()
    config.parallel_config.enable_eplb = True
    config.parallel_config.eplb_config.num_redundant_experts = SLOTS - EXPERTS
    with set_current_vllm_config(config):
        init_distributed_environment(RANKS, rank, f"file://{store}", rank, "gloo")
        initialize_model_parallel(RANKS)
        layer = Qwen3MoeSparseMoeBlock(config, "model.layers.1.mlp").experts.routed_experts
        layer.quant_method.process_weights_after_loading(layer)
    return layer


def move_experts(rank, folder, store):
    layer = build_layer(rank, folder, store)

    from vllm.distributed import get_ep_group
    from vllm.distributed.eplb.eplb_communicator import TorchDistGlooStagedEplbCommunicator
    from vllm.distributed.eplb.eplb_state import EplbState
    from vllm.distributed.eplb.rebalance_execute import rearrange_expert_weights_inplace

    group, weights = get_ep_group().cpu_group, [*layer.get_expert_weights()]
    buffers = [*map(torch.empty_like, weights)]
    communicator = TorchDistGlooStagedEplbCommunicator(group)

    torch.manual_seed(0)
    generator = random.Random(0)
    x, routing = torch.randn(SLOTS, 256), torch.rand(SLOTS, 1)
    slots = torch.arange(SLOTS, dtype=torch.int32)[:, None]  # A token for each.
    whole = moeq.load_experts(folder, layer=1)
    old = EplbState.build_initial_global_physical_to_logical_map(EXPERTS, SLOTS - EXPERTS)
    for _ in range(1 + PLACEMENTS):
        y = layer.forward_modular(x, routing, slots)
        torch.distributed.all_reduce(y, group=group)
        assert torch.equal(y, whole(x, torch.tensor(old)[:, None], routing))

        new = [*range(EXPERTS), *generator.choices(range(EXPERTS), k=SLOTS - EXPERTS)]
        generator.shuffle(new)
        placements = torch.tensor([old]), torch.tensor([new])
        rearrange_expert_weights_inplace(*placements, [weights], buffers, group, communicator)
        old = new


@pytest.mark.parametrize("flags", [(), ("--ignore", r"re:.*experts\.2\.")], ids=["alike", "mixed"])
def test_outputs_are_unchanged_by_100_placements(tiny, tmp_path, flags):
    folder = quantized(tiny("qwen3_moe"), *flags)
    torch.multiprocessing.spawn(move_experts, (folder, tmp_path / "store"), nprocs=RANKS)
