"""The script that scores GSM8K, and its decoding of prompts that start alike."""

import json

import gsm8k
import pytest
import torch
from helpers import edited
from moeq._tasks.model import MoeqLM
from shared_start import answer_all
from tiny_models import save_tokenizer, tiny_model


@pytest.mark.parametrize("family", ["granitemoe", "qwen3_moe"])
@pytest.mark.parametrize("common", [0, 11])
def test_each_answer_is_that_of_its_prompt_alone(family, common):
    model = tiny_model(family, torch.float32, tie_word_embeddings=False)
    start = torch.randint(3, 96, (common,)).tolist()
    prompts = [start + torch.randint(3, 96, (length,)).tolist() for length in (1, 9, 4, 2, 7)]
    ends = list(range(3, 96, 7))
    expected = [
        model.generate(torch.tensor([each]), max_new_tokens=12, eos_token_id=ends)[0, len(each) :]
        for each in prompts
    ]
    assert len({*map(len, expected)}) > 1
    found = answer_all(model, prompts, 12, lambda answer: answer[-1] in ends, batch=3)
    assert found == [each.tolist() for each in expected]


def test_the_answers_are_those_of_the_harness_own_decoding(tiny, tmp_path, monkeypatch):
    settings = {"dtype": "float32", "max_position_embeddings": 1024}
    source = edited(tiny(), tmp_path / "source", lambda config: config.update(settings))
    (source / "generation_config.json").write_text('{"eos_token_id": 95}')
    save_tokenizer(source, eos_token="95")
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    files = [tmp_path / "test.jsonl", tmp_path / "train.jsonl"]
    for path in files:
        problems = (
            {"question": f"{a} {b}", "answer": f"#### {c}"} for a, b, c in torch.randint(96, (5, 3))
        )
        path.write_text("\n".join(map(json.dumps, problems)))

    found = gsm8k.run(source, *files, problems=3)
    monkeypatch.setattr(gsm8k, "_Answerer", lambda folder: MoeqLM(str(folder), "cpu"))
    expected = gsm8k.run(source, *files, problems=3)
    # Over hundreds of tokens, a tie may go either way.
    answers = [
        [each["resps"][0][0].split()[:12] for each in run["samples"]["gsm8k"]]
        for run in (found, expected)
    ]
    assert answers[0] == answers[1]
    assert len({*map(str, answers[0])}) == 3


def test_a_row_has_the_score_and_its_paired_change():
    def results(*solved):
        samples = [
            {"doc_id": index, "filter": "flexible-extract", "exact_match": each}
            for index, each in enumerate(solved)
        ]
        score = {"exact_match,flexible-extract": sum(solved) / len(solved)}
        return {"results": {"gsm8k": score}, "samples": {"gsm8k": samples}, "group_subtasks": {}}

    row = gsm8k.table_row("w8a8", results(1, 1, 0, 0), results(1, 1, 1, 0))
    assert row == "| w8a8 | 50.0% ± 28.9 | -25.0 ± 25.0 |"
