"""chat, and the sampling that it shares with generate. transformers' own is the reference."""

import io
import json
import os
import pty
import signal
import sys

import moeq
import pytest
import torch
import transformers
from helpers import assert_refused, edited, run_cli
from moeq._cli import answering
from tiny_models import save_tokenizer

# Each message starts with the number of its role.
TEMPLATE = (
    "{% for m in messages %}{{ {'system': 90, 'user': 91, 'assistant': 92}[m.role] }} "
    "{{ m.content }} {% endfor %}{% if add_generation_prompt %}92{% endif %}"
)
STEPS = 4


@pytest.fixture
def folder(tiny, tmp_path):
    folder = edited(tiny(), tmp_path / "model")
    save_tokenizer(folder, chat_template=TEMPLATE)
    set_generation(folder)
    return folder


def set_generation(folder, **settings):
    (folder / "generation_config.json").write_text(json.dumps(settings))


@pytest.fixture
def chat(folder, monkeypatch):
    def run(typed, *flags, device="cpu"):
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        return run_cli("chat", folder, "--device", device, "--max-new-tokens", STEPS, *flags)

    return run


def generate(folder, *flags):
    return run_cli("generate", folder, "--prompt=5 6", "--device=cpu", "--max-new-tokens=4", *flags)


def answer(folder, text, seed=0, device="cpu", decoding="eager", **settings):
    prompt = torch.tensor([[*map(int, text.split())]], device=device)
    model = moeq.load_model(folder, device, decoding=decoding)
    torch.manual_seed(seed)
    tokens = model.generate(prompt, max_new_tokens=STEPS, **settings)[0, prompt.shape[1] :]
    return " ".join(map(str, tokens.tolist()))


def test_each_answer_follows_from_the_whole_conversation(folder, chat, device):
    def said(text):
        return answer(folder, text, 0, device, "graph" if device == "cuda" else "eager")

    first = said("90 8 91 5 6 92")
    second = said(f"90 8 91 5 6 92 {first} 91 7 92")
    fresh = said("90 8 91 7 92")
    assert second != fresh
    result = chat("5 6\n\n7\n/clear\n7\n/exit\n9\n", "--system", "8", device=device)
    assert (result.code, result.out.splitlines()) == (0, [first, second, fresh])
    assert result.err.count(f"cut off after {STEPS} tokens") == 3


@pytest.mark.parametrize("typed", ["5 \\\n6", "\ufeff5 \\\r\n6\r\n", "5 6\\\n"])
def test_a_message_may_take_several_lines(folder, chat, typed):
    assert chat(typed).out == answer(folder, "91 5 6 92") + "\n"


def test_chat_follows_the_models_settings_and_generate_does_not(folder, chat):
    greedy = answer(folder, "91 5 6 92") + "\n"
    set_generation(folder, do_sample=True, temperature=3.0, top_k=20)
    sampled = answer(folder, "91 5 6 92", seed=7) + "\n"
    assert sampled != greedy
    assert chat("5 6", "--seed", 7).out == sampled
    assert chat("5 6", "--temperature", 0).out == generate(folder, "--seed", 7).out == greedy
    assert len({chat("5 6").out for _ in range(3)}) > 1


@pytest.mark.parametrize("settings", [{"temperature": 0.1}, {"top_p": 0.1}, {"top_k": 5}], ids=str)
def test_each_flag_of_sampling_is_applied(folder, chat, settings):
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in settings.items()] + ["--seed=3"]
    expected = answer(folder, "91 5 6 92", seed=3, do_sample=True, **settings)
    assert expected != answer(folder, "91 5 6 92", seed=3, do_sample=True)
    assert generate(folder, *flags).out == chat("5 6", *flags).out == expected + "\n"


def test_generate_takes_a_system_message(folder):
    assert generate(folder, "--system", "8 9").out == answer(folder, "90 8 9 91 5 6 92") + "\n"
    assert_refused(generate(folder, "--system", "8", "--raw"), "--raw")


def test_a_system_message_is_never_dropped(folder, chat):
    save_tokenizer(folder, chat_template="{{ messages[-1].content }}")
    assert_refused(generate(folder, "--system", "8"), "drops --system")
    (folder / "chat_template.jinja").unlink()
    assert_refused(generate(folder, "--system", "8"), "no chat template")
    assert_refused(chat(""), "no chat template")


def test_a_long_conversation_forgets_its_start_but_not_the_system_message(folder, chat):
    long, short = "5 " * 45, "7 " * 10
    result = chat(f"{long}\n{short}\n", "--system", "8")
    assert result.out.splitlines()[1] == answer(folder, f"90 8 91 {short} 92")
    assert "forgot 2 old messages" in result.err
    assert_refused(chat("5 " * 70), "72 tokens", "context of 64")


def test_at_a_terminal_ctrl_c_stops_the_answer_and_a_slip_is_forgiven(folder, monkeypatch):
    stream = answering._Streamer.put
    calls = []

    def put_and_interrupt(self, tokens):
        stream(self, tokens)
        calls.append(tokens)
        if len(calls) == 3:  # The prompt, and two tokens.
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(answering._Streamer, "put", put_and_interrupt)
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"5 6\n\xff\n" + b"5 " * 70 + b"\n7\n/exit\n")
    with open(terminal, errors="surrogateescape") as typed:  # noqa: PTH123
        monkeypatch.setattr(sys, "stdin", typed)
        result = run_cli("chat", folder, "--device", "cpu", "--max-new-tokens", STEPS)
    os.close(keyboard)
    first, second = result.out.replace(">>> ", "").splitlines()
    whole = answer(folder, "91 5 6 92")
    assert whole.startswith(first)
    assert first != whole
    assert second == answer(folder, f"91 5 6 92 {first} 91 7 92")
    assert (result.code, "UTF-8" in result.err, "context" in result.err) == (0, True, True)


def test_a_compiled_chat_keeps_one_length_of_its_cache(folder, chat, monkeypatch):
    lengths, prepare = [], transformers.GenerationMixin._prepare_static_cache

    def watch(self, *arguments, **settings):
        lengths.append(settings["max_cache_len"])
        return prepare(self, *arguments, **settings)

    monkeypatch.setattr(transformers.GenerationMixin, "_prepare_static_cache", watch)
    monkeypatch.setattr(answering, "load_model", lambda path, *_, **__: moeq.load_model(path))
    set_generation(folder, cache_implementation="static")
    assert chat("5 " * 12 + "\n6\n", "--compile").code == 0
    assert lengths == [32, 32]
