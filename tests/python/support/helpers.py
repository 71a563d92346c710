import contextlib
import io
import json
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
from moeq._cli import main
from safetensors.torch import load_file, save_file

DATA = Path(__file__).resolve().parents[2] / "data"
COMMAND = [sys.executable, "-m", "moeq"]
SCHEMES = ["w4afp8", "w8a8", "w4a16", "w4a16-asym", "w4a8", "fp8-block", "fp8-channel"]


@dataclass
class Result:
    code: int
    out: str
    err: str


def run_cli(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            code = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            code = stop.code
    return Result(code, out.getvalue(), err.getvalue())


def cli(*arguments):
    result = run_cli(*arguments)
    assert result.code == 0, result.err
    return result.out


def inspect(folder):
    return json.loads(cli("inspect", folder, "--json"))


def assert_refused(result, *words):
    assert result.code != 0
    *warnings, refusal = result.err.splitlines()
    assert all(line.startswith("moeq: warning: ") for line in warnings), result.err
    for word in words:
        assert word in refusal


def read_tensors(folder):
    shards = sorted(folder.glob("model*.safetensors"))
    return {name: tensor for shard in shards for name, tensor in load_file(shard).items()}


def read_config(folder):
    return json.loads((folder / "config.json").read_text())


def edited(source, target, config=None, tensors=None):
    """A copy of a checkpoint. The functions change its config or its tensors in place."""
    shutil.copytree(source, target, copy_function=shutil.copyfile)
    target.chmod(0o755)
    if config:
        settings = read_config(target)
        config(settings)
        (target / "config.json").write_text(json.dumps(settings))
    if tensors:
        contents = {name: tensor.clone() for name, tensor in read_tensors(target).items()}
        tensors(contents)
        save_file(contents, target / "model.safetensors", {"format": "pt"})
    return target


def assert_same_tensors(found, expected):
    assert sorted(found) == sorted(expected)
    for name, tensor in expected.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        if tensor.numel():
            assert torch.equal(found[name].view(torch.uint8), tensor.view(torch.uint8)), name


def distance(found, expected):
    found, expected = found.cpu().double(), expected.cpu().double()
    assert found.shape == expected.shape
    return float((found - expected).norm() / expected.norm())


def row_distances(found, expected):
    found, expected = found.cpu().double(), expected.cpu().double()
    assert found.shape == expected.shape
    return (found - expected).norm(dim=-1) / expected.norm(dim=-1)


def worst_row(found, expected):
    return float(row_distances(found, expected).max())


def assert_equal_but_for_ties(found, expected, bound, share):
    """For two fp32 evaluations that sum in different orders and then quantize activations.

    A value on a rounding boundary can fall either way, and with the int8 divisor 127.5 each row's
    largest value is on one. So `share` of the rows must be within `bound`. Each of the others may
    be a few steps off, which scatters its values but does not scale it. In a model, attention
    passes a step on to later tokens.
    """
    rows = row_distances(found, expected)
    found, expected = found.cpu().double(), expected.cpu().double()
    gains = (found * expected).sum(dim=-1) / expected.square().sum(dim=-1)
    close, worst = float((rows < bound).float().mean()), float(rows.max())
    whole, gain_error = distance(found, expected), float((gains - 1).abs().max())
    assert close >= share, f"{close:.0%} of the rows are within {bound}"
    assert worst < 0.025, f"a row is {worst:.2%} off"
    assert whole < 0.01, f"the whole is {whole:.2%} off"
    assert gain_error < 0.008, f"a row is scaled by {gain_error:.2%}"


def random_inputs(tokens, hidden, experts, top_k=2, dtype=torch.bfloat16, device="cpu"):
    logits, ids = torch.randn(tokens, experts).topk(top_k)
    inputs = torch.randn(tokens, hidden).to(dtype), ids, logits.softmax(dim=1)
    return tuple(tensor.to(device) for tensor in inputs)


def random_experts(experts, hidden, size, dtype=torch.bfloat16, device="cpu"):
    gate_up = torch.randn(experts, 2 * size, hidden, dtype=dtype, device=device) * hidden**-0.5
    return gate_up, torch.randn(experts, hidden, size, dtype=dtype, device=device) * size**-0.5


def replayable(function, device):
    """On a GPU, one graph that is captured now."""
    if device == "cpu":
        return function
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return lambda: (graph.replay(), result)[1]
