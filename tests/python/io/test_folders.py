"""What reaches the output beside the weights, and what kinds of folder it may be."""

import json
import os
import stat

import moeq
import pytest
from helpers import assert_refused, assert_same_tensors, cli, edited, read_tensors, run_cli

WRITTEN_ANYWAY = {"config.json", "generation_config.json", "model.safetensors", "README.md"}


def names_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def add_files(folder, *names, text="{}"):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.fixture
def source(tiny, tmp_path):
    return edited(tiny(), tmp_path / "source")


def test_known_side_files_come_along_and_the_rest_are_listed(source, tmp_path):
    known = {"tokenizer.model", "merges.txt", "chat_template.jinja", "README.md", "LICENSE-MODEL"}
    known |= {"Notice.txt", "o200k.tiktoken", "additional_chat_templates/tools.jinja"}
    private = {"trainer_state.json", "notes.md", "train.py", ".netrc", "LICENSE.key", "vocab.json~"}
    private |= {"optimizer.safetensors", "additional_chat_templates/chats.jsonl"}
    add_files(source, *known, *private, "wandb/run.json", ".gitattributes", ".git/config")
    result = run_cli("quantize", source, tmp_path / "out")
    assert names_in(tmp_path / "out") == WRITTEN_ANYWAY | known | {"README_SOURCE.md"}
    [warning] = result.err.splitlines()
    assert set(warning.rpartition(": ")[2].split(", ")) == private | {"wandb"}


def test_a_name_that_is_not_utf_8_is_listed_and_refused_as_text(source, tmp_path):
    name = os.fsdecode(b"caf\xe9 \xe4\xb8\xad\x1b.log")
    add_files(source, name)
    assert run_cli("quantize", source, tmp_path / "out").err.endswith(": caf? \u4e2d?.log\n")
    assert_refused(run_cli("inspect", source / name), "caf? \u4e2d?.log: found a file")


def test_the_code_that_the_configs_name_comes_along_with_what_it_imports(tiny, tmp_path):
    classes = {"AutoConfig": "own.Own", "AutoModel": "../outside.Own", "Other": "a/b--train.Own"}
    source = edited(tiny(), tmp_path / "source", lambda c: c.update(auto_map=classes))
    tokenizer = json.dumps({"auto_map": {"AutoTokenizer": ["words.Slow", None]}})
    add_files(source, "tokenizer_config.json", text=tokenizer)
    add_files(source, "own.py", text="import train\nif True:\n    from .layers import Layer\n")
    add_files(source, "layers.py", text="from . import norms\r\nfrom .own import Own\r\n")
    add_files(source, "words.py", "norms.py", "train.py", "../outside.py")
    cli("quantize", source, tmp_path / "out")
    code = {"own.py", "layers.py", "norms.py", "words.py"}
    assert names_in(tmp_path / "out") == WRITTEN_ANYWAY | code | {"tokenizer_config.json"}


def test_no_link_brings_a_private_file_along(source, tmp_path):
    add_files(tmp_path, "home/id_rsa", "home/mine.jinja", "source/.git/config", "source/LICENSE.md")
    links = {
        "README.md": "../home/id_rsa",
        "vocab.json": ".git/config",
        "additional_chat_templates": "../home",
        "merges.txt": "nowhere",
    }
    for name, target in (links | {"LICENSE": "LICENSE.md"}).items():
        (source / name).symlink_to(target)
    result = run_cli("quantize", source, tmp_path / "out")
    assert names_in(tmp_path / "out") == WRITTEN_ANYWAY | {"LICENSE", "LICENSE.md"}
    assert all(name in result.err for name in links)


def test_the_links_of_the_hubs_cache_become_files(tiny, tmp_path):
    repository = tmp_path / "hub" / "models--someone--tiny"
    blobs = edited(tiny(), repository / "blobs")
    add_files(tmp_path / "hub", "blobs/ab/cdef", "models--someone--private/blobs/0123")
    (blobs / "tokenizer.json").symlink_to("../../blobs/ab/cdef")
    source = repository / "snapshots" / "1234"
    source.mkdir(parents=True)
    for index, blob in enumerate(sorted(blobs.iterdir())):
        (source / blob.name).symlink_to(blob.rename(blobs / str(index)))
    (source / "README.md").symlink_to("../../../models--someone--private/blobs/0123")
    target = tmp_path / "deep" / "packed"
    cli("quantize", source, target)
    assert names_in(target) == WRITTEN_ANYWAY | {"tokenizer.json"}
    assert not any(path.is_symlink() for path in target.iterdir())

    def others(folder):
        return {name: t for name, t in read_tensors(folder).items() if ".experts." not in name}

    assert_same_tensors(others(target), others(tiny()))


def test_an_empty_target_is_filled_in_place(source, tmp_path, monkeypatch):
    target = tmp_path / "out"
    (target / "lost+found").mkdir(parents=True)
    target.chmod(0o2750)
    inode = target.stat().st_ino
    monkeypatch.chdir(target)
    cli("quantize", source, ".")
    assert (target.stat().st_ino, stat.S_IMODE(target.stat().st_mode)) == (inode, 0o2750)
    assert {path.name for path in target.iterdir()} == WRITTEN_ANYWAY | {"lost+found"}
    cli("verify", ".", "--against", source)


def test_a_refusal_leaves_an_empty_target_empty(tiny, tmp_path):
    spoil = lambda tensors: tensors["model.norm.weight"].fill_(float("inf"))  # noqa: E731
    (tmp_path / "out").mkdir()
    source = edited(tiny(), tmp_path / "source", tensors=spoil)
    assert_refused(run_cli("quantize", source, tmp_path / "out"), "Inf")
    assert not list((tmp_path / "out").iterdir())


def test_a_target_may_lie_in_the_source(source):
    (source / "packed").mkdir()
    result = run_cli("quantize", source, source / "packed")
    assert (result.code, result.err) == (0, "")
    assert names_in(source / "packed") == WRITTEN_ANYWAY


@pytest.mark.parametrize("name", ["adapter_model.safetensors", "adapter_model.bin"])
def test_an_adapter_is_not_ignored(source, tmp_path, name):
    add_files(source, name, "adapter_config.json")
    assert_refused(run_cli("quantize", source, tmp_path / "out"), name, "merged")
    with pytest.raises(moeq.Error, match="adapter"):
        moeq.load_experts(source)
    (source / name).unlink()
    assert moeq.load_experts(source).num_experts == 6
    (source / "config.json").unlink()
    assert_refused(run_cli("inspect", source), "adapter_config.json")
