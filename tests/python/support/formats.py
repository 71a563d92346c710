"""One small model in every format. Those that moeq cannot write are made from descriptions."""

import torch
from helpers import cli, edited

NATIVE = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}


def to_block_fp8(weight, exponents=False):
    rows, columns = weight.shape
    padded = torch.nn.functional.pad(weight.float(), (0, -columns % 128, 0, -rows % 128))
    scale = padded.unflatten(0, (-1, 128)).unflatten(2, (-1, 128)).abs().amax(dim=(1, 3)) / 448
    if exponents:
        scale = scale.log2().ceil().exp2()
    full = scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :columns]
    codes = (weight / full).to(torch.float8_e4m3fn)
    return codes, scale.to(torch.float8_e8m0fnu) if exponents else scale, codes.float() * full


def to_int4(weight):
    groups = weight.float().unflatten(1, (-1, 128))
    scale = groups.abs().amax(dim=2) / 7.6
    codes = (groups / scale[..., None]).round().clamp(-8, 7)
    pairs = codes.flatten(1).to(torch.int8)
    return (
        (pairs[:, ::2] & 15) | (pairs[:, 1::2] << 4),
        scale,
        (codes * scale[..., None]).flatten(1),
    )


def quantize_linears(tensors, quantize):
    """Returns the weights that the new tensors stand for."""
    meant = {}
    for name in [name for name in tensors if "_proj" in name and name.endswith(".weight")]:
        tensors[name], tensors[f"{name}_scale_inv"], meant[name] = quantize(name, tensors[name])
    return meant


def _to_tensorrt(tensors):
    quantize_linears(tensors, lambda name, w: (to_int4 if ".experts." in name else to_block_fp8)(w))
    for name in [name for name in tensors if ".experts." in name and name.endswith(".weight")]:
        tensors[name.replace(".weight", ".input_scale")] = (torch.rand(()) + 1) / 10


# An ERNIE-4.5 of these sizes fits into every format. Its layer 1 has the experts.
MODEL = {"hidden": 256, "size": 128, "intermediate_size": 128, "tokenizer": True}
WRITTEN = ["moeq", "compressed-tensors", "fastdeploy", "fastdeploy-unpermuted"]
_FLAGS = {name: ["--format", name, "--dense", "fp8-block"] for name in WRITTEN} | {
    scheme: ["--format", "compressed-tensors", "--scheme", scheme, "--dense", scheme]
    for scheme in ("w8a8", "w4a16-asym", "fp8-block")
}
_DESCRIBED = {
    "native-fp8": (NATIVE, lambda t: quantize_linears(t, lambda _, w: to_block_fp8(w))),
    "tensorrt": ({"quant_method": "w4afp8"}, _to_tensorrt),
}
FORMATS = ["float", *_FLAGS, *_DESCRIBED]


def save_in_format(source, target, name):
    """A scheme's name stands for compressed-tensors with that scheme."""
    if name in _FLAGS:
        cli("quantize", source, target, *_FLAGS[name])
        return target
    if name == "float":
        return source
    settings, quantize = _DESCRIBED[name]
    return edited(source, target, lambda c: c.update(quantization_config=settings), quantize)
