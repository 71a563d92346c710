"""A checkpoint as the compressed-tensors package reads it, run by transformers in fp32.

The package parses the config, matches the targets, unpacks and fake-quantizes. moeq is not used.
"""

import re

import torch
import transformers
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.format import infer_module_format
from compressed_tensors.quantization import QuantizationConfig
from compressed_tensors.quantization.lifecycle.forward import dequantize, fake_quantize
from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp
from compressed_tensors.utils.match import is_match, match_targets
from helpers import read_config, read_tensors
from tiny_models import experts_of

_LINEAR = torch.nn.Linear(1, 1)
_MIXTRAL = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


def _scheme_of(config, module):
    if is_match(module, _LINEAR, config.ignore or []):
        return None
    schemes = {t: scheme for scheme in config.config_groups.values() for t in scheme.targets}
    names = module, module.replace("block_sparse_moe", "mlp")
    matches = [t for name in names for t in match_targets(name, _LINEAR, schemes)]
    return schemes[min(matches, key="Linear".__eq__)] if matches else None


def _weight(config, scheme, state):
    is_float = {key: key.endswith("scale") and t.is_floating_point() for key, t in state.items()}
    state = {key: t.float() if is_float[key] else t for key, t in state.items()}
    if scheme is None or scheme.weights is None:
        return state["weight"].float()
    if scheme.weights.strategy == "block":
        # The decompressor would guess the block size from the shapes, wrongly for short blocks.
        return dequantize(
            state["weight"], state["weight_scale"], args=scheme.weights, dtype=torch.float32
        )
    form = scheme.format or infer_module_format(torch.nn.Linear, scheme).value
    compressor = BaseCompressor.get_value_from_registry(form)
    return compressor.decompress(state, scheme)["weight"].float()


def _linear(config, module, state):
    scheme = _scheme_of(config, module)
    weight, arguments = _weight(config, scheme, state), scheme and scheme.input_activations
    bias = state["bias"].float() if "bias" in state else None

    def forward(x):
        if arguments:
            # The package wants three dimensions to scale by token, and no short last group.
            columns = x.shape[-1]
            rows = torch.nn.functional.pad(x.reshape(1, -1, columns), (0, -columns % 128))
            if arguments.dynamic:
                scale, zero = compute_dynamic_scales_and_zp(rows, arguments, _LINEAR)
            else:
                scale, zero = state["input_scale"].float(), None
            x = fake_quantize(rows, scale, zero, arguments)[..., :columns].reshape(x.shape)
        return torch.nn.functional.linear(x, weight, bias)

    return forward


def _experts(projections):
    def forward(x, ids, weights):
        y = torch.zeros_like(x)
        for expert, linear in projections.items():
            hidden = torch.nn.functional.silu(linear["gate_proj"](x)) * linear["up_proj"](x)
            y += (weights * (ids == expert)).sum(1, keepdim=True) * linear["down_proj"](hidden)
        return y

    return forward


def _read(folder):
    config = QuantizationConfig.model_validate(read_config(folder)["quantization_config"])
    states = {}
    for name, tensor in read_tensors(folder).items():
        module, _, key = name.rpartition(".")
        states.setdefault(module, {})[key] = tensor
    return config, states


def library_weights(folder):
    """What the codes of each expert's matrices stand for."""
    config, states = _read(folder)
    experts = {module: state for module, state in states.items() if ".experts." in module}
    return {m: _weight(config, _scheme_of(config, m), state) for m, state in experts.items()}


def library_experts(folder):
    """The function that a checkpoint of one layer of experts stands for."""
    config, states = _read(folder)
    projections = {}
    for module, state in states.items():
        *_, expert, name = module.split(".")
        projections.setdefault(int(expert), {})[name] = _linear(config, module, state)
    return _experts(projections)


def library_model(folder, float_folder):
    """The float model of `float_folder`, with every projection replaced by that of `folder`."""
    config, states = _read(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(float_folder, dtype=torch.float32)
    layers = {}
    for module, state in states.items():
        if expert := re.fullmatch(r"model\.layers\.(\d+)\.\w+\.experts\.(\d+)\.(\w+)", module):
            projections = layers.setdefault(int(expert[1]), {}).setdefault(int(expert[2]), {})
            projections[_MIXTRAL.get(expert[3], expert[3])] = _linear(config, module, state)
        elif "_proj" in module:
            model.get_submodule(module).forward = _linear(config, module, state)
    for layer, projections in layers.items():
        experts_of(model, layer).forward = _experts(projections)
    return model.requires_grad_(False)
