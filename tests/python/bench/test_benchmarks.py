"""The inputs of the benchmarks, and the parts of benchmarks/ that need no GPU."""

import math
import os
import time
from contextlib import closing

import moeq
import plot_choices
import pytest
import torch
import whole_model
from humming_formats import FORMATS
from isolation import Child, JobError
from moeq._bench.experts import CheckedLayer, QuantizedLayer
from moeq._bench.shuffling import shuffle_rows
from moeq._bench.timing import Roofline
from moeq._bench.workloads import TARGET_MODELS, TARGET_TOKENS, Batch, Workload
from moeq._torch import ops
from moeq._torch.modules import Experts
from peer_report import HUMMING, MOEQ, PYTORCH, comparisons, recorded_times, report
from plot import draw

CPU = torch.device("cpu")


def test_a_batch_is_the_same_for_every_contender():
    workload = Workload.parse("64,64,32,4")
    first, second = (Batch.random(workload, 5, "uniform", CPU) for _ in range(2))
    torch.testing.assert_close((first.x, first.choices), (second.x, second.choices), rtol=0, atol=0)
    assert len({str(ids) for ids, _ in first.choices}) == 16


def test_zipf_routing_follows_zipfs_law():
    ids, _ = Batch.random(Workload.parse("8,8,16,1"), 40_000, "zipf", CPU).choices[0]
    shares = ids.flatten().bincount().sort(descending=True).values / len(ids)
    law = 1 / torch.arange(1, 17)
    torch.testing.assert_close(shares, law / law.sum(), rtol=0.1, atol=0)
    ids, _ = Batch.random(Workload.parse("8,8,16,6"), 100, "zipf", CPU).choices[0]
    assert all(len(row.unique()) == 6 for row in ids)


@pytest.mark.parametrize("scheme", ["w4afp8", "w4a16-asym", "w8a8", "fp8-block"])
def test_each_expert_is_its_own_order_of_the_same_bytes(scheme):
    workload = Workload.parse("520,264,7,2")
    blocks, copies = (
        kind(workload, scheme, CPU).experts.blocks for kind in (CheckedLayer, QuantizedLayer)
    )
    assert blocks.untyped_storage().nbytes() == len(blocks)
    for block, copy in zip(blocks.view(7, -1), copies.view(7, -1), strict=True):
        assert torch.equal(block.bincount(), copy.bincount())
    # Gate and up are the first two thirds of a block, and down the last.
    for part in (blocks.view(7, -1)[:, : len(blocks) // 14], blocks.view(7, -1)[:, -40_000:]):
        assert len({row.numpy().tobytes() for row in part}) == 7


def test_shuffling_keeps_the_outputs_of_a_block_of_scales_together():
    experts = QuantizedLayer(Workload.parse("704,352,16,2"), "fp8-block", CPU).experts
    blocks = experts.blocks.view(16, -1)
    firsts = [
        blocks[:, start : start + count * size : size]
        for start, count, size in ops.layer_of(experts._layout).whole_tile_rows
    ]
    for first in firsts:
        first.copy_(torch.arange(11))
    shuffle_rows(blocks, experts._layout)
    # A tile has 32 outputs of gate and up, or 64 of down.
    for orders, tiles_in_block in zip(firsts, (4, 2), strict=True):
        assert len(orders.unique(dim=0)) > 8
        for order in orders.tolist():
            assert sorted(order) == list(range(11))
            for start in range(0, 11, tiles_in_block):
                run = order[start : start + tiles_in_block]
                assert len({tile // tiles_in_block for tile in run}) == 1


@pytest.mark.parametrize("model", ["512,256,12,2", "64,32,12,2"])
@pytest.mark.parametrize("shift", [3, 6])
@pytest.mark.parametrize("scheme", ["w8a8", "w8a8+w4a8"])
def test_an_id_that_is_off_fails_the_check(monkeypatch, model, shift, scheme):
    workload = Workload.parse(model)
    layer, batch = CheckedLayer(workload, scheme, CPU), Batch.random(workload, 20, "uniform", CPU)
    roofline = Roofline(1.0)
    assert layer.measure(batch, roofline, stages=False).distance < 0.025
    forward = Experts.forward
    monkeypatch.setattr(
        Experts, "forward", lambda self, x, ids, w: forward(self, x, (ids + shift) % 12, w)
    )
    with pytest.raises(moeq.Error, match="from the reference"):
        layer.measure(batch, roofline, stages=False)


@pytest.mark.parametrize(
    ("scheme", "bound"), [("w4afp8", 0.12), ("w4a16", 0.12), ("w8a8", 0.01), ("fp8-block", 0.03)]
)
def test_the_peers_operands_approximate_their_floats(scheme, bound):
    matrix = torch.randn(256, 384)
    for quantize in (FORMATS[scheme].quantize_weight, FORMATS[scheme].quantize_input):
        assert (quantize(matrix).values() - matrix).norm() < bound * matrix.norm()


def test_a_mixed_layer_has_a_sixteenth_of_its_experts_in_the_second_scheme():
    def layer_bytes(experts, scheme):
        return len(CheckedLayer(Workload.parse(f"64,32,{experts},2"), scheme, CPU).experts.blocks)

    assert layer_bytes(32, "w4afp8+w8a8") == layer_bytes(30, "w4afp8") + layer_bytes(2, "w8a8")
    with pytest.raises(moeq.Error, match="two different schemes"):
        layer_bytes(32, "w8a8+w8a8")


def test_the_peers_4_bit_weights_use_all_codes_low_bits_first():
    weight = FORMATS["w4afp8"].quantize_weight(torch.randn(8, 256))
    words = FORMATS["w4afp8"].pack(weight)
    codes = ((words[..., None] >> torch.arange(0, 32, 4)) & 15).flatten(1) - 8
    assert torch.equal(codes, weight.codes.long())
    assert len(codes.unique()) == 16


def results_at(ratio):
    """moeq at that ratio to the best recorded peer, beside a Humming that is slower than it."""
    cells = []
    for model in TARGET_MODELS:
        for tokens in TARGET_TOKENS:
            best = min(recorded_times("w4afp8", model, tokens).values())
            times = [(MOEQ, best / ratio), (HUMMING, 2 * best), (PYTORCH, best / 2)]
            runs = [{"contender": name, "mode": "", "microseconds": t} for name, t in times]
            cell = {"scheme": "w4afp8", "model": model, "tokens": tokens, "runs": runs}
            cells.append(cell | {"floor_microseconds": best / 2})
    return {"machine": "NVIDIA H200", "cells": cells, "skipped": []}


def test_the_best_peer_is_the_fastest_mode_or_record():
    results = results_at(1.36)
    assert "1.36x the best peer over 15 cells" in report(results)
    assert "no cell below 0.85x: met" in report(results)
    assert "no cell below 1.00x: missed" in report(results)

    results["cells"][0]["runs"] += [
        {"contender": HUMMING, "mode": "indexed", "microseconds": 47.6 / 2},
        {"contender": HUMMING, "mode": "contiguous", "failure": "it did not compile"},
    ]
    assert comparisons(results, "w4afp8")[0].ratio == pytest.approx(0.68)
    assert "no cell below 0.85x: missed" in report(results)
    assert "qwen3-30b, 1 tokens, Humming contiguous: it did not compile" in report(results)


def test_another_card_is_held_against_the_same_run_alone():
    text = report(results_at(1.36) | {"machine": "NVIDIA H100"})
    assert "2.72x the best peer over 15 cells" in text
    assert "FastDeploy" not in text
    assert "The target" not in text


def test_a_missing_cell_prevents_a_verdict():
    results = results_at(2)
    del results["cells"][-1]["runs"][0]
    assert "No verdict" in report(results)


def test_the_plot_has_a_panel_for_each_model():
    panels = draw(results_at(1.6), "w4afp8").axes
    assert [panel.get_title() for panel in panels] == [*TARGET_MODELS]
    assert list(panels[0].lines[0].get_ydata()) == pytest.approx([0.8] * 5)
    with pytest.raises(ValueError, match="found no times of w8a8"):
        draw(results_at(1), "w8a8")


def test_the_guides_plot_has_each_choice_by_its_bits_and_its_time():
    page = (
        "| If you want | Use | Bits | Time | KL |\n|---|---|--:|--:|--:|\n"
        "| Speed | `--scheme a` | 4.125 | 1.00x | 0.06 |\n"
        "| No loss | `--scheme b` | 8 | 1.6x | 0.004 |\n\n| Another | table |\n"
    )
    panels = plot_choices.draw(plot_choices.read_choices(page)).axes
    points = [[line.get_xydata().tolist() for line in panel.lines] for panel in panels]
    assert points == [[[[4.125, 0.06]], [[8, 0.004]]], [[[1, 0.06]], [[1.6, 0.004]]]]
    assert [line.get_label() for line in panels[0].lines] == ["--scheme a", "--scheme b"]


def test_jobs_go_on_after_one_fails_or_ends_its_process():
    with closing(Child(120)) as child:
        first = child.run(os.getpid)
        with pytest.raises(JobError, match="ValueError"):
            child.run(math.sqrt, -1)
        assert child.run(os.getpid) == first
        with pytest.raises(JobError, match="ended with status 3"):
            child.run(os._exit, 3)
        assert child.run(os.getpid) != first


def test_a_job_that_hangs_is_given_up():
    with closing(Child(0.1)) as child, pytest.raises(JobError, match="no result after"):
        child.run(time.sleep, 1000)


def test_the_whole_model_runs_every_task_on_both_sides(device):
    results = whole_model.compare(torch.device(device), tiny=True, batch_sizes=[2])
    assert [run["experts"] for run in results["runs"] if "failure" not in run] == [
        *["bf16"] * 3,
        *["moeq"] * 4,
    ]
    assert results["weight_bytes"]["moeq"] < results["weight_bytes"]["bf16"] / 2
    assert "Failed" not in whole_model.report(results)
