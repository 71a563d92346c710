"""The ways in which a checkpoint is stored, damaged or odd, tried on each format."""

import json
import re

import moeq
import oracle
import pytest
import torch
from formats import FORMATS, WRITTEN
from helpers import (
    SCHEMES,
    assert_refused,
    cli,
    edited,
    inspect,
    random_inputs,
    read_config,
    read_tensors,
    run_cli,
    worst_row,
)
from library_model import library_weights
from moeq import _core
from moeq._calibration.float_expert import dequantize
from safetensors import safe_open
from safetensors.torch import save_file
from tiny_models import EXPERTS

INDEX = "model.safetensors.index.json"
EXPERT = "model.layers.1.mlp.experts.4"
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
# Those with a module for each projection of each expert, under transformers' names.
MODULAR = [name for name in FORMATS if name != "moeq" and not name.startswith("fastdeploy")]
every_format = pytest.mark.parametrize("form", FORMATS)


def rewritten(source, target, change=None, config=None, shards=1):
    """A copy whose tensors are dealt out over the shards in turn, with their checksums."""
    edited(source, target, config)
    tensors, metadata = {name: t.clone() for name, t in read_tensors(source).items()}, {}
    for path in list(target.glob("model*.safetensors")):
        with safe_open(path, "pt") as file:
            metadata |= file.metadata()
        path.unlink()
    dtypes = {name: t.dtype for name, t in tensors.items()}
    if change:
        change(tensors)
    for name in (name for name, t in tensors.items() if t.dtype != dtypes.get(name)):
        metadata.pop(f"crc32c:{name}", None)  # It is another tensor now.
    files = {name: f"model-{i % shards}.safetensors" for i, name in enumerate(sorted(tensors))}
    for file in set(files.values()):
        own = {name: t for name, t in tensors.items() if files[name] == file}
        sums = {key: v for key, v in metadata.items() if key.removeprefix("crc32c:") in own}
        save_file(own, target / file, sums | {"format": "pt"})
    (target / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return target


def blocks(folder):
    return moeq.load_experts(folder, 1).blocks


def assert_same_model(found, expected):
    assert torch.equal(blocks(found), blocks(expected))
    tokens = torch.arange(3, 9)[None]
    assert torch.equal(*(moeq.load_model(folder)(tokens).logits for folder in (found, expected)))


def assert_every_reader_refuses(folder, *words, experts=True):
    assert_refused(run_cli("inspect", folder), *words)
    for load in [moeq.load_model, blocks][: 1 + experts]:
        with pytest.raises(moeq.Error) as refusal:
            load(folder)
        assert all(word in str(refusal.value) for word in words), refusal.value


def weights_of(folder, expert=4):
    block = _core.Model(folder, None).expert_block(1, expert)
    return [dequantize(matrix, torch.device("cpu")) for matrix in block.matrices]


@every_format
def test_modules_over_two_shards_in_a_hub_cache(in_format, tmp_path, form):
    blobs = rewritten(in_format(form), tmp_path / "blobs", shards=2)
    snapshot = tmp_path / "snapshots" / "main"
    snapshot.mkdir(parents=True)
    for number, path in enumerate(sorted(blobs.iterdir())):
        (snapshot / path.name).symlink_to(f"../../blobs/{path.rename(blobs / str(number)).name}")
    assert_same_model(snapshot, in_format(form))


@every_format
def test_a_config_as_windows_and_python_write_it(in_format, tmp_path, form):
    folder = edited(in_format(form), tmp_path / "odd")
    text = json.dumps(read_config(folder) | {"limit": torch.inf}, indent=2)
    (folder / "config.json").write_text(text, "utf-8-sig", newline="\r\n")
    assert_same_model(folder, in_format(form))


def use_mixtrals_names(tensors):
    for name in [name for name in tensors if ".experts." in name]:
        plain = name.split(".")[6]
        other = ("w1", "w3", "w2")[PROJECTIONS.index(plain)]
        tensors[name.replace(plain, other)] = tensors.pop(name)


def fuse(tensors):
    for kind in [name.rpartition(".")[2] for name in tensors if f"{EXPERT}.up_proj" in name]:
        gate, up, down = (
            torch.stack([tensors.pop(f"{EXPERT[:-1]}{e}.{p}.{kind}") for e in range(EXPERTS)])
            for p in PROJECTIONS
        )
        if kind == "weight_shape":
            gate_up, down = gate[0] * torch.tensor([2, 1]), down[0]
        else:
            gate_up = torch.cat([gate, up], dim=1)
        tensors[f"{EXPERT[:-1]}gate_up_proj.{kind}"] = gate_up
        tensors[f"{EXPERT[:-1]}down_proj.{kind}"] = down


@pytest.mark.parametrize("form", MODULAR)
def test_mixtrals_names_mean_the_same(in_format, tmp_path, form):
    folder = rewritten(in_format(form), tmp_path / "renamed", use_mixtrals_names)
    assert torch.equal(blocks(folder), blocks(in_format(form)))


# TensorRT-LLM's gate and up each have an activation scale, for which a fused module has no place.
@pytest.mark.parametrize("form", [name for name in MODULAR if name != "tensorrt"])
def test_fused_experts_mean_the_same(in_format, tmp_path, form):
    folder = rewritten(in_format(form), tmp_path / "fused", fuse)
    assert torch.equal(blocks(folder), blocks(in_format(form)))
    assert inspect(folder)["layers"] == inspect(in_format(form))["layers"]


@pytest.mark.parametrize("form", [name for name in MODULAR if name != "float"] + ["moeq"])
def test_a_float_expert_and_a_float_projection_run_as_declared(in_format, tmp_path, form, device):
    source = in_format("compressed-tensors" if form == "moeq" else form)
    modules = [f"{EXPERT}.{name}" for name in PROJECTIONS] + [f"{EXPERT[:-1]}1.up_proj"]
    plain = read_tensors(in_format("float"))

    def restore(tensors):
        for name in [name for name in tensors if name.rpartition(".")[0] in modules]:
            del tensors[name]
        tensors.update({f"{module}.weight": plain[f"{module}.weight"] for module in modules})

    def ignore(config):
        config["quantization_config"].get("ignore", []).extend(modules)

    folder = rewritten(source, tmp_path / "mixed", restore, ignore)
    if form == "moeq":
        cli("convert", folder, folder := tmp_path / "packed")
    gate, _, down = weights_of(source, 1)
    expected = [gate, plain[f"{modules[-1]}.weight"].float(), down]
    assert all(map(torch.equal, weights_of(folder, 1), expected))

    x, ids, factors = random_inputs(20, 256, 1, top_k=1, device=device)
    mixed, quantized, unquantized = (
        [moeq.load_experts(path, 1, device)(x, ids + e, factors) for e in (0, 4, 1)]
        for path in (folder, source, in_format("float"))
    )
    assert torch.equal(mixed[0], quantized[0])
    assert torch.equal(mixed[1], unquantized[1])
    # The oracle does not round activations. The bound is the widest in docs/schemes.md.
    exact = oracle.layer([torch.cat(expected[:2])], [down], x.cpu(), ids.cpu(), factors.cpu())
    assert worst_row(mixed[2], exact) < 0.12


@every_format
def test_each_missing_tensor_is_named(in_format, tmp_path, form):
    modules = (r"experts\.4\.(down_proj|packed)", r"1\.self_attn\.o_proj", r"shared_experts\.down")
    for module in modules:
        names = [name for name in read_tensors(in_format(form)) if re.search(module, name)]
        assert names
        for name in names:
            folder = rewritten(in_format(form), tmp_path / name, lambda t, name=name: t.pop(name))
            words = name.removeprefix("ernie").rpartition(".")[0], "missing"
            assert_every_reader_refuses(folder, *words, experts=module == modules[0])


@every_format
@pytest.mark.parametrize(
    "name", ["mlp.experts.4.down_proj.bias", "mlp.experts.4.bias", "self_attn.o_proj.smooth_scale"]
)
def test_a_tensor_that_would_not_be_applied_is_named(in_format, tmp_path, form, name):
    extra = {f"{'ernie' if 'fastdeploy' in form else 'model'}.layers.1.{name}": torch.ones(256)}
    folder = rewritten(in_format(form), tmp_path / "extra", lambda t: t.update(extra))
    assert_every_reader_refuses(folder, name, "not apply", experts="experts" in name)


@every_format
@pytest.mark.parametrize("change", [{"hidden_act": "gelu"}, {"swiglu_limit": 7.0}])
def test_another_activation_is_named(in_format, tmp_path, form, change):
    folder = edited(in_format(form), tmp_path / "other", lambda c: c.update(change))
    assert_every_reader_refuses(folder, "config.json", *change)


@every_format
@pytest.mark.parametrize("cause", ["truncated", "Git LFS"])
def test_a_damaged_shard_is_named(in_format, tmp_path, form, cause):
    shard = rewritten(in_format(form), tmp_path / "bad", shards=2) / "model-1.safetensors"
    pointer = b"version https://git-lfs.github.com/spec/v1\n"
    shard.write_bytes(shard.read_bytes()[:-1] if cause == "truncated" else pointer)
    assert_every_reader_refuses(shard.parent, str(shard), cause)


def test_a_newer_format_version_is_named(in_format, tmp_path):
    change = {"format_version": 3, "a_new_key": True}
    folder = edited(
        in_format("moeq"), tmp_path / "new", lambda c: c["quantization_config"].update(change)
    )
    assert_every_reader_refuses(folder, str(folder / "config.json"), "found 3", "newer moeq")


def use_every_code_and_odd_scales(tensors):
    for name, tensor in tensors.items():
        if ".experts.4." not in name or name.endswith(("input_scale", "weight_shape")):
            continue
        if "scale" in name:
            factors = torch.tensor([-1, 0, 2**-100, 1]).repeat(tensor.numel())
            tensor.view(-1).mul_(factors[len(name) % 4 :][: tensor.numel()])
            continue
        codes = tensor.view(torch.uint8).random_()
        if tensor.dtype == torch.float8_e4m3fn:
            codes[codes % 128 == 127] -= 1


def described_weights(form, folder):
    """Expert 4's gate, up and down, without moeq."""
    tensors = read_tensors(folder)

    def nibbles(pairs):
        return torch.stack([pairs << 4 >> 4, pairs >> 4], dim=-1).flatten(1)

    def scaled(codes, scales):
        rows, columns = (
            size // count for size, count in zip(codes.shape, scales.shape, strict=True)
        )
        return codes.float() * scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)

    if form == "fastdeploy-unpermuted":
        gate_up, down = (
            scaled(nibbles(tensors[f"{m}.quant_weight"].T), tensors[f"{m}.weight_scale"] / 7)
            for m in (f"ernie{EXPERT[5:]}.{name}_proj" for name in ("up_gate", "down"))
        )
        return [*gate_up.chunk(2), down * 128**0.5]
    modules = [f"{EXPERT}.{name}" for name in PROJECTIONS]
    if form in ("native-fp8", "tensorrt"):
        unpack = nibbles if form == "tensorrt" else torch.clone
        return [
            scaled(unpack(tensors[f"{m}.weight"]), tensors[f"{m}.weight_scale_inv"])
            for m in modules
        ]
    return list(map(library_weights(folder).get, modules))


# The packed format gets them by conversion. FastDeploy's permuted one has no code -8.
@pytest.mark.parametrize("form", [*MODULAR[1:], "fastdeploy-unpermuted"])
def test_every_code_and_negative_zero_and_tiny_scales(in_format, tmp_path, form):
    folder = edited(in_format(form), tmp_path / "odd")
    [shard] = folder.glob("*.safetensors")
    tensors = {name: t.clone() for name, t in read_tensors(folder).items()}
    use_every_code_and_odd_scales(tensors)
    save_file(tensors, shard)
    cli("convert", folder, tmp_path / "packed")
    for path in (folder, tmp_path / "packed"):
        expected = described_weights(form, folder)
        torch.testing.assert_close(weights_of(path), expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize(("form", "block"), [("moeq", 128), ("fastdeploy", 256)])
def test_a_hadamard_block_of_512_never_becomes_another(tiny, tmp_path, form, block):
    source, target = tiny("ernie4_5_moe", hidden=128, size=768), tmp_path / "out"
    settings = {"quantization": "mix_quant", "moe_quant_type": "w4afp8", "hadamard_block_size": 512}
    words = "Hadamard block of 512", "divides 768"
    for flags in (["--hadamard", 512], ["--config", json.dumps(settings)]):
        assert_refused(run_cli("quantize", source, target, "--format", form, *flags), *words)
    with pytest.raises(moeq.Error, match=".*".join(words)):
        moeq.load_experts(source, 1, quantization=settings)
    declared = edited(source, tmp_path / "mode1", lambda c: c.update(quantization_config=settings))
    assert_every_reader_refuses(declared, *words)

    cli("quantize", source, target, "--format", form)
    config = json.dumps(read_config(target))
    recorded = rf'("hadamard_block(_size)?": ){block}\b'
    assert re.search(recorded, config)
    cli("verify", target, "--against", source)
    (target / "config.json").write_text(re.sub(recorded, r"\g<1>512", config))
    assert_every_reader_refuses(target, *(words if form == "moeq" else ["of 256, expected 512"]))


def recipes():
    """Every format that is written, with every scheme that it holds."""
    return [
        pytest.param(["--format", form, "--scheme", scheme], id=f"{form}-{scheme}")
        for form in WRITTEN
        for scheme in (SCHEMES[:1] if "fastdeploy" in form else SCHEMES)
    ]


@pytest.fixture(scope="module")
def with_zeros(in_format, tmp_path_factory):
    """Expert 2 and a dense layer are all zeros, and no token reaches expert 4."""

    def change(tensors):
        tensors["model.layers.1.mlp.moe_statics.e_score_correction_bias"][0, 4] = -10
        for name in [name for name in tensors if re.search(r"experts\.2\.|0\.mlp\.up_proj", name)]:
            tensors[name].zero_()

    folder = edited(in_format("float"), tmp_path_factory.mktemp("zeros") / "model", tensors=change)
    (folder / "text.txt").write_text(" ".join(str(i * i % 89) for i in range(128)))
    return folder


@pytest.mark.parametrize("flags", recipes())
def test_zero_weights_and_an_unreached_expert_get_finite_scales(with_zeros, tmp_path, flags):
    can_be_static = flags[-1] in ("w4afp8", "w4a8", "w8a8", "fp8-channel")
    calibration = ["--calibration", with_zeros / "text.txt", *["--static"] * can_be_static]
    plain = ["--rounding", "fastdeploy" if "fastdeploy" in flags[1] else "minmax"]
    for number, more in enumerate([[], plain, calibration]):
        target = tmp_path / str(number)
        result = run_cli("quantize", with_zeros, target, *flags, "--dense", "fp8-block", *more)
        assert result.code == 0, result.err
        assert all(t.float().isfinite().all() for t in read_tensors(target).values())
        assert not any(weights.any() for weights in weights_of(target, 2))
        cli("verify", target, "--against", with_zeros)
    assert "layer 1: fewer than 128 tokens reached the experts 0-5" in result.err


@pytest.mark.parametrize("flags", recipes())
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_a_source_weight_that_is_not_finite_is_named(in_format, tmp_path, flags, value):
    names = [f"{EXPERT}.down_proj.weight"]
    if flags[-1] == "w4afp8":
        others = ("layers.0.self_attn.v_proj", "layers.1.mlp.gate", "norm", "embed_tokens")
        names += [f"model.{module}.weight" for module in others]
    for name in names:
        source = rewritten(
            in_format("float"),
            tmp_path / name,
            lambda t, name=name: t[name].view(-1)[-1].fill_(value),
        )
        for dense in ([], ["--dense", "fp8-block"]):
            result = run_cli("quantize", source, tmp_path / "out", *flags, *dense)
            assert_refused(result, "model-0.safetensors", name, "NaN or Inf")
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted(names)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["compressed-tensors", "--hadamard", 32], "Hadamard block of 32"),
        (["compressed-tensors", "--dense", "w4a16"], "192 inputs"),
        (["fastdeploy", "--scheme", "w8a8"], "expected w4afp8"),
        (["fastdeploy", "--ignore", r"re:.*experts\.5"], "bf16"),
        (["fastdeploy", "--dense", "w8a8"], "fp8-block"),
        (["fastdeploy", "--dense", "fp8-block"], "multiples of 128"),
    ],
)
def test_what_a_format_cannot_hold_is_refused_before_any_work(tiny, tmp_path, flags, words):
    def spoil(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            tensors[name].fill_(torch.nan)

    # Work on any expert would end in another refusal.
    source = tiny("ernie4_5_moe", hidden=256, size=128, intermediate_size=192)
    spoiled = edited(source, tmp_path / "source", tensors=spoil)
    assert_refused(run_cli("quantize", spoiled, tmp_path / "out", "--format", *flags), words)
