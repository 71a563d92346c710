"""A checkpoint is data: it runs no code, and drives no terminal."""

import json

import moeq
import pytest
from helpers import assert_refused, cli, edited, run_cli

ESCAPE = "\x1b[2J\x9b\r"


def test_its_own_code_is_neither_run_nor_asked_about(tiny, tmp_path, monkeypatch):
    classes = dict.fromkeys(("AutoConfig", "AutoModelForCausalLM"), "own.Own")
    source = edited(
        tiny(tokenizer=True), tmp_path / "source", config=lambda c: c.update(auto_map=classes)
    )
    settings = json.loads((source / "tokenizer_config.json").read_text())
    settings["auto_map"] = {"AutoTokenizer": ["own.Own", "own.Own"]}
    (source / "tokenizer_config.json").write_text(json.dumps(settings))
    (source / "custom_generate").mkdir()
    for name in ("own.py", "custom_generate/generate.py"):
        (source / name).write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    questions = []
    monkeypatch.setattr("builtins.input", lambda prompt: questions.append(prompt) or "y")

    cli("quantize", source, tmp_path / "packed")
    for folder in (source, tmp_path / "packed"):
        assert cli("generate", folder, "--prompt", "5", "--max-new-tokens", 2, "--device", "cpu")
    assert not (tmp_path / "ran").exists()
    assert not questions


# transformers would fetch a kernel that is named here from the Hub, and run it.
@pytest.mark.parametrize("key", ["attn_implementation", "_attn_implementation"])
def test_only_the_caller_chooses_the_attention(tiny, tmp_path, key):
    source = edited(tiny(), tmp_path / "source", config=lambda c: c.update({key: "eager"}))
    assert moeq.load_model(source).config._attn_implementation == "sdpa"
    chosen = moeq.load_model(source, attn_implementation="eager")
    assert chosen.config._attn_implementation == "eager"


def test_transformers_is_not_sent_to_other_weights(tiny, tmp_path):
    change = {"transformers_weights": "other.safetensors"}
    source = edited(tiny(), tmp_path / "source", config=lambda c: c.update(change))
    with pytest.raises(moeq.Error, match=r"config\.json: transformers_weights: found .other"):
        moeq.load_model(source)


def test_its_names_reach_the_terminal_without_control_characters(tiny, tmp_path):
    cli(
        "quantize", tiny(), tmp_path / "clean", "--format", "compressed-tensors", "--scheme", "w8a8"
    )

    def ignore(config):
        config["quantization_config"]["ignore"].append(f"name{ESCAPE}")

    source = edited(tmp_path / "clean", tmp_path / "source", config=ignore)
    bad = edited(source, tmp_path / "bad", config=lambda c: c.update(model_type=f"name{ESCAPE}"))
    assert_refused(run_cli("inspect", bad), "model_type")
    for arguments in (["inspect", source], ["inspect", source, "--json"], ["inspect", bad]):
        result = run_cli(*arguments)
        assert "name" in result.out + result.err
        assert not set("\x1b\x9b\r") & set(result.out + result.err)
