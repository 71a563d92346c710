"""`moeq eval`, and the documented way to run lm-evaluation-harness."""

import json
import re
from pathlib import Path

import accuracy
import moeq
import pytest
import torch
import transformers
from helpers import assert_refused, cli, edited, run_cli
from library_model import library_model
from tiny_models import FAMILIES, save_tokenizer, write_text

TOKENS = torch.randint(96, (4, 64), generator=torch.Generator().manual_seed(0))


@pytest.fixture
def text(tmp_path):
    return write_text(tmp_path / "text.txt", TOKENS)


def evaluate(folder, source, text, *flags):
    return json.loads(cli("eval", folder, "--against", source, "--text", text, "--json", *flags))


@torch.no_grad()
def assert_figures_of(figures, model, source):
    original = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    found, expected = (each(TOKENS, labels=TOKENS) for each in (model, original))
    q, p = (torch.distributions.Categorical(logits=o.logits[:, :-1]) for o in (found, expected))
    assert figures["tokens"] == 4 * 63
    assert figures["source_perplexity"] == pytest.approx(float(expected.loss.exp()), rel=1e-5)
    # An activation on a rounding boundary can fall either way, and then so can a router's choice.
    assert figures["perplexity"] == pytest.approx(float(found.loss.exp()), rel=2e-3)
    assert figures["kl"] == pytest.approx(
        float(torch.distributions.kl_divergence(p, q).mean()), 0.05
    )
    agreement = float((p.mode == q.mode).float().mean())
    assert figures["top1_agreement"] == pytest.approx(agreement, abs=0.02)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_figures_are_those_of_transformers_with_the_reference_kernels(
    tiny, text, tmp_path, family, device
):
    source, packed = tiny(family, tokenizer=True), tmp_path / "packed"
    cli("quantize", source, packed)
    model = moeq.load_model(packed, backend="reference", dtype=torch.float32)
    assert_figures_of(evaluate(packed, source, text, "--device", device), model, source)


@pytest.mark.parametrize(
    "flags",
    [
        ["--scheme", "fp8-channel"],
        ["--scheme", "fp8-block", "--dense", "fp8-block"],
        ["--scheme", "fp8-channel", "--static", "--calibration", "TEXT"],
    ],
)
def test_activations_are_quantized_as_the_scheme_declares(tiny, text, tmp_path, flags):
    """FP8 activations lose as much as FP8 weights, so leaving them alone would halve the KL."""
    source, target = tiny(tokenizer=True), tmp_path / "quantized"
    flags = [text if flag == "TEXT" else flag for flag in flags]
    cli("quantize", source, target, "--format", "compressed-tensors", *flags)
    assert_figures_of(evaluate(target, source, text), library_model(target, source), source)


def test_the_figures_do_not_depend_on_how_the_windows_are_batched(
    tiny, text, tmp_path, monkeypatch
):
    source = tiny(tokenizer=True)
    cli("quantize", source, tmp_path / "packed", "--scheme", "w4a16")
    flags = ["--window", 20, "--tokens", 110]
    together = evaluate(tmp_path / "packed", source, text, *flags)
    assert together["tokens"] == 5 * 19
    monkeypatch.setattr("moeq._calibration.evaluate.BATCH_TOKENS", 40)
    assert evaluate(tmp_path / "packed", source, text, *flags) == pytest.approx(together, rel=1e-3)


@pytest.mark.parametrize(
    ("family", "settings", "dropped"),
    [
        ("olmoe", {"tie_word_embeddings": True}, None),
        ("mixtral", {"tie_word_embeddings": True}, "lm_head.weight"),
        ("mixtral", {"logits_scaling": 4, "sliding_window": 8, "router_jitter_noise": 0.5}, None),
        ("granitemoe", {"logits_scaling": 4, "embedding_multiplier": 3}, None),
        ("qwen3_moe", {"output_router_logits": True, "output_hidden_states": True}, None),
        ("glm4_moe", {"use_cache": True, "attention_dropout": 0.5}, None),
    ],
)
def test_the_source_has_transformers_perplexity(tiny, text, tmp_path, family, settings, dropped):
    source = edited(
        tiny(family, tokenizer=True),
        tmp_path / "source",
        config=lambda config: config.update(settings),
        tensors=lambda tensors: tensors.pop(dropped, None),
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    logits = model.requires_grad_(False)(TOKENS).logits
    loss = torch.nn.functional.cross_entropy(logits[:, :-1].mT, TOKENS[:, 1:])
    found = evaluate(source, source, text)["source_perplexity"]
    assert found == pytest.approx(float(loss.exp()), rel=1e-5)


def test_a_model_loses_nothing_against_itself(tiny, text):
    source = tiny(tokenizer=True)
    lines = cli("eval", source, "--against", source, "--text", text).splitlines()
    assert re.fullmatch(r"Perplexity +[\d.]+ \(\+0\.00% \+- 0\.00%\)", lines[0])
    assert [line.split()[-1] for line in lines[2:]] == ["0.00000", "100.00%", "252"]


def test_what_cannot_be_compared_is_refused(tiny, text, tmp_path):
    source = tiny(tokenizer=True)

    def refused(folder, against=source, path=text):
        return run_cli("eval", folder, "--against", against, "--text", path)

    def spoil_the_norm(tensors):
        tensors["model.norm.weight"][0] = torch.nan

    def drop_a_norm(tensors):
        del tensors["model.layers.1.self_attn.q_norm.weight"]

    assert_refused(refused(tiny("olmoe")), "model_type", "found olmoe, expected qwen3_moe")
    assert_refused(refused(source, against=tiny()), "no tokenizer")
    assert_refused(refused(source, path=tmp_path / "absent.txt"), "absent.txt")
    assert_refused(refused(source, path=write_text(tmp_path / "1.txt", TOKENS[0, 0])), "one token")
    assert_refused(refused(edited(source, tmp_path / "nan", None, spoil_the_norm)), "found a perp")
    assert_refused(refused(edited(source, tmp_path / "short", None, drop_a_norm)), "q_norm")
    cli("quantize", source, tmp_path / "dense", "--dense", "w8a8")
    wider = edited(tmp_path / "dense", tmp_path / "wider", lambda c: c.update(head_dim=64))
    assert_refused(refused(wider), "_proj", "found the shape")


def test_the_documented_harness_run_scores_the_quantized_model(tiny, tmp_path, monkeypatch):
    pytest.importorskip("lm_eval", reason="needs lm-eval: pip install --group accuracy")
    from lm_eval.tasks import TaskManager

    monkeypatch.chdir(tmp_path)
    cli("quantize", tiny(), "packed")
    save_tokenizer("packed", eos_token="2")
    Path("questions.json").write_text(json.dumps([{"question": "5 17 40", "answer": 1}]))
    common = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "questions.json"}, "cache_dir": "cache"},
        "test_split": "test",
        "doc_to_text": "question",
    }
    choosing = {"task": "choose", "output_type": "multiple_choice", "doc_to_choice": ["8", "9"]}
    writing = {
        "task": "write",
        "output_type": "generate_until",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 3},
    }
    tasks = [task | common | {"doc_to_target": "answer"} for task in (choosing, writing)]

    manual = (Path(__file__).parents[3] / "docs" / "accuracy.md").read_text()
    (code,) = re.findall(r"```python\n(import lm_eval.*?)```", manual, re.DOTALL)
    code = code.replace('"granite-w4afp8"', '"packed"').replace('"cuda"', '"cpu"')
    code = re.sub(r"tasks=\[.*?\]", "tasks=tasks, task_manager=manager", code)
    scope = {"tasks": tasks, "manager": TaskManager(include_defaults=False)}
    exec(code, scope)

    samples, prompt = scope["results"]["samples"], torch.tensor([[5, 17, 40]])
    model = moeq.load_model("packed")
    expected = model(prompt).logits[0, -1].float().log_softmax(dim=0)[8:10].tolist()
    scores = [score for score, _ in samples["choose"][0]["filtered_resps"]]
    assert scores == pytest.approx(expected, abs=0.05)
    written = model.generate(prompt, max_new_tokens=3, do_sample=False)[0, 3:].tolist()
    assert samples["write"][0]["filtered_resps"][0].split() == [str(token) for token in written]


def test_the_manuals_table_holds_the_figures_of_the_commands(tiny, tmp_path, capsys):
    source, work = tiny(tokenizer=True, hidden=128, size=128), tmp_path / "work"
    text = tmp_path / "lines.txt"
    text.write_text("".join(" ".join(map(str, line)) + "\n" for line in TOKENS.tolist()))
    rows = ["moeq-w4afp8-h128", "moeq-w4afp8-h128-calibrated", "moeq-w4afp8-h128-x"]
    rows.append("moeq-w4afp8-h128-calibrated-static")
    accuracy.main([str(text), str(work), "--model", str(source), "--only", *rows])
    plain, calibrated, rotated, static = (
        line.split("|")[-3].strip() for line in capsys.readouterr().out.splitlines()[-4:]
    )
    text = ["--calibration", work / "first.txt"]
    for found, flags in ((plain, []), (calibrated, text), (static, [*text, "--static"])):
        target = tmp_path / str(len(flags))
        cli("quantize", source, target, *flags)
        assert found == f"{evaluate(target, source, work / 'second.txt')['kl']:.4f}"
    # Rotating only x or only the weights would leave nothing of the experts' output.
    assert float(rotated) < 2 * float(plain)
