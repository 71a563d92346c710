"""Writes tests/data/llm-compressor anew. It needs `pip install llmcompressor`; the tests do not."""

import shutil
import tempfile
from pathlib import Path

import torch
import transformers
from compressed_tensors.quantization import preset_name_to_scheme
from helpers import random_inputs
from library_model import library_model
from llmcompressor import model_free_ptq, oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from safetensors.torch import save_file
from tiny_models import EXPERTS, experts_of, save_tiny_model

TARGET = Path(__file__).resolve().parents[2] / "data" / "llm-compressor"
HIDDEN, SIZE = 160, 96
IGNORE = ["lm_head", r"re:.*\.gate$", r"re:.*\.router(\.layer)?$"]


def group(preset, targets=("Linear",), inputs=None, **weights):
    scheme = preset_name_to_scheme(preset, list(targets))
    for arguments, changes in ((scheme.weights, weights), (scheme.input_activations, inputs)):
        for key, value in (changes or {}).items():
            setattr(arguments, key, value)
    return scheme


STATIC = {"strategy": "tensor", "dynamic": False, "observer": "minmax"}
RECIPES = {
    "ernie4_5_moe-w8a8": [group("W8A8")],
    "deepseek_v3-w4a16-asym-g32": [group("W4A16_ASYM", group_size=32)],
    "glm4_moe-fp8-block": [group("FP8_BLOCK")],
    "olmoe-w8a8-static": [group("W8A8", inputs=STATIC)],
    "granitemoe-w4a8-g16": [group("W4A8", group_size=16)],
    "mixtral-w8a16-and-fp8": [
        group("W8A16", [r"re:.*\.mlp\.experts\..*"], group_size=32, strategy="group"),
        group("FP8"),
    ],
    "mixtral-model-free-fp8": "FP8_DYNAMIC",
}


def compress(source, target, recipe):
    if isinstance(recipe, str):
        model_free_ptq(source, target, recipe, ignore=[*IGNORE, "re:.*embed_tokens"], device="cpu")
        return
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    groups = {f"group_{index}": scheme for index, scheme in enumerate(recipe)}
    samples = [{"input_ids": torch.randint(96, (32,))} for _ in range(8)]
    needs_data = any(s.input_activations and not s.input_activations.dynamic for s in recipe)
    oneshot(
        model=model,
        processor=transformers.ByT5Tokenizer(),
        recipe=QuantizationModifier(config_groups=groups, ignore=IGNORE),
        **{"dataset": torch.utils.data.DataLoader(samples)} if needs_data else {},
    )
    model.save_pretrained(target, save_compressed=True)


def main():
    for name, recipe in RECIPES.items():
        torch.manual_seed(0)
        target = TARGET / name
        shutil.rmtree(target, ignore_errors=True)
        with tempfile.TemporaryDirectory() as source:
            save_tiny_model(
                source, name.split("-")[0], dtype=torch.float16, hidden=HIDDEN, size=SIZE
            )
            compress(source, target, recipe)
            model = library_model(target, source)
        x, ids, weights = random_inputs(16, HIDDEN, EXPERTS, dtype=torch.float16)
        tokens = torch.randint(96, (1, 8))
        expected = {
            "x": x,
            "topk_ids": ids,
            "topk_weights": weights,
            "routed_output": experts_of(model, 1)(x.float(), ids, weights),
            "input_ids": tokens,
            "logits": model(tokens).logits,
        }
        save_file(expected, target / "expected.safetensors")
        for extra in ("generation_config.json", "recipe.yaml"):
            (target / extra).unlink(missing_ok=True)


if __name__ == "__main__":
    main()
