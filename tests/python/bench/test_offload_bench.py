import moeq
import pytest
import torch
from helpers import assert_refused, run_cli
from moeq._bench import offload, table
from moeq._bench.routings import Routing
from moeq._bench.workloads import Workload
from moeq._torch.devices import check_device

SMALL = Workload("small", hidden=128, size=64, experts=32, top_k=8)


@pytest.fixture
def stack(device, monkeypatch):
    monkeypatch.setattr(offload, "_WARM_STEPS", 8)
    monkeypatch.setattr(offload, "_TIMED_STEPS", 4)
    return offload.Stack(SMALL, "w4afp8", 3, check_device(device))


def test_every_mode_is_timed_beside_its_bound(stack):
    cells = [*offload.offload_cells(stack, ["granite"], 256)]
    assert [cell.mode for cell in cells] == ["fetch", "assist", "fixed"] * 2 + ["fetch"] * 2
    assert all(cell.bound_milliseconds > 0 and 0 <= cell.hit_rate < 1 for cell in cells)
    assert cells[3].hit_rate > cells[0].hit_rate
    assert len(table.offload_header("w4afp8", stack).splitlines()[1]) == len(
        table.offload_row(cells[0])
    )


def test_a_wrong_layer_is_noticed(stack):
    stack._host.blocks(2).copy_(stack._host.blocks(1))
    with pytest.raises(moeq.Error, match="from the resident layer's"):
        next(stack.decoding_cells("uniform", [0.5]))


def test_the_bound_counts_what_an_lru_cache_misses():
    routing = Routing("", [0], torch.tensor([0, 1, 0, 2, 0, 1]).view(6, 1, 1))
    assert [routing.lru_misses(rooms, 2) for rooms in (1, 2, 3)] == [4 / 4, 2 / 4, 1 / 4]


def test_it_needs_a_gpu():
    assert_refused(run_cli("bench", "--model", "offload", "--device", "cpu"), "expected a GPU")
