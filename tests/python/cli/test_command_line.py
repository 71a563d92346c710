"""What every command does with its arguments, its errors and the terminal."""

import logging
import warnings

import pytest
import tokenizers
import transformers
from helpers import assert_refused, cli, edited, run_cli
from moeq._cli import commands
from tiny_models import save_tokenizer

ESCAPE = "\x1b[2J\x9b\x07"


def assert_is_text(text):
    assert "[2J" in text
    assert not set("\x1b\x9b\x07") & set(text)


@pytest.mark.parametrize(
    ("command", "flag", "values"),
    [
        ("quantize a b", "--scheme", ("w4afp8", "w8a8")),
        ("convert a b", "--format", ("moeq", "fastdeploy")),
        ("quantize a b", "--calibration", ("one.txt", "two.txt")),
        ("eval a --against b --text c", "--window", ("2048", "512")),
        ("verify a", "--against", ("b", "c")),
        ("generate a", "--prompt", ("Hello", "world")),
    ],
)
def test_two_values_for_one_option_are_refused(command, flag, values):
    result = run_cli(*command.split(), flag, values[0], f"{flag}={values[1]}")
    assert_refused(result, flag, *values)
    assert result.code == 2


def test_the_same_value_may_be_given_twice(tiny, tmp_path):
    assert "w4a16" in cli("quantize", tiny(), tmp_path / "out", *["--scheme", "w4a16"] * 2)


def test_an_unset_variable_of_the_shell_is_refused(tiny, tmp_path):
    assert_refused(run_cli("quantize", tiny(), ""), "DST", "empty")
    assert_refused(run_cli("quantize", tiny(), tmp_path / "out", "--scheme", ""), "empty")


def test_a_warning_that_is_known_comes_before_the_work(tiny, tmp_path):
    def spoil(tensors):
        tensors["model.layers.1.mlp.experts.5.up_proj.weight"][0, 0] = float("nan")

    source = edited(tiny(), tmp_path / "source", tensors=spoil)
    (source / f"notes{ESCAPE}").write_text("private")
    warning, error = run_cli("quantize", source, tmp_path / "out").err.splitlines()
    assert warning.startswith("moeq: warning: ")
    assert "notes" in warning
    assert_is_text(warning)
    assert "NaN" in error


def test_a_users_words_stay_text(tiny, tmp_path):
    assert_is_text(run_cli("inspect", tmp_path / ESCAPE).err)
    assert_is_text(run_cli("inspect", tiny(), ESCAPE).err)
    assert_is_text(cli("quantize", tiny(), tmp_path / ESCAPE))


@pytest.mark.filterwarnings("always")
def test_what_a_library_logs_warns_and_raises_stays_text(monkeypatch, caplog):
    def misbehave(*_):
        logging.getLogger("library").warning("\x1b[1munexpected\x1b[0m %s", ESCAPE)
        warnings.warn(f"odd {ESCAPE}", stacklevel=1)
        raise KeyError("rope_type")

    monkeypatch.setattr(commands, "examine", misbehave)
    result = run_cli("inspect", "a")
    assert caplog.messages == ["unexpected ?[2J??"]
    assert result.code == 1
    assert result.err == "moeq: warning: odd ?[2J??\nmoeq: error: KeyError: 'rope_type'\n"


def generate(source, prompt="5"):
    return run_cli("generate", source, "--prompt", prompt, "--max-new-tokens", 2, "--device", "cpu")


def save_words(folder, words):
    model = tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, words[0])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(model))
    tokenizer.save_pretrained(folder)


def test_generated_text_keeps_its_script_but_drives_no_terminal(tiny, tmp_path):
    source = edited(tiny(), tmp_path / "source")
    save_words(source, [f"{ESCAPE}\u3000\u200d\t{i}" for i in range(96)])
    text = generate(source).out
    assert_is_text(text)
    assert text.count("\u3000\u200d\t") == 2


def test_generate_is_greedy_whatever_the_checkpoint_prefers(tiny, tmp_path):
    source = edited(tiny(tokenizer=True), tmp_path / "source")
    expected = generate(source).out
    settings = '{"num_beams": 3, "num_return_sequences": 2, "return_dict_in_generate": true}'
    (source / "generation_config.json").write_text(settings)
    result = generate(source)
    assert (result.code, result.out) == (0, expected)


@pytest.mark.parametrize("template", ["{% for m in messages %}", "{{ messages[0].content + 1 }}"])
def test_a_broken_chat_template_is_named(tiny, tmp_path, template):
    source = edited(tiny(), tmp_path / "source")
    save_tokenizer(source, chat_template=template)
    result = generate(source)
    assert result.code == 1
    assert f"{source}/chat_template.jinja: the template fails" in result.err.splitlines()[-1]


def test_a_prompt_that_the_model_cannot_take_is_refused(tiny, tmp_path):
    source = edited(tiny(), tmp_path / "source")
    save_words(source, [str(i) for i in range(100)])
    assert "found the token 99" in generate(source, "99").err
    assert_refused(generate(source, "caf\udce9"), "--prompt", "UTF-8")
