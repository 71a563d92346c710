"""Task scores through lm-evaluation-harness, on tasks of the test's own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import moeq
import pytest
import torch
import transformers
from helpers import assert_refused, cli, edited, run_cli
from tiny_models import save_tokenizer

pytest.importorskip("lm_eval", reason="needs lm-eval: pip install 'moeq[tasks]'")

QUESTIONS = torch.randint(3, 95, (60, 5), generator=torch.Generator().manual_seed(0))
CHOICES = list(range(8, 28))


@torch.no_grad()
def last_logits(folder):
    return moeq.load_model(folder)(QUESTIONS).logits[:, -1]


@pytest.fixture(scope="module")
def place(tiny, tmp_path_factory):
    """The right answer is the source's own, but for every third problem."""
    folder = tmp_path_factory.mktemp("tasks")
    source = edited(tiny(), folder / "source", lambda config: config.update(dtype="float32"))
    save_tokenizer(source, eos_token="95")
    cli("quantize", source, folder / "packed", "--scheme", "w4a8")
    answers = last_logits(source)[:, CHOICES].argmax(dim=1)
    answers[::3] = 0
    problems = [
        {"question": " ".join(map(str, question)), "answer": answer}
        for question, answer in zip(QUESTIONS.tolist(), answers.tolist(), strict=True)
    ]

    def add(name, own, **settings):
        (folder / f"{name}.json").write_text(json.dumps(own))
        files = {"data_files": {"test": str(folder / f"{name}.json")}}
        task = {
            "task": name,
            "dataset_path": "json",
            "dataset_kwargs": files | {"cache_dir": str(folder / "cache")},
            "test_split": "test",
            "doc_to_text": "question",
            "doc_to_target": "answer",
        }
        (folder / f"{name}.yaml").write_text(json.dumps(task | settings))

    choosing = {
        "output_type": "multiple_choice",
        "doc_to_choice": [*map(str, CHOICES)],
        "metric_list": [{"metric": "acc"}],
    }
    add("first", problems[:45], **choosing)
    add("second", problems[45:], **choosing)
    mean = [{"metric": "acc", "weight_by_size": True}]
    both = {"group": "both", "task": ["first", "second"], "aggregate_metric_list": mean}
    (folder / "both.yaml").write_text(json.dumps(both))
    written = last_logits(source).argmax(dim=1).tolist()
    add(
        "write",
        [problem | {"answer": str(t)} for problem, t in zip(problems[:20], written, strict=False)],
        output_type="generate_until",
        generation_kwargs={"until": ["\n"], "max_gen_toks": 1},
        metric_list=[{"metric": "exact_match"}],
    )
    return folder, answers


def scores(folder, *flags):
    common = ("--against", folder / "source", "--task-folder", folder, "--device", "cpu")
    return run_cli("eval", folder / "packed", *common, *flags)


def test_the_scores_and_their_paired_error_are_those_of_the_logits(place):
    folder, answers = place
    result = scores(folder, "--tasks", "both,write", "--json")
    assert result.code == 0, result.err
    both, write = json.loads(result.out)["tasks"]
    own, theirs = (last_logits(folder / name) for name in ("packed", "source"))
    right, were_right = ((x[:, CHOICES].argmax(dim=1) == answers).double() for x in (own, theirs))
    assert not torch.equal(right, were_right)
    assert both == pytest.approx(
        {
            "task": "both",
            "metric": "acc",
            "score": float(right.mean()),
            "source_score": float(were_right.mean()),
            "error": float(right.std()) / 60**0.5,
            "paired_error": float((right - were_right).std()) / 60**0.5,
            "problems": 60,
        }
    )
    agreement = float((own.argmax(dim=1) == theirs.argmax(dim=1))[:20].double().mean())
    assert (write["score"], write["source_score"]) == pytest.approx((agreement, 1))


def test_the_table_has_a_row_for_each_metric(place):
    header, row = scores(place[0], "--tasks", "second", "--limit", 7, "--shots", 0).out.splitlines()
    assert header.split() == ["Task", "Metric", "Score", "Source", "Change", "Problems"]
    assert (row.split()[:2], row.split()[-1]) == (["second", "acc"], "7")


def test_wrong_requests_are_refused_before_any_model_runs(place):
    folder, _ = place
    assert_refused(scores(folder, "--tasks", "first,thrid"), "found 'thrid'")
    assert_refused(scores(folder), "--text and --tasks")
    assert_refused(scores(folder, "--tasks", "first", "--max-kl", 0), "--max-kl needs --text")


def test_the_harness_takes_a_loaded_model(place):
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    packed = place[0] / "packed"
    tokenizer = transformers.AutoTokenizer.from_pretrained(packed)
    manager = TaskManager(include_path=str(place[0]), include_defaults=False)
    model = HFLM(moeq.load_model(packed), tokenizer=tokenizer)
    results = simple_evaluate(model, tasks=["first"], task_manager=manager, limit=1)
    found = [score for score, _ in results["samples"]["first"][0]["filtered_resps"]]
    expected = last_logits(packed)[0].log_softmax(dim=0)[CHOICES].tolist()
    assert found == pytest.approx(expected, abs=0.01)


def test_the_harness_command_opens_a_packed_checkpoint(place, tmp_path):
    folder, answers = place
    command = Path(sys.executable).with_name("lm_eval")
    # Run from the sources, the package lacks the file that its wheel puts beside it.
    hook = Path(moeq.__file__).parents[1]
    (tmp_path / "sitecustomize.py").write_text(f"import site; site.addsitedir({str(hook)!r})")
    paths = os.pathsep.join([str(tmp_path), str(hook)])
    subprocess.run(
        [
            *(command, "--model", "moeq", "--model_args", f"pretrained={folder / 'packed'}"),
            *("--tasks", "first", "--include_path", folder, "--device", "cpu"),
            *("--batch_size", "16", "--output_path", tmp_path / "out"),
        ],
        check=True,
        env=os.environ | ({} if hook.name == "site-packages" else {"PYTHONPATH": paths}),
    )
    [results] = (tmp_path / "out").rglob("results*.json")
    right = last_logits(folder / "packed")[:45, CHOICES].argmax(dim=1) == answers[:45]
    found = json.loads(results.read_text())["results"]["first"]["acc,none"]
    assert found == pytest.approx(float(right.double().mean()))
