"""Times `moeq quantize --calibration` for one layer of Qwen3-30B-A3B's size, with random weights.

python benchmarks/calibrating.py WORK_FOLDER [--device cuda] [--tokens 262144]
"""

import argparse
import tempfile
import time
from pathlib import Path

import moeq
import tokenizers
import torch
import transformers

VOCABULARY = 8192


def write_source(folder: Path, tokens: int, device: str) -> None:
    config = transformers.Qwen3MoeConfig(num_hidden_layers=1, vocab_size=VOCABULARY, head_dim=128)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # Otherwise attention makes all tokens alike, and a few experts get them.
    model.get_input_embeddings().weight.data.normal_()
    model.save_pretrained(folder / "source")
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({str(i): i for i in range(VOCABULARY)}, "0")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder / "source")
    lines = torch.randint(VOCABULARY, (tokens // 8, 16)).tolist()
    (folder / "text.txt").write_text("\n".join(" ".join(map(str, line)) for line in lines))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tokens", type=int, default=128 * 2048)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.work) as name:
        work = Path(name)
        write_source(work, options.tokens, options.device)
        start = time.perf_counter()
        moeq.quantize(
            work / "source",
            work / "calibrated",
            calibration=work / "text.txt",
            calibration_tokens=options.tokens,
            device=options.device,
        )
        print(f"{options.tokens:,} tokens on {options.device}: {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    main()
