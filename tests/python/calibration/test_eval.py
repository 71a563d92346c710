"""`moeq eval` on a text."""

import json
import re

import accuracy
import moeq
import pytest
import torch
import transformers
from helpers import assert_refused, cli, edited, run_cli
from library_model import library_model
from moeq._calibration.evaluate import summarize
from moeq._calibration.streamed import StreamedModel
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
    tokens = TOKENS.to(model.device)
    found, expected = (each(tokens, labels=tokens) for each in (model, original.to(model.device)))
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


@torch.no_grad()
def divergences(packed, source, tokens):
    found = moeq.load_model(packed, backend="reference", dtype=torch.float32)(tokens)
    expected = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)(
        tokens
    )
    q, p = (torch.distributions.Categorical(logits=o.logits[:, :-1]) for o in (found, expected))
    return torch.distributions.kl_divergence(p, q)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_figures_are_those_of_transformers_with_the_declared_arithmetic(
    tiny, text, tmp_path, family, device
):
    source, packed = tiny(family, tokenizer=True), tmp_path / "packed"
    cli("quantize", source, packed)
    # Rows 1% from the reference's move these tiny models' perplexity by up to 0.6%, so on a GPU the
    # model runs on the same kernels. Other tests hold those against the reference.
    backend = "reference" if device == "cpu" else "auto"
    model = moeq.load_model(packed, device=device, backend=backend, dtype=torch.float32)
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
    assert together.pop("checkpoint") == str(tmp_path / "packed")
    assert together["tokens"] == 5 * 19
    monkeypatch.setattr("moeq._calibration.evaluate.PASS_TOKENS", 40)
    apart = evaluate(tmp_path / "packed", source, text, *flags)
    assert {key: apart[key] for key in together} == pytest.approx(together, rel=1e-3)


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
    assert [line.split()[-1] for line in lines[2:]] == ["0.00000", "0.00000", "100.00%", "252"]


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


def test_the_error_and_the_percentile_are_those_of_the_predictions(tiny, text, tmp_path):
    source, packed = tiny(tokenizer=True), tmp_path / "packed"
    cli("quantize", source, packed, "--scheme", "w4a16")
    figures, kl = evaluate(packed, source, text), divergences(packed, source, TOKENS).flatten()
    assert figures["kl_p99"] == pytest.approx(float(kl.sort().values[-3]), rel=1e-3)
    # A random model's predictions are about independent.
    assert 0.6 < figures["kl_error"] / float(kl.std() / 252**0.5) < 1.6


def test_the_error_counts_alike_neighbours_once():
    values = torch.randn(100).double().repeat_interleave(64)
    figures = summarize(values[:, None].expand(-1, 4))
    assert figures["kl_error"] == pytest.approx(float(values.std()) / 10, rel=1e-3)


def test_several_checkpoints_share_one_pass_of_the_source(tiny, text, tmp_path, monkeypatch):
    source, folders = tiny(tokenizer=True), [tmp_path / "w4a16", tmp_path / "w8a8"]
    for folder in folders:
        cli("quantize", source, folder, "--scheme", folder.name)
    alone = [evaluate(folder, source, text) for folder in folders]
    calls, experts = [], StreamedModel.experts
    monkeypatch.setattr(
        StreamedModel,
        "experts",
        lambda self, call: calls.append(self.folder) or experts(self, call),
    )
    command = ("eval", *folders, "--against", source, "--text", text)
    assert json.loads(cli(*command, "--json")) == alone
    assert calls.count(source) == calls.count(folders[0]) == 2

    narrow, wide = (figures["kl"] for figures in alone)
    assert narrow > 10 * wide
    cli(*command, "--max-kl", narrow * 1.01)
    result = run_cli(*command, "--max-kl", wide * 1.01)
    assert_refused(result, "w4a16: found a KL divergence")
    assert result.out.count("KL divergence") == 2


# Like Qwen3's, it gives the last answer a prefix that earlier ones lack.
TEMPLATE = (
    "{% for m in messages %}{{ {'system': 90, 'user': 91, 'assistant': 92}[m.role] }} "
    "{% if loop.last %}94 {% endif %}{{ m.content | trim }} 93 {% endfor %}"
)


def write_chats(path, *chats):
    roles = ("user", "assistant") * 2
    records = (
        [{"role": r, "content": c} for r, c in zip(roles, chat, strict=False)] for chat in chats
    )
    path.write_text("".join(json.dumps({"messages": record}) + "\n" for record in records))
    return path


@pytest.fixture
def chat_model(tiny, tmp_path):
    source = edited(tiny(), tmp_path / "source")
    save_tokenizer(source, start="95", chat_template=TEMPLATE)
    cli("quantize", source, tmp_path / "packed", "--scheme", "w4a16")
    return tmp_path / "packed", source


def test_only_the_answers_of_a_chat_are_scored(chat_model, tmp_path):
    chats = write_chats(
        tmp_path / "c.jsonl", ("1 2 3", "1 2", "4", " 5 6 7\n"), ("8 9", "10"), ("3",)
    )
    first = torch.tensor([[95, 91, 1, 2, 3, 93, 92, 1, 2, 93, 91, 4, 93, 92, 94, 5, 6, 7, 93]])
    second = torch.tensor([[95, 91, 8, 9, 93, 92, 94, 10, 93]])
    kl = torch.cat(
        [
            divergences(*chat_model, first)[0, [6, 7, 8, 14, 15, 16, 17]],
            divergences(*chat_model, second)[0, [6, 7]],
        ]
    )
    figures = evaluate(*chat_model, chats)
    assert (figures["tokens"], figures["kl"]) == (9, pytest.approx(float(kl.mean()), rel=1e-3))
    assert evaluate(*chat_model, chats, "--window", 9)["tokens"] == 4
    assert evaluate(*chat_model, chats, "--tokens", 19)["tokens"] < 9

    with chats.open("a") as file:
        file.write(json.dumps({"text": "11 12 13"}))
    assert evaluate(*chat_model, chats)["tokens"] == 12


def test_chats_without_answers_are_refused(chat_model, tmp_path):
    packed, source = chat_model
    chats = write_chats(tmp_path / "c.jsonl", ("1 2 3",))
    result = run_cli("eval", packed, "--against", source, "--text", chats)
    assert_refused(result, "c.jsonl", "no answer")


def test_a_model_is_never_held_whole(tiny, text):
    model = StreamedModel(tiny(tokenizer=True), torch.device("cpu"), as_stored=True)
    assert not [name for name in model.model.state_dict() if "_proj" in name or "experts" in name]
    held, hold = [], model.stand_ins.hold

    def watch(*arguments):
        held.append(
            {re.search(r"\d+", name)[0] for name, _ in model.stand_ins._held if "layers" in name}
        )
        return hold(*arguments)

    model.stand_ins.hold = watch
    assert len([*model.logits([TOKENS, TOKENS[:1, :9]])]) == 2
    assert max(map(len, held)) == 1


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
