"""Times the expert layer on a CPU with AMX beside that of KTransformers' kt-kernel.

pip install --no-deps kt-kernel gguf
[MOEQ_CPU_KERNELS=avx512] python benchmarks/kt_peer.py [--only moeq]
"""

import argparse
import time
from collections.abc import Iterator
from functools import partial

import torch
from cpu_peers import CPU, check_peer, time_in_turns
from moeq._bench.cell import check
from moeq._bench.experts import CheckedLayer
from moeq._bench.workloads import Batch, Workload

# The peer of each scheme, and how far its rows may be from the unquantized layer's. Its 4 bits have
# one scale for a whole row, and moeq's one for each 128 weights.
PEERS = {"w4afp8": ("AMXInt4_MOE", 0.35), "w8a8": ("AMXInt8_MOE", 0.05)}


class KtExperts:
    def __init__(self, workload: Workload, name: str, most_tokens: int) -> None:
        from kt_kernel import kt_kernel_ext as kt

        threads = kt.WorkerPoolConfig()
        threads.subpool_count, threads.subpool_numa_map = 1, [0]
        # Two more of its threads spin. With one worker for each core, it takes four times as long.
        threads.subpool_thread_count = [max(torch.get_num_threads() - 2, 1)]
        self._pool = kt.CPUInfer(threads)
        gate_up, down = workload.distinct_weights(CPU)
        gate, up, down = map(workload.replicate, (*gate_up.chunk(2, dim=1), down))
        self._on_gpu, ids = (
            torch.zeros(workload.experts, dtype=torch.bool),
            torch.arange(workload.experts),
        )
        config = kt.moe.MOEConfig(
            workload.experts,
            workload.top_k,
            workload.hidden,
            workload.size,
            self._on_gpu.data_ptr(),
        )
        config.pool, config.max_len = self._pool.backend_, most_tokens
        config.gate_proj, config.up_proj, config.down_proj = (
            w.data_ptr() for w in (gate, up, down)
        )
        self._layer = getattr(kt.moe, name)(config)
        self._run(self._layer.load_weights_task(ids.data_ptr()))

    def _run(self, task: object) -> None:
        self._pool.submit(task)
        self._pool.sync()

    def __call__(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        tokens, y = torch.tensor([len(x)], dtype=torch.int32), torch.empty_like(x)
        addresses = (tensor.data_ptr() for tensor in (ids, weights, x, y))
        self._run(self._layer.forward_task(tokens.data_ptr(), ids.shape[1], *addresses, False))
        return y


def time_both(workload: Workload, scheme: str, options: argparse.Namespace) -> Iterator[str]:
    """Not in turns, since the threads of each spin for a while after a call."""
    ours, (name, bound) = CheckedLayer(workload, scheme, CPU), PEERS[scheme]
    theirs = None if options.only else KtExperts(workload, name, max(options.tokens))
    for tokens in options.tokens:
        batch = Batch.random(workload, tokens, "uniform", CPU)
        own = [partial(ours.experts, batch.x, *choice) for choice in batch.choices]
        check(scheme, own[-1](), ours.experts._layout, partial(ours.reference, batch))
        contenders = [own]
        if theirs:
            contenders.append([partial(theirs, batch.x, ids.long(), w) for ids, w in batch.choices])
            check_peer(name, contenders[1][0](), batch, bound)
        times: list[float] = []
        for calls in contenders:
            time.sleep(0.2)
            times += time_in_turns([[*calls]], options.rounds)
        cells = " | ".join(f"{each:.3g}" for each in times)
        yield f"| {workload.name} | `{scheme}` | {tokens} | {cells} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Workload.parse, nargs="+")
    parser.add_argument("--scheme", choices=PEERS, nargs="+", default=PEERS)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 16, 512])
    parser.add_argument("--only", choices=["moeq"])
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    print("| Model | Scheme | Tokens | moeq, ms | kt-kernel |\n|---|---|--:|--:|--:|")
    for workload in options.model or [Workload.parse("qwen3-30b")]:
        for scheme in options.scheme:
            for row in time_both(workload, scheme, options):
                print(row, flush=True)


if __name__ == "__main__":
    main()
