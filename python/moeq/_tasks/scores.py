"""`moeq eval --tasks`: each checkpoint's scores beside its source's, on the same problems."""

import gc
import math
import statistics
import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lm_eval
import torch
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from moeq import _core
from moeq._hf.loading import build_quietly
from moeq._hf.quantizer import Loading
from moeq._tasks.model import for_harness

Results = dict[str, Any]


@dataclass
class Tasks:
    names: list[str]
    folder: Path | None
    limit: int | None
    shots: int | None
    batch_size: int
    as_chat: bool

    def __post_init__(self) -> None:
        if self.folder and not self.folder.is_dir():
            raise _core.Error(f"{self.folder}: found no such folder, expected one with tasks")
        self._manager = TaskManager(include_path=self.folder and str(self.folder))
        if unknown := [name for name in self.names if name not in self._manager.all_tasks]:
            raise _core.Error(
                f"--tasks: found {unknown[0]!r}, expected a name that `lm_eval ls tasks` lists"
            )

    def run(self, folder: Path, device: torch.device, *, as_stored: bool) -> Results:
        gc.collect()  # The last model's cycles hold its weights.
        checkpoint = _core.Model(folder, None)
        if as_stored:
            checkpoint.keep_as_stored()
        model = build_quietly(Loading(folder, checkpoint, checkpoint.inventory()), device)
        with redirect_stdout(sys.stderr):
            results: Results = lm_eval.simple_evaluate(
                HFLM(model, batch_size=self.batch_size, **for_harness(folder)),
                tasks=[*self.names],
                task_manager=self._manager,
                limit=self.limit,
                num_fewshot=self.shots,
                apply_chat_template=self.as_chat,
                bootstrap_iters=0,
            )
        return results


def _leaves(results: Results, name: str) -> Iterator[str]:
    if name in results["samples"]:
        yield name
    for child in results["group_subtasks"].get(name, []):
        yield from _leaves(results, child)


def _by_problem(results: Results, name: str, key: str) -> dict[tuple[str, int], float] | None:
    """The scores whose mean a task or group reports. None for a metric that is no such mean."""
    metric, _, extraction = key.partition(",")
    scores = {}
    for task in _leaves(results, name):
        for sample in results["samples"][task]:
            if sample["filter"] == extraction and metric in sample:
                try:
                    scores[task, sample["doc_id"]] = float(sample[metric])
                except TypeError:
                    return None
    reported = results["results"][name][key]
    return scores if scores and math.isclose(statistics.fmean(scores.values()), reported) else None


def _error_of_mean(values: list[float]) -> float | None:
    return statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None


def compare(results: Results, source: Results, names: Sequence[str]) -> list[dict[str, Any]]:
    """The two get most problems both right or both wrong, so the pairs' error is the smaller."""
    rows = []
    # A tag stands for tasks, and has no score of its own.
    scored = [name for name in names if any("," in key for key in results["results"].get(name, ()))]
    covered = {task for name in scored for task in _leaves(results, name)}
    for name in scored + [task for task in results["samples"] if task not in covered]:
        for key, score in results["results"][name].items():
            if "," not in key or "_stderr," in key or isinstance(score, str):
                continue
            own, theirs = _by_problem(results, name, key), _by_problem(source, name, key)
            pairs = [(own[problem], theirs[problem]) for problem in own] if own and theirs else []
            rows.append(
                {
                    "task": name,
                    "metric": key.removesuffix(",none"),
                    "score": float(score),
                    "source_score": float(source["results"][name][key]),
                    "error": _error_of_mean([first for first, _ in pairs]),
                    "paired_error": _error_of_mean([first - second for first, second in pairs]),
                    "problems": len(pairs) or None,
                }
            )
    return rows


def score(
    folders: Sequence[Path], source: Path, tasks: Tasks, device: torch.device
) -> list[list[dict[str, Any]]]:
    for folder in folders:  # Hours may pass before its turn.
        _core.Model(folder, None).inventory()
    expected = tasks.run(source, device, as_stored=True)
    return [
        compare(tasks.run(folder, device, as_stored=False), expected, tasks.names)
        for folder in folders
    ]
