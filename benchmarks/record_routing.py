"""Records which experts a trained model chooses, for `moeq bench --model offload`.

python benchmarks/record_routing.py python/moeq/_bench/granite_routing.safetensors
"""

import argparse
from importlib.resources import files

import torch
import transformers
from safetensors.torch import save_file

MODEL, TOKENS = "ibm-granite/granite-3.1-1b-a400m-instruct", 512


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    target = parser.parse_args().target
    text = files("moeq._calibration").joinpath("probe.txt").read_text("utf-8")
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids
    model = transformers.AutoModel.from_pretrained(MODEL, dtype=torch.float32)
    chosen: list[torch.Tensor] = []
    for name, module in model.named_modules():
        if name.endswith(".experts"):
            module.register_forward_pre_hook(lambda _, inputs: chosen.append(inputs[1]))
    with torch.inference_mode():
        model(tokens[:, :TOKENS])
    # By token, layer and choice.
    save_file({"ids": torch.stack(chosen, dim=1).to(torch.uint8)}, target, {"model": MODEL})


if __name__ == "__main__":
    main()
