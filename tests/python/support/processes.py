"""Runs a function as several ranks on this machine, joined over loopback."""

import faulthandler
import multiprocessing
import os
import sys
import tempfile
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

# Far below the process group's own timeout, so that a rank which only that would end is a hang.
_SECONDS = 120

# Each rank is forked from a process that has done the slow imports.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["moeq._hf.loading", "transformers.models.qwen3_moe.modeling_qwen3_moe", "pytest"]
)


def _loopback_settings(rank):
    """NCCL wants a GPU for each rank of a host, so each rank is a host of its own."""
    return {
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_NET": "Socket",
        "NCCL_HOSTID": f"rank-{rank}",
        "NCCL_RAS_ENABLE": "0",  # It listens on a fixed port.
    }


def _rank_main(folder, transport, rank, ranks, function, arguments):
    os.environ.update(_loopback_settings(rank))
    faulthandler.dump_traceback_later(_SECONDS - 5, file=sys.__stderr__)  # Shows where it hangs.
    torch.set_num_threads(1)
    torch.manual_seed(0)
    try:
        dist.init_process_group(
            transport, f"file://{folder}/store", timedelta(hours=1), world_size=ranks, rank=rank
        )
        function(rank, ranks, *arguments)
        dist.barrier()
        # NCCL takes a rank that just exits for one that died.
        dist.destroy_process_group()
    except BaseException:
        (folder / str(rank)).write_text(traceback.format_exc())
        os._exit(1)


def outcomes_of_ranks(ranks, function, *arguments, transport="gloo"):
    """The exit code and the traceback of each."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        processes = [
            _context.Process(
                target=_rank_main, args=(folder, transport, rank, ranks, function, arguments)
            )
            for rank in range(ranks)
        ]
        try:
            for process in processes:
                process.start()
            for rank, process in enumerate(processes):
                process.join(_SECONDS)
                assert process.exitcode is not None, f"rank {rank} hangs"
        finally:
            for process in processes:
                if process.is_alive():
                    process.kill()
        logs = [folder / str(rank) for rank in range(ranks)]
        return [
            (process.exitcode, log.read_text() if log.exists() else "")
            for process, log in zip(processes, logs, strict=True)
        ]


def run_ranks(ranks, function, *arguments, transport="gloo"):
    """Calls function(rank, ranks, *arguments) in each, and fails if any does."""
    outcomes = outcomes_of_ranks(ranks, function, *arguments, transport=transport)
    report = "\n".join(f"exit code {code}\n{log}" for code, log in outcomes)
    assert not any(code for code, _ in outcomes), report
