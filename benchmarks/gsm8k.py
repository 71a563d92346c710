"""Scores checkpoints of Granite beside their source on GSM8K, for docs/accuracy.md.

The task is lm-evaluation-harness's, with the same five examples before every problem. Those are
most of a prompt, and are computed once, which `moeq eval --tasks` would do for each problem.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import lm_eval
import moeq
import torch
from lm_eval.api.model import LM
from lm_eval.tasks import TaskManager
from moeq._hf.pretrained import load_tokenizer
from moeq._sources import find_checkpoint
from moeq._tasks.scores import Results, compare
from shared_start import answer_all

# Its attention is plain, as `answer_all` needs.
_SOURCE = "ibm-granite/granite-3.1-1b-a400m-instruct"
_TASK = "gsm8k"
_METRIC = "exact_match,flexible-extract"
# The harness's default.
_MAX_TOKENS = 256


class _Answerer(LM):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        # In bf16, the rounding of all else would change answers as well.
        self._model = moeq.load_model(folder, device="cpu", dtype=torch.float32)
        self._tokenizer = load_tokenizer(folder)

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        stops = requests[0].args[1]["until"]

        def text_of(tokens: list[int]) -> str:
            return str(self._tokenizer.decode(tokens, skip_special_tokens=True))

        def is_complete(tokens: list[int]) -> bool:
            text = text_of(tokens)
            return tokens[-1] == self._tokenizer.eos_token_id or any(stop in text for stop in stops)

        prompts = self._tokenizer([request.args[0] for request in requests])["input_ids"]
        answers = map(text_of, answer_all(self._model, prompts, _MAX_TOKENS, is_complete))
        return [min((text.partition(stop)[0] for stop in stops), key=len) for text in answers]

    def loglikelihood(self, requests: Sequence[Any]) -> None:
        raise NotImplementedError("GSM8K asks only for answers")

    loglikelihood_rolling = loglikelihood


def run(folder: Path, test: Path, train: Path, problems: int) -> Results:
    manager = TaskManager()
    task = manager.task_index[_TASK].cfg | {
        "dataset_path": "json",
        "dataset_name": None,
        "dataset_kwargs": {"data_files": {"test": str(test), "train": str(train)}},
        "fewshot_config": {"sampler": "first_n"},
    }
    results: Results = lm_eval.simple_evaluate(
        _Answerer(folder), tasks=[task], task_manager=manager, limit=problems, bootstrap_iters=0
    )
    return results


def table_row(name: str, results: Results, source: Results) -> str:
    (row,) = (row for row in compare(results, source, [_TASK]) if row["metric"] == _METRIC)
    change = f"{100 * (row['score'] - row['source_score']):+.1f} ± {100 * row['paired_error']:.1f}"
    score = f"{row['score']:.1%} ± {100 * row['error']:.1f}"
    return f"| {name} | {score} | {'' if results is source else change} |"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("test", type=Path, help="GSM8K's test.jsonl")
    parser.add_argument("train", type=Path, help="its train.jsonl, for the five examples")
    parser.add_argument("checkpoints", nargs="+")
    parser.add_argument("--problems", type=int, default=500)
    options = parser.parse_args(arguments)
    folders = [find_checkpoint(name) for name in (_SOURCE, *options.checkpoints)]
    source, *others = (run(each, options.test, options.train, options.problems) for each in folders)
    print("| Checkpoint | Solved | Change |\n|---|--:|--:|")
    for name, results in zip(["Source", *options.checkpoints], [source, *others], strict=True):
        print(table_row(name, results, source))


if __name__ == "__main__":
    main()
