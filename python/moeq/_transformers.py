"""Puts moeq's layers into a transformers model.

transformers builds the model and loads its float tensors. The core reads all that is quantized, so
none of it passes through transformers' converters, which expand or misread it.
"""

import json
import re
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from moeq import _core, _ops
from moeq._modules import Device, Experts, Linear, PackedModule, check_device, is_reference
from moeq._parallel_experts import ParallelExperts, describe_layers
from moeq._ranks import ExpertParallel, Ranks, digest
from moeq._sources import QuantizationRequest, Source, find_checkpoint, parse_quantization

_EXPERTS = re.compile(r"(?:^|\.)layers\.(\d+)\.\w+\.experts$")
_LAYER = re.compile(r"(?:^|\.)layers\.(\d+)\.")

# From load_model to the quantizer. The config cannot carry it, since that is copied as JSON.
_ranks: ContextVar[Ranks | None] = ContextVar("ranks", default=None)


@register_quantization_config("moeq")
class MoeqConfig(QuantizationConfigMixin):
    """The core reads config.json itself. This only carries what load_model was asked for."""

    def __init__(
        self,
        quantization: QuantizationRequest = None,
        backend: str = "auto",
        folder: str | None = None,
        **stored: Any,
    ) -> None:
        self.quant_method = "moeq"
        self.quantization = quantization
        self.backend = backend
        self.folder = folder


def find_experts(model: Any) -> dict[int, str]:
    """The name of each layer's experts module."""
    matches = (_EXPERTS.search(name) for name, _ in model.named_modules())
    return {int(match[1]): match.string for match in matches if match}


def wrong_shape(folder: Path, name: str, found: Any, expected: Any) -> _core.Error:
    return _core.Error(
        f"{folder}: {name}: found the shape {list(found)}, expected {list(expected)}"
    )


@register_quantizer("moeq")
class MoeqQuantizer(HfQuantizer):
    requires_calibration = False
    is_trainable = False
    is_compileable = True

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return False

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: list[str] | None = None, **kwargs: Any
    ) -> None:
        folder = (
            Path(checkpoint_files[0]).parent
            if checkpoint_files
            else self.quantization_config.folder
        )
        if folder is None:
            raise _core.Error("found a state dict, expected a checkpoint folder")
        if getattr(model.config, "distributed_config", None) is not None:
            raise _core.Error("found a distributed_config, expected load_model's `parallel`")
        # All that is left to transformers is float. For a quantized checkpoint it would not convert
        # the tensors that it renames, such as Mixtral's router, to the model's dtype.
        self.pre_quantized = False
        self._folder = Path(folder)
        checkpoint = _core.Model(
            self._folder, parse_quantization(self.quantization_config.quantization)
        )
        inventory = checkpoint.inventory()
        self._sources: dict[str, _core.LayerSource] = {}
        self._replace_experts(model, checkpoint)
        self._replace_linears(model, checkpoint, inventory.linears)
        # With a quantizer at work, transformers 5.17 does not check shapes.
        self._shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}

        ours = [r"\.experts\.", *(rf"{re.escape(name)}\." for name in inventory.linears)]
        known = model._keys_to_ignore_on_load_unexpected or ()
        model._keys_to_ignore_on_load_unexpected = {*known, *ours}

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        for name, tensor in model.state_dict().items():
            if tensor.shape != self._shapes.get(name, tensor.shape):
                raise wrong_shape(self._folder, name, tensor.shape, self._shapes[name])
        while self._sources:
            name, source = self._sources.popitem()
            model.get_submodule(name)._read(source)
        model.requires_grad_(False)

    def _install(
        self, model: Any, name: str, make: Callable[..., PackedModule], source: _core.LayerSource
    ) -> Any:
        module = make(torch.device("meta"), is_reference(self.quantization_config.backend))
        model.set_submodule(name, module)
        self._sources[name] = source
        return module

    def _replace_experts(self, model: Any, checkpoint: _core.Model) -> None:
        found = find_experts(model)
        sources = {layer: checkpoint.experts(layer) for layer in sorted(found)}
        if [*sources] != checkpoint.sparse_layers:
            raise _core.Error(
                f"{self._folder}: found experts in the layers {sorted(found)} of the model, "
                f"expected the checkpoint's {checkpoint.sparse_layers}"
            )
        ranks = _ranks.get()
        if ranks is None:
            for layer, source in sources.items():
                self._install(model, found[layer], partial(Experts, source.layout), source)
            return
        experts = _ops.layer_of(sources[min(sources)].layout).experts
        placements = ranks.first_placements(len(sources), experts)
        for (layer, source), slots in zip(sources.items(), placements, strict=True):
            make = partial(ParallelExperts, layer, source, slots, ranks)
            self._install(model, found[layer], make, source)

    def _replace_linears(
        self, model: Any, checkpoint: _core.Model, stored_names: list[str]
    ) -> None:
        modules = dict(model.named_modules())
        for stored in stored_names:
            # A model without a head drops the prefix, and none has multi-token-prediction layers.
            name = stored.removeprefix("model.") if model.base_model is model else stored
            layer = _LAYER.search(name)
            if int(layer[1]) >= model.config.num_hidden_layers if layer else name not in modules:
                continue
            plain = modules.get(name)
            if not isinstance(plain, torch.nn.Linear):
                raise _core.Error(f"{self._folder}: {stored}: the model has no such linear layer")
            if name == "lm_head" and model.config.tie_word_embeddings:
                raise _core.Error(
                    f"{self._folder}: found a quantized lm_head, expected a float one or "
                    "tie_word_embeddings false"
                )
            source = checkpoint.linear(stored)
            linear = self._install(model, name, partial(Linear, source.layout), source)
            linear.bias = plain.bias
            if (linear.out_features, linear.in_features) != plain.weight.shape:
                raise _core.Error(
                    f"{self._folder}: {stored}: found the shape "
                    f"{[linear.out_features, linear.in_features]}, "
                    f"expected {list(plain.weight.shape)}"
                )


def load_tokenizer(folder: Path) -> Any:
    # Without its files, transformers makes up a tokenizer with an empty vocabulary.
    files = ("tokenizer.json", "tokenizer.model", "vocab.json")
    if not any((folder / name).exists() for name in files):
        raise _core.Error(f"{folder}: found no tokenizer, expected {' or '.join(files)}")
    return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def build_config(checkpoint: _core.Model, quantization: MoeqConfig | None) -> Any:
    """transformers' config, with these quantization settings in place of the checkpoint's."""
    settings = json.loads(checkpoint.config)
    for key in [*settings]:
        # An implementation can be the name of a kernel on the Hub, which transformers would run.
        if key in ("quantization_config", "compression_config") or "_implementation" in key:
            del settings[key]
    if quantization is not None:
        settings["quantization_config"] = quantization.to_dict()
    return transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)


def read_tensor(checkpoint: _core.Model, name: str) -> torch.Tensor:
    dtypes = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
    data, dtype, shape = checkpoint.read_tensor(name)
    return torch.frombuffer(data, dtype=dtypes[dtype]).view(shape)


def _require_same_tokens(
    ranks: Ranks, model: Any, arguments: tuple[Any, ...], named: dict[str, Any]
) -> None:
    """Ranks that sample with different seeds would otherwise add up each other's tokens."""
    inputs = (*arguments[:1], named.get("input_ids"), named.get("inputs_embeds"))
    tokens = next((tensor for tensor in inputs if tensor is not None), None)
    if tokens is None or torch.compiler.is_compiling():
        return
    if tokens.is_cuda and torch.cuda.is_current_stream_capturing():
        return

    def describe() -> str:
        data = tokens.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes()
        return f"the tokens {digest(data)} of {[*tokens.shape]}, for an all_reduce"

    ranks.together(tokens.device, describe, str)


def load_model(
    path: Source,
    device: Device = "cpu",
    quantization: QuantizationRequest = None,
    backend: str = "auto",
    parallel: ExpertParallel | None = None,
    **kwargs: Any,
) -> Any:
    """Loads a transformers model whose experts and quantized linear layers run on moeq's kernels.

    `quantization`, `backend` and `parallel` are as in `load_experts`. Other arguments, such as
    `dtype`, go to `from_pretrained`.
    """
    target = check_device(device)
    load = partial(_load, path, target, quantization, backend, kwargs)
    if parallel is None:
        return load()
    ranks = Ranks(parallel)
    if ranks.exchange == "none":
        raise _core.Error("exchange: found 'none', expected all_reduce or all_to_all for a model")
    token = _ranks.set(ranks)
    try:
        model = ranks.together(target, load, describe_layers)
    finally:
        _ranks.reset(token)
    if ranks.exchange == "all_reduce":
        hook = partial(_require_same_tokens, ranks)
        model.base_model.register_forward_pre_hook(hook, with_kwargs=True)
    return model


def _load(
    path: Source,
    target: torch.device,
    quantization: QuantizationRequest,
    backend: str,
    kwargs: dict[str, Any],
) -> Any:
    is_reference(backend)
    folder = find_checkpoint(path)
    checkpoint = _core.Model(folder, parse_quantization(quantization))
    config = build_config(checkpoint, MoeqConfig(quantization, backend, str(folder)))
    source: Path | None = folder
    if checkpoint.renames_tensors:
        # transformers cannot read Paddle's fused, transposed tensors; the core can.
        names = checkpoint.inventory().tensors
        source, kwargs["state_dict"] = None, {name: read_tensor(checkpoint, name) for name in names}
        if (folder / "generation_config.json").exists():
            kwargs.setdefault(
                "generation_config", transformers.GenerationConfig.from_pretrained(folder)
            )
    # So that a wrong shape is in the report, and gets our message below.
    kwargs["ignore_mismatched_sizes"] = True
    model, report = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].from_pretrained(
        source, config=config, device_map={"": target}, output_loading_info=True, **kwargs
    )
    if report["mismatched_keys"]:
        raise wrong_shape(folder, *min(report["mismatched_keys"]))
    for name in sorted(report["missing_keys"]):
        # ERNIE's routing bias is optional.
        if not name.endswith("moe_statics.e_score_correction_bias"):
            raise _core.Error(f"{folder}: the tensor {name} is missing")
        model.get_parameter(name).zero_()
    return model
