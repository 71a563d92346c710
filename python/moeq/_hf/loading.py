"""Loads a checkpoint as a transformers model."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from moeq import _core
from moeq._hf.decoding import check_decoding, decode_in_graphs
from moeq._hf.pretrained import (
    blaming,
    build_config,
    building,
    model_class,
    read_generation_config,
    require_buildable,
    require_optional,
    wrong_shape,
)
from moeq._hf.quantizer import Loading, MoeqConfig, current_loading, require_stored_experts
from moeq._hf.routers import adapt_routers
from moeq._hub import Place
from moeq._parallel.model import describe_model, keep_in_step
from moeq._parallel.ranks import ExpertParallel, Ranks
from moeq._sources import (
    QuantizationRequest,
    Source,
    find_checkpoint,
    parse_quantization,
    warn_of_second_rounding,
    whole_model,
)
from moeq._torch.devices import Device, check_device, follow_thread_setting, given_or_default
from moeq._torch.modules import is_reference
from moeq._torch.offload import Offload
from moeq._torch.tensors import read_tensor

# Arguments of from_pretrained that would not reach the experts, and what to do in their place.
_REFUSED = {
    "HTTPS_PROXY in the environment": ("proxies",),
    "the config and all weights to come from `path`": (
        "adapter_kwargs",
        "config",
        "gguf_file",
        "key_mapping",
        "state_dict",
        "use_safetensors",
        "variant",
    ),
    "`quantization`": ("quantization_config",),
    "none, since a missing or misshapen tensor is an error": (
        "ignore_mismatched_sizes",
        "output_loading_info",
    ),
}

# Attributes of a config that from_pretrained takes as arguments of its own.
_NO_SETTINGS = ("dtype", "torch_dtype", "distributed_config", "fusion_config")

_SPREADING = ("balanced", "balanced_low_0", "sequential", "disk")
_EMBEDDINGS = ("embed_tokens.weight", "embeddings.weight", "embedding.weight")


@dataclass
class _Unread:
    """transformers indexes a stored tensor when its turn comes, so the host holds one at a time."""

    checkpoint: _core.Model
    name: str

    def __getitem__(self, index: Any) -> Any:
        return read_tensor(self.checkpoint, self.name)[index]


def load_model(
    path: Source,
    device: Device | None = None,
    quantization: QuantizationRequest = None,
    backend: str = "auto",
    parallel: ExpertParallel | None = None,
    *,
    decoding: str = "eager",
    gpu_memory: str | int | None = None,
    cpu_assist: bool = False,
    fuse_shared_experts: bool = False,
    **kwargs: Any,
) -> Any:
    """Loads a transformers model whose experts and quantized linear layers run on moeq's kernels.

    `quantization`, `backend` and `parallel` are as in `load_experts`. With `decoding="graph"`,
    `generate` replays a CUDA graph for each token, and "compile" adds torch.compile.

    `gpu_memory`, such as "20GiB", bounds the weights on the GPU. Experts that do not fit stay on
    the host, behind a cache, and with `cpu_assist` the CPU computes some of its misses. With
    `fuse_shared_experts`, a shared expert runs as one more of its layer's experts.

    Other arguments, such as `revision`, `device_map`, `dtype` or a setting of the config, are those
    of `from_pretrained`. Without a device, the model is on the CPU.
    """
    target = _one_device(device, kwargs.pop("device_map", None))
    check_decoding(decoding, target, parallel is not None, backend)
    offload = Offload.parse(gpu_memory, cpu_assist)
    is_whole = parallel is None and backend == "auto"
    if not is_whole:
        offload.refuse("`parallel`" if parallel else f"the back end {backend!r}")
    if fuse_shared_experts and parallel is not None:
        raise _core.Error(
            "fuse_shared_experts: found it with `parallel`, expected it on one device"
        )
    load = partial(
        _load,
        path,
        target,
        quantization,
        backend,
        offload if is_whole else None,
        fuse_shared_experts,
        kwargs,
    )
    if parallel is None:
        model = load(None)
        if decoding != "eager":
            decode_in_graphs(model, compiles=decoding == "compile")
        return model
    ranks = Ranks(parallel)
    if ranks.exchange == "none":
        raise _core.Error("exchange: found 'none', expected all_reduce or all_to_all for a model")
    model = ranks.together(target, partial(load, ranks), partial(describe_model, quantization))
    keep_in_step(model)
    return model


def _one_device(device: Device | None, device_map: Any) -> torch.device:
    if device_map == "auto":
        return given_or_default(device)
    named = [device, *(device_map.values() if isinstance(device_map, Mapping) else [device_map])]
    given = [each for each in named if each is not None] or ["cpu"]
    if any(each in _SPREADING for each in given) or len({*map(check_device, given)}) > 1:
        raise _core.Error(
            f"device_map: found {' and '.join(dict.fromkeys(map(str, given)))}, expected one "
            "device or 'auto'; `parallel` spreads the experts over several GPUs"
        )
    return check_device(given[0])


def _take_settings(folder: Path, config: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Moves arguments into the config, as from_pretrained does only for one that it reads."""
    keys = [key for key in kwargs if hasattr(config, key) and key not in _NO_SETTINGS]
    settings = {key: kwargs.pop(key) for key in keys}
    require_stored_experts(folder, config, settings)
    if settings:
        with blaming(" or ".join(settings)):
            config.update(settings)
            require_buildable(config)
    return settings


def _load(
    path: Source,
    target: torch.device,
    quantization: QuantizationRequest,
    backend: str,
    offload: Offload | None,
    fuses: bool,
    kwargs: dict[str, Any],
    ranks: Ranks | None,
) -> Any:
    is_reference(backend)
    place = Place.take_from(kwargs)
    if kwargs.get("use_safetensors"):
        del kwargs["use_safetensors"]
    for expected, names in _REFUSED.items():
        if found := kwargs.keys() & names:
            raise _core.Error(f"{min(found)}: found this argument, expected {expected}")
    folder = find_checkpoint(path, place, whole_model(quantization))
    follow_thread_setting()
    checkpoint = _core.Model(folder, parse_quantization(quantization))
    inventory = checkpoint.inventory()
    warn_of_second_rounding(checkpoint, checkpoint.sparse_layers)
    model = _build(
        Loading(
            folder,
            checkpoint,
            inventory,
            ranks,
            offload=(offload, target) if offload else None,
            fuses_shared_experts=fuses,
        ),
        target,
        kwargs,
        MoeqConfig(quantization, backend),
    )
    if not is_reference(backend):
        adapt_routers(model)
    return model


def build_quietly(loading: Loading, target: torch.device, **kwargs: Any) -> Any:
    """For a command that has a progress bar of its own."""
    logging = transformers.utils.logging
    with building:
        had_bar = logging.is_progress_bar_enabled()
        logging.disable_progress_bar()
        try:
            return _build(loading, target, kwargs, MoeqConfig())
        finally:
            if had_bar:
                logging.enable_progress_bar()


def _build(
    loading: Loading, target: torch.device, kwargs: dict[str, Any], asked: MoeqConfig
) -> Any:
    folder, checkpoint, inventory = loading.folder, loading.checkpoint, loading.inventory
    used = sorted({*inventory.tensors} - {*inventory.unused})
    tensors = {name: _Unread(checkpoint, name) for name in used}
    config = build_config(checkpoint, asked.to_dict())
    settings = _take_settings(folder, config, kwargs)
    if config.dtype is None:
        embeddings = (name for name in used if name.endswith(_EMBEDDINGS))
        config.dtype = read_tensor(checkpoint, next(embeddings, "model.embed_tokens.weight")).dtype
    if kwargs.get("generation_config") is None:
        kwargs["generation_config"] = read_generation_config(folder, checkpoint)
        kwargs["generation_config"].update(**settings)
    if "kernel_config" not in kwargs:
        # Newer transformers would by default download kernels from the Hub, and run them.
        kwargs.setdefault("use_kernels", False)
    # So that a wrong shape is in the report, and gets our message below.
    kwargs["ignore_mismatched_sizes"] = True
    token = current_loading.set(loading._replace(tensors=tensors))
    try:
        with building:
            model, report = model_class(config).from_pretrained(
                None,
                config=config,
                state_dict=tensors,
                device_map={"": target},
                output_loading_info=True,
                **kwargs,
            )
    finally:
        current_loading.reset(token)
    if report["mismatched_keys"]:
        raise wrong_shape(folder, *min(report["mismatched_keys"]))
    for name in sorted(report["missing_keys"]):
        require_optional(folder, name, tensors)
        model.get_parameter(name).zero_()
    # A pipeline finds the tokenizer by it.
    model.name_or_path = model.config.name_or_path = str(folder)
    model.hf_quantizer.read_blocks(model)
    return model
