"""The checkpoints that are kept of each released version of the packed format."""

import hashlib
from pathlib import Path

import moeq
import torch
from moeq import _core
from moeq._calibration.float_expert import dequantize

RELEASED = Path(__file__).resolve().parents[2] / "data" / "released"
HIDDEN, EXPERTS = 160, 2
TOKENS = torch.tensor([[3, 5, 7, 11, 13, 2, 9, 4]])


def load_kept_experts(folder, **options):
    """Each checkpoint has one layer of experts."""
    (layer,) = _core.Model(folder, None).sparse_layers
    return moeq.load_experts(folder, layer, **options)


def weights_of(folder):
    """For each expert, what the codes and scales of its three matrices stand for."""
    model, cpu = _core.Model(folder, None), torch.device("cpu")
    blocks = [model.expert_block(model.sparse_layers[0], expert) for expert in range(EXPERTS)]
    return [[dequantize(matrix, cpu) for matrix in block.matrices] for block in blocks]


def digest_of_weights(folder):
    """Whatever their layout."""
    digest = hashlib.sha256()
    for matrices in weights_of(folder):
        for matrix in matrices:
            # Adding zero makes -0 and 0 alike.
            digest.update((matrix + 0.0).numpy().tobytes())
    return digest.hexdigest()
