"""Measures the table of docs/accuracy.md: what each way of quantizing a trained model loses.

It calibrates on the first half of the text's lines and evaluates on the second, by the code of
`moeq quantize` and `moeq eval` on the CPU. The work folder grows to 20 GB, and whatever it holds is
not computed again.
"""

import argparse
import json
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
from pathlib import Path

import torch
from moeq import _core
from moeq._calibration.calibrate import WINDOW, Calibrator
from moeq._calibration.evaluate import Figures, compare, streamed_logits, summarize
from moeq._calibration.expert_inputs import ExpertInputs, Hessians, Observer
from moeq._calibration.scored_windows import Window, whole
from moeq._calibration.streamed import StreamedModel
from moeq._sources import find_checkpoint
from moeq._writing import write_checkpoint

CPU = torch.device("cpu")
SCHEMES = ["w4afp8", "w4a8", "w4a8-fine", "w4a16", "w4a16-asym", "w8a8", "fp8-channel", "fp8-block"]
BLOCK = 128


@dataclass(frozen=True)
class Row:
    quantizer: str
    scheme: str
    block: int = 1
    calibrated: bool = False
    rotates_x: bool = False
    static: bool = False

    @property
    def name(self) -> str:
        rotation = f"-h{self.block}" * (self.block > 1) + "-x" * self.rotates_x
        calibration = "-calibrated" * self.calibrated + "-static" * self.static
        return f"{self.quantizer}-{self.scheme}{rotation}{calibration}"

    @property
    def rotation(self) -> str:
        return f"{'all' if self.rotates_x else 'down'}, {self.block}" if self.block > 1 else ""


ROWS = [
    Row("fastdeploy", "w4afp8", BLOCK),
    Row("llmcompressor", "w4afp8"),
    *(Row(peer, "w4a16-asym", calibrated=True) for peer in ("llmcompressor", "autoround")),
    *(Row("moeq", scheme) for scheme in SCHEMES if scheme != "w4a8-fine"),
    *(Row("moeq", s, BLOCK, c) for s, c in product(("w4afp8", "w8a8"), (False, True))),
    *(Row("moeq", s, BLOCK, rotates_x=True) for s in ("w4afp8", "w4a8-fine")),
    *(Row("moeq", s, BLOCK, calibrated=True, static=True) for s in ("w4afp8", "w8a8")),
]


class KeptInputs(ExpertInputs):
    """The Hessians are the float model's, so all rows can share them."""

    def __init__(self, model: StreamedModel, windows: torch.Tensor, folder: Path) -> None:
        super().__init__(model, windows)
        self._folder = folder

    def hessians(
        self, index: int, expert: int, weights: list[torch.Tensor], observe: Observer
    ) -> Hessians:
        path = self._folder / f"{index}.{expert}.pt"
        if not path.exists():
            torch.save(vars(super().hessians(index, expert, weights, observe)), path)
        return Hessians(**torch.load(path))


class Study:
    def __init__(self, options: argparse.Namespace) -> None:
        self.source, self.work = find_checkpoint(options.model), Path(options.work)
        self.tokens, self.calibration_tokens = options.tokens, options.calibration_tokens
        self.window = options.window
        self.work.mkdir(parents=True, exist_ok=True)
        settings = {key: str(value) for key, value in vars(options).items() if key != "only"}
        record = self._once("settings.json", lambda path: path.write_text(json.dumps(settings)))
        if json.loads(record.read_text()) != settings:
            raise SystemExit(f"{record}: found other settings, expected {settings}")
        lines = options.text.read_bytes().splitlines(keepends=True)
        first, second = b"".join(lines[: len(lines) // 2]), b"".join(lines[len(lines) // 2 :])
        self.calibration_text = self._once("first.txt", lambda path: path.write_bytes(first))
        self.evaluation_text = self._once("second.txt", lambda path: path.write_bytes(second))

    def _once(self, name: str, make: Callable[[Path], object]) -> Path:
        path, partial_path = self.work / name, self.work / f"partial-{name}"
        if not path.exists():
            shutil.rmtree(partial_path, ignore_errors=True)
            make(partial_path)
            partial_path.rename(path)
        return path

    @cached_property
    def model(self) -> StreamedModel:
        return StreamedModel(self.source, CPU, as_stored=True)

    @cached_property
    def windows(self) -> list[Window]:
        return [*map(whole, self.model.windows(self.evaluation_text, self.window, self.tokens))]

    @cached_property
    def calibration_windows(self) -> torch.Tensor:
        return self.model.windows(self.calibration_text, WINDOW, self.calibration_tokens)

    def _source_logits(self) -> list[torch.Tensor]:
        def save(path: Path) -> None:
            torch.save(list(streamed_logits(self.model, self.windows)), path)

        logits: list[torch.Tensor] = torch.load(self._once("logits.pt", save), mmap=True)
        return logits

    def _write(self, row: Row, target: Path, hessians: Path | None) -> None:
        calibrator = None
        if hessians:
            calibrator = Calibrator(KeptInputs(self.model, self.calibration_windows, hessians))
        elif row.static:  # Its scales need the inputs themselves, which are not kept.
            calibrator = Calibrator(ExpertInputs(self.model, self.calibration_windows))
        calibration = _core.Calibration(row.static) if calibrator else None
        quantization = _core.Quantization()
        quantization.scheme = row.scheme + "-rot" * row.rotates_x
        quantization.hadamard_block = row.block
        quantization.rounding = "fastdeploy" if row.quantizer == "fastdeploy" else "search"
        writer = _core.CheckpointWriter(
            self.source, target, quantization, "moeq", None, calibration
        )
        write_checkpoint(writer, calibrator)

    def _gather_hessians(self, folder: Path) -> None:
        """They come with calibrating once, which here gives the default scheme's row."""
        folder.mkdir()
        row = Row("moeq", "w4afp8", BLOCK, calibrated=True)
        shutil.rmtree(self.work / row.name, ignore_errors=True)
        self._write(row, self.work / row.name, folder)

    def _checkpoint(self, row: Row) -> Path:
        if row.quantizer == "llmcompressor":
            return self._once(row.name, partial(self._compress, row))
        if row.quantizer == "autoround":
            return self._once(row.name, self._tune)
        shares = row.calibrated and not row.static
        hessians = self._once("hessians", self._gather_hessians) if shares else None
        return self._once(row.name, lambda target: self._write(row, target, hessians))

    def _tune(self, target: Path) -> None:
        from auto_round_peer import tune

        tune(self.source, target, self.calibration_windows)

    def _compress(self, row: Row, target: Path) -> None:
        from llm_compressor import compress

        windows = self.calibration_windows if row.calibrated else None
        compress(self.source, target, row.scheme.upper().replace("-", "_"), windows)

    def compare(self, model: StreamedModel) -> torch.Tensor:
        logits = streamed_logits(model, self.windows)
        return torch.cat([*map(compare, self.windows, logits, self._source_logits())])

    def measure(self, row: Row) -> None:
        def save(path: Path) -> None:
            torch.save(
                self.compare(StreamedModel(self._checkpoint(row), CPU, as_stored=False)), path
            )

        self._once(f"{row.name}.pt", save)

    def results(self) -> dict[Row, Figures]:
        paths = {row: self.work / f"{row.name}.pt" for row in ROWS}
        return {row: summarize(torch.load(path)) for row, path in paths.items() if path.exists()}


def table(results: dict[Row, Figures]) -> str:
    names = {
        "fastdeploy": "FastDeploy's rounding",
        "llmcompressor": "LLM Compressor",
        "autoround": "AutoRound",
    }
    first = next(iter(results.values()))
    lines = [
        "| Scheme | Quantizer | Rotation | Calibrated | Perplexity | Change | KL | Top-1 |",
        "|---|---|---|---|--:|--:|--:|--:|",
        f"| Source | | | | {first['source_perplexity']:.3f} | | | |",
    ]
    for row in sorted(results, key=lambda row: SCHEMES.index(row.scheme)):
        figures = results[row]
        change = figures["perplexity"] / figures["source_perplexity"] - 1
        cells = [
            f"`{row.scheme}`",
            names.get(row.quantizer, row.quantizer),
            row.rotation,
            "static" if row.static else "yes" * row.calibrated,
            f"{figures['perplexity']:.3f}",
            f"{change:+.2%} ± {100 * figures['ratio_error']:.2f}",
            f"{figures['kl']:.4f}",
            f"{figures['top1_agreement']:.1%}",
        ]
        lines.append(f"| {' | '.join(cells)} |".replace("  ", " "))
    return "\n".join(lines)


def main(arguments: Sequence[str] | None = None) -> None:
    rows = {row.name: row for row in ROWS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("work", type=Path, help="a folder for checkpoints and results")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--window", type=int, default=2048)
    parser.add_argument("--calibration-tokens", type=int, default=8192)
    parser.add_argument("--only", nargs="+", choices=rows, default=list(rows), metavar="ROW")
    options = parser.parse_args(arguments)
    study = Study(options)
    for name in options.only:
        study.measure(rows[name])
    print(table(study.results()))


if __name__ == "__main__":
    main()
