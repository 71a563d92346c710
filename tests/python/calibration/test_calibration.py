"""`moeq quantize --calibration`: what the experts are given, and how they are rounded for it."""

import json
import re
from contextlib import closing

import moeq
import oracle
import pytest
import torch
import transformers
from all_families import random_model
from helpers import (
    assert_refused,
    assert_same_tensors,
    cli,
    distance,
    edited,
    inspect,
    read_tensors,
    run_cli,
)
from library_model import library_weights
from moeq import _core
from moeq._calibration.calibrate import WINDOW, Calibrator
from moeq._calibration.expert_inputs import MIN_TOKENS, ExpertInputs, Hessians
from moeq._calibration.float_expert import dequantize
from moeq._calibration.streamed import StreamedModel
from moeq._torch.devices import check_device
from moeq._writing import write_checkpoint
from tiny_models import EXPERTS, FAMILIES, experts_of, save_tokenizer, write_text

CPU = torch.device("cpu")
# Two groups each way, which compressed-tensors can hold.
WHOLE_GROUPS = {"hidden": 256, "size": 256, "num_hidden_layers": 1, "num_experts": 2}
EXPERT = "model.layers.0.mlp.experts.1"


def random_tokens(count):
    return torch.randint(96, (count // 64, 64), generator=torch.Generator().manual_seed(count))


@pytest.fixture
def text(tmp_path):
    return write_text(tmp_path / "text.txt", random_tokens(1024))


class GivenInputs:
    """Every matrix has the same correlated inputs of unequal size."""

    def __init__(self, size=256, device=CPU):
        self.device = check_device(device)
        basis = torch.linalg.qr(torch.randn(size, size)).Q
        self.root = basis * torch.logspace(0, -1.5, size) * torch.randn(size, 1).div(3).exp()
        self.hessian = self.root @ self.root.T

    def hessians(self, *_):
        return Hessians(*[self.hessian.to(self.device)] * 2, MIN_TOKENS)


def write(source, target, inputs, file_format="compressed-tensors", **choices):
    quantization = _core.Quantization()
    for name, value in choices.items():
        setattr(quantization, name, value)
    calibration = inputs and _core.Calibration(False)
    writer = _core.CheckpointWriter(source, target, quantization, file_format, None, calibration)
    write_checkpoint(writer, inputs and Calibrator(inputs))
    return target


def gptq(weights, hessian, order, rounded):
    """As in the paper: column by column, with the Cholesky factor of the inverse, in fp64."""
    weights = weights.double()[:, order]
    factor = torch.linalg.cholesky(hessian.double()[order][:, order].inverse(), upper=True)
    for j, column in enumerate(order):
        error = weights[:, j] - rounded(weights[:, j], column)
        weights[:, j:] -= error[:, None] * factor[j, j:] / factor[j, j]
    return weights[:, order.argsort()]


@pytest.mark.parametrize("scheme", ["w4a16", "w8a8", "fp8-channel"])
def test_the_codes_are_those_of_the_published_algorithm(tiny, tmp_path, scheme, device):
    source, inputs = tiny(**WHOLE_GROUPS), GivenInputs(device=device)
    target = write(source, tmp_path / "out", inputs, scheme=scheme)
    energy = inputs.hessian.diagonal()
    order = energy.argsort(descending=True)
    if scheme == "w4a16":
        order = order[(order // 128 != order[0] // 128).int().argsort(stable=True)]
    found, stored, plain = library_weights(target), read_tensors(target), read_tensors(source)
    for module in (f"{EXPERT}.{name}_proj" for name in ("gate", "up", "down")):
        scales = stored[f"{module}.weight_scale"].double()
        scales = scales.repeat_interleave(256 // scales.shape[1], dim=1)

        def rounded(values, column, scales=scales):
            codes, top = values / scales[:, column], 7 if scheme == "w4a16" else 127
            if scheme == "fp8-channel":
                return codes.clamp(-448, 448).to(torch.float8_e4m3fn).double() * scales[:, column]
            return codes.round().clamp(-top - 1, top) * scales[:, column]

        expected = gptq(plain[f"{module}.weight"], inputs.hessian, order, rounded)
        # One tie that falls the other way in fp32 changes the rest of its row.
        assert ((found[module] - expected).abs() < 1e-6).all(dim=1).float().mean() > 0.95


@pytest.mark.parametrize("scheme", ["w4afp8", "w4a16-asym", "w8a8", "fp8-block"])
def test_every_rows_output_error_falls_with_rotation_and_short_groups(
    tiny, tmp_path, scheme, device
):
    source = tiny(**WHOLE_GROUPS | {"hidden": 160, "size": 160})
    inputs = GivenInputs(160, device)

    def errors(name, given):
        target = write(source, tmp_path / name, given, "moeq", scheme=scheme, hadamard_block=32)
        gate, up, down = (
            dequantize(m, CPU) for m in _core.Model(target, None).expert_block(0, 1).matrices
        )
        plain = [read_tensors(source)[f"{EXPERT}.{p}_proj.weight"] for p in ("gate", "up", "down")]
        changes = torch.cat([gate, up, oracle.hadamard(down, 32)]) - torch.cat(plain)
        return (changes @ inputs.root).norm(dim=1)

    ratios = errors("calibrated", inputs) / errors("plain", None)
    assert ratios.max() < 1
    assert ratios.view(3, -1).mean(dim=1).max() < 0.6


@pytest.mark.parametrize("family", FAMILIES)
def test_the_hessians_are_those_of_transformers_tokens_weighted_by_the_router(tiny, text, family):
    source = tiny(family, tokenizer=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    experts, calls = experts_of(model.requires_grad_(False), 1), []
    experts.register_forward_pre_hook(lambda _, arguments: calls.append(arguments))
    model(random_tokens(1024))
    x, ids, weights = calls[0]

    streamed, checkpoint = StreamedModel(source, CPU, as_stored=True), _core.Model(source, None)
    inputs = ExpertInputs(streamed, streamed.windows(text, WINDOW, 1024))
    hessians = {}
    for layer in checkpoint.sparse_layers:
        for expert in range(EXPERTS):
            matrices = [dequantize(m, CPU) for m in checkpoint.expert_block(layer, expert).matrices]
            hessians[expert] = inputs.hessians(layer, expert, matrices, lambda *_: None)
    counts = ids.flatten().bincount(minlength=EXPERTS).tolist()
    assert [found.tokens for found in hessians.values()] == counts

    expert = counts.index(max(counts))
    factors = (weights * (ids == expert)).sum(dim=1, keepdim=True)
    gate, up = (x @ experts.gate_up_proj[expert].T).chunk(2, dim=1)
    hidden = experts.act_fn(gate) * up
    for found, rows in ((hessians[expert].of_input, x), (hessians[expert].of_hidden, hidden)):
        sums = (rows * factors).T @ (rows * factors)
        sums /= sums.diagonal().mean()
        sums += torch.diag((0.25 + len(sums) / counts[expert]) * (sums.diagonal() + 1) / 2)
        assert distance(found, sums) < 1e-4


def divergence(folder, source, text):
    return json.loads(cli("eval", folder, "--against", source, "--text", text, "--json"))["kl"]


def test_calibration_helps_on_other_text_and_a_short_text_does_no_harm(tiny, text, tmp_path):
    source = tiny(tokenizer=True)
    other = write_text(tmp_path / "other.txt", random_tokens(2048))

    def loss(name, *flags):
        cli("quantize", source, tmp_path / name, *flags)
        return divergence(tmp_path / name, source, other)

    plain = loss("plain")
    assert loss("long", "--calibration", text) < 0.85 * plain
    assert loss("short", "--calibration", text, "--calibration-tokens", 16) < 1.05 * plain
    assert inspect(tmp_path / "long")["layers"] == inspect(tmp_path / "plain")["layers"]


def test_an_expert_that_no_token_reaches_borrows_its_layers_and_is_reported(tiny, text, tmp_path):
    def shun_expert_4(tensors):
        tensors["model.layers.1.mlp.moe_statics.e_score_correction_bias"][0, 4] = -10

    source = tiny("ernie4_5_moe", tokenizer=True)
    folder = edited(source, tmp_path / "source", tensors=shun_expert_4)
    flags = ["--scheme", "w8a8", "--format", "compressed-tensors"]
    cli("quantize", folder, tmp_path / "plain", *flags)
    result = run_cli(
        "quantize", folder, tmp_path / "out", *flags, "--calibration", text, "--static"
    )
    # The random router may neglect others too.
    assert re.search(r"layer 1: fewer than 128 tokens reached the experts (\d, )*4[,;]", result.err)

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    calls = []
    experts_of(model, 1).register_forward_pre_hook(lambda _, arguments: calls.append(arguments[0]))
    model.requires_grad_(False)(random_tokens(1024))
    x, module = calls[0], "model.layers.1.mlp.experts.4.up_proj"
    scale = read_tensors(tmp_path / "out")[f"{module}.input_scale"]
    assert float(scale) == pytest.approx(float(x.abs().max()) / 127.5, rel=2**-8)
    weights = read_tensors(folder)[f"{module}.weight"].float()
    calibrated, plain = (
        distance(x @ library_weights(tmp_path / name)[module].T, x @ weights.T)
        for name in ("out", "plain")
    )
    assert calibrated < 0.95 * plain


def test_zero_weights_stay_zero_and_ignored_ones_float(tiny, text, tmp_path):
    def clear_expert_2(tensors):
        for name in filter(lambda name: ".experts.2." in name, tensors):
            tensors[name].zero_()

    source = edited(tiny(tokenizer=True), tmp_path / "source", tensors=clear_expert_2)
    flags = ["--calibration", text, "--static", "--ignore", r"re:.*experts\.(3\.|4\.gate)"]
    cli("quantize", source, tmp_path / "out", *flags)
    report = json.loads(cli("verify", tmp_path / "out", "--against", source, "--json"))
    errors = [(e["gate_proj"] > 0, e["down_proj"] > 0) for e in report["experts"][2:5]]
    assert errors == [(False, False), (False, False), (False, True)]
    x, ids = torch.randn(3, 192), torch.full((3, 1), 2)
    assert not moeq.load_experts(tmp_path / "out")(x, ids, torch.ones(3, 1)).any()


def test_a_text_from_windows_gives_the_same_bytes(tiny, text, tmp_path):
    source, windows = tiny(tokenizer=True, num_hidden_layers=1), tmp_path / "windows.txt"
    windows.write_text(text.read_text().replace(" 7 ", " 7\r\n"), "utf-8-sig", newline="")
    for path in (text, windows):
        cli("quantize", source, tmp_path / path.stem, "--calibration", path)
    assert_same_tensors(read_tensors(tmp_path / "windows"), read_tensors(tmp_path / "text"))


def test_windows_come_from_all_over_a_text_and_have_its_start_token(tmp_path, monkeypatch):
    from moeq._calibration import text

    save_tokenizer(tmp_path, start="95")
    path = write_text(tmp_path / "text.txt", torch.arange(90).repeat_interleave(100))
    expected = [[95] + [first] * 10 for first in (0, 30, 60)]
    assert text.read_windows(tmp_path, path, 11, 40).tolist() == expected
    monkeypatch.setattr(text, "_MAX_CHARACTERS", 8000)
    medians = text.read_windows(tmp_path, path, 11, 40).median(dim=1).values
    assert (medians - torch.tensor([0, 30, 60])).abs().max() < 5


def test_what_cannot_be_calibrated_is_refused_and_leaves_no_checkpoint(tiny, text, tmp_path):
    source = tiny(tokenizer=True)

    def refused(folder, *flags):
        return run_cli("quantize", folder, tmp_path / "out" / "packed", *flags)

    def spoil_a_norm(tensors):
        tensors["model.layers.1.input_layernorm.weight"][0] = torch.inf

    (tmp_path / "blank.txt").write_text(" \n")
    (tmp_path / "wide.txt").write_text("1 2 3", "utf-16")
    assert_refused(refused(source, "--calibration", tmp_path / "blank.txt"), "blank.txt", "no text")
    assert_refused(refused(source, "--calibration", tmp_path / "wide.txt"), "wide.txt", "UTF-8")
    assert_refused(refused(tiny(), "--calibration", text), "no tokenizer")
    assert_refused(refused(source, "--static"), "--static needs --calibration")
    assert_refused(refused(source, "--calibration", text, "--static", "--scheme", "w4a16"), "w4a16")
    assert not list(tmp_path.glob("out/*"))
    spoiled = edited(source, tmp_path / "spoiled", tensors=spoil_a_norm)
    result = refused(spoiled, "--calibration", text)
    assert_refused(result, "NaN or Inf", "layer 1", "What is finished stays in")
    assert [path.name for path in tmp_path.glob("out/*")] == [".packed.moeq-partial"]


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_a_gpu_calibrates_as_the_cpu_does(tmp_path, text, family):
    """The sums differ in their last bits, and one code that tips changes the rest of its row."""
    source = tmp_path / "source"
    random_model(family).save_pretrained(source)
    save_tokenizer(source)

    def weights(name, *flags):
        cli("quantize", source, tmp_path / name, *flags)
        block = _core.Model(tmp_path / name, None).expert_block(1, 0)
        return torch.cat([dequantize(matrix, CPU).flatten() for matrix in block.matrices])

    on_cpu, on_gpu = (weights(d, "--calibration", text, "--device", d) for d in ("cpu", "cuda"))
    assert distance(on_gpu, on_cpu) < distance(weights("plain"), on_cpu) / 3


def test_the_writer_takes_no_expert_that_was_not_rounded(tiny, tmp_path):
    def open_writer():
        request = _core.Quantization(), "moeq", None, _core.Calibration(False)
        return closing(_core.CheckpointWriter(tiny(), tmp_path / "out", *request))

    with open_writer() as writer, pytest.raises(_core.Error, match="found 0 calibrated experts"):
        writer.finish()
    with open_writer() as writer:
        first = writer.next_expert()
        with pytest.raises(_core.Error, match="did not round"):
            writer.next_expert()
    assert (first.layer, first.index, first.is_quantized) == (0, 0, True)
    assert not list(tmp_path.glob("*out*"))
