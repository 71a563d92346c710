"""Runs a model on text, while the core records the ranges of its experts' inputs."""

from functools import partial
from pathlib import Path

import torch
from tqdm import tqdm

from moeq import _core, _ops
from moeq._modules import Experts
from moeq._transformers import find_experts, load_model, load_tokenizer

_WINDOW = 512


def _observe(
    calibration: _core.Calibration, layer: int, experts: Experts, *inputs: torch.Tensor
) -> torch.Tensor:
    y = inputs[0].new_empty(inputs[0].shape)
    arrays = map(_ops.export, (*inputs, y, experts.blocks))
    calibration.observe(layer, _ops.layer_of(experts._layout), *arrays)
    return y


def _read_text(path: Path) -> str:
    data = path.read_bytes()
    try:
        text = data.decode("utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise _core.Error(
            f"{path}: found a bad byte at {error.start}, expected UTF-8 text"
        ) from None
    return text.replace("\r\n", "\n")


@torch.inference_mode()
def calibrate(folder: Path, text_file: Path, max_tokens: int) -> _core.Calibration:
    """Takes windows from all over the file. The model is quantized, so that it fits in memory."""
    text = _read_text(text_file)
    tokens = load_tokenizer(folder)(text, return_tensors="pt", verbose=False)["input_ids"][0]
    if not text.strip() or not len(tokens):
        raise _core.Error(f"{text_file}: found no text, expected some to calibrate on")

    model = load_model(folder, quantization="w4afp8", dtype=torch.float32)
    calibration = _core.Calibration()
    for layer, name in find_experts(model).items():
        experts = model.get_submodule(name)
        experts.forward = partial(_observe, calibration, layer, experts)

    length = min(_WINDOW, model.config.max_position_embeddings, max_tokens)
    windows = tokens.split(length)
    count = min(len(windows), max_tokens // length)
    for index in tqdm(range(count), "Calibrating", leave=False, disable=None):
        model.base_model(windows[index * len(windows) // count][None], use_cache=False)
    return calibration
