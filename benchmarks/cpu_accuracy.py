"""Measures the CPU table of docs/accuracy.md: a trained model on the fast kernels.

The text, the work folder and all else are those of accuracy.py, whose rows it can stand beside.
"""

import argparse
from pathlib import Path

import moeq
import torch
from accuracy import BLOCK, CPU, Row, Study
from moeq._calibration.declared import Call
from moeq._calibration.evaluate import summarize
from moeq._calibration.streamed import StreamedModel

ROWS = [Row("moeq", "w4afp8", BLOCK), Row("moeq", "w4a16")]
# Of the tokens that are also computed as declared. Each window's first, with its outliers, is one.
STRIDE = 8


class WithFastExperts(StreamedModel):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder, CPU, as_stored=False)
        self.distances: list[torch.Tensor] = []

    def experts(self, call: Call) -> torch.Tensor:
        inputs = call.x, call.ids, call.weights
        y: torch.Tensor = moeq.load_experts(self.folder, call.layer)(*inputs)
        declared = super().experts(Call(call.layer, *(t[::STRIDE] for t in inputs)))
        self.distances.append((y[::STRIDE] - declared).norm(dim=1) / declared.norm(dim=1))
        return y


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("work", type=Path, help="a folder for checkpoints")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--window", type=int, default=2048)
    parser.set_defaults(calibration_tokens=8192)
    study = Study(parser.parse_args())
    print("| Scheme | Perplexity | Change | KL | Top-1 | Median row | Worst row |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for row in ROWS:
        model = WithFastExperts(study._checkpoint(row))
        figures = summarize(study.compare(model))
        change = figures["perplexity"] / figures["source_perplexity"] - 1
        distances = torch.cat(model.distances)
        print(
            f"| `{row.scheme}` | {figures['perplexity']:.3f} "
            f"| {change:+.2%} ± {100 * figures['ratio_error']:.2f} "
            f"| {figures['kl']:.4f} | {figures['top1_agreement']:.1%} "
            f"| {distances.median():.1%} | {distances.max():.1%} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
