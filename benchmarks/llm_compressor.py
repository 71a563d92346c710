"""Quantizes a model's routed experts with LLM Compressor, for accuracy.py."""

from pathlib import Path
from typing import Any

import torch
import transformers
from compressed_tensors.quantization import preset_name_to_scheme
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier

_EXPERTS = [r"re:.*\.experts\.\d+\.\w+$"]


def compress(source: Path, target: Path, preset: str, windows: torch.Tensor | None) -> None:
    """Round-to-nearest as it comes, or with windows GPTQ, with its search for the scales."""
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    if windows is None:
        recipe = QuantizationModifier(targets=_EXPERTS, scheme=preset)
        oneshot(model=model, processor=tokenizer, recipe=recipe)
    else:
        # Neither batch size changes the method. Both save time on a CPU.
        samples: Any = [{"input_ids": window} for window in windows]
        scheme = preset_name_to_scheme(preset, _EXPERTS)
        scheme.weights.observer = "memoryless_mse"
        oneshot(
            model=model,
            processor=tokenizer,
            recipe=GPTQModifier(config_groups={"experts": scheme}, batched_quantization=4),
            dataset=torch.utils.data.DataLoader(samples, batch_size=4),
        )
    model.save_pretrained(target, save_compressed=True)
    tokenizer.save_pretrained(target)
