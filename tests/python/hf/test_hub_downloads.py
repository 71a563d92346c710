"""What is asked of the Hub, and when. It is a mock on the loopback address."""

import json
import shutil

import huggingface_hub
import moeq
import pytest
import torch
from formats import FORMATS
from helpers import DATA, assert_refused, cli, edited, inspect, run_cli
from moeq._engines.served import ServedCheckpoint
from moeq._hub import Place
from moeq._sources import find_checkpoint

NAME = "lab/moe"
TOKENS = torch.tensor([[3, 5, 7]])
STORED = sorted(path.parent for path in DATA.rglob("config.json"))


def logits(*arguments, **settings):
    return moeq.load_model(*arguments, **settings)(TOKENS).logits


def assert_inspected_from_headers(hub, folder):
    name = f"lab/model-{len(hub.tokens)}"
    hub.add(name, folder)
    assert inspect(name) == inspect(folder), folder
    assert not hub.weights_sent()


@pytest.mark.parametrize("name", FORMATS)
def test_inspect_downloads_no_weight(hub, in_format, name):
    assert_inspected_from_headers(hub, in_format(name))


def test_nor_of_what_releases_and_other_tools_wrote(hub):
    assert len(STORED) > 15
    for folder in STORED:
        assert_inspected_from_headers(hub, folder)


def test_nor_of_the_external_fixtures(hub, shared):
    for config in sorted((shared / "fixtures" / "compressed-tensors").rglob("config.json")):
        assert_inspected_from_headers(hub, config.parent)


def test_a_dry_run_downloads_no_weight(hub, tiny):
    hub.add(NAME, tiny(shard_size="300KB"))
    assert cli("quantize", NAME, "out", "--dry-run") == cli("quantize", tiny(), "out", "--dry-run")
    assert not hub.weights_sent()


def _cut(tensors):
    name = "model.layers.1.mlp.experts.4.up_proj.weight"
    tensors[name] = tensors[name][:-1]


@pytest.mark.parametrize(
    ("flaw", "words"),
    [
        ({"config": lambda c: c.update(model_type="llama")}, "lab/moe/config.json: .*llama"),
        ({"tensors": _cut}, r"lab/moe/model.safetensors: .*experts\.4\.up_proj"),
    ],
    ids=["family", "shape"],
)
def test_a_bad_model_is_refused_before_its_download(hub, tiny, tmp_path, flaw, words):
    hub.add(NAME, edited(tiny(), tmp_path / "bad", **flaw))
    for load in (moeq.load_model, lambda name: moeq.load_experts(name, 1)):
        with pytest.raises(moeq.Error, match=f"^{words}"):
            load(NAME)
    for command in (["quantize", NAME, "out"], ["verify", NAME], ["chat", NAME]):
        assert_refused(run_cli(*command), "lab/moe/")
    assert not hub.weights_sent()


@pytest.mark.parametrize(
    ("arguments", "word"),
    [
        (["quantize", NAME, "out", "--scheme", "w3a3"], "w3a3"),
        (["quantize", NAME, "out", "--ignore", "model.layer"], "model.layer"),
        (["quantize", NAME, "out", "--format", "fastdeploy"], "ernie4_5_moe"),
        (["quantize", NAME, "out", "--bits", 3], "at least"),
        (["quantize", NAME, "out", "--calibration", "absent.txt"], "absent.txt"),
        (["quantize", NAME, "full"], "full"),
        (["convert", NAME, "out"], "moeq quantize"),
        (["generate", NAME, "--prompt", "5", "--quantization", "w3a3"], "w3a3"),
    ],
)
def test_a_bad_request_is_refused_before_the_download(hub, tiny, tmp_path, arguments, word):
    hub.add(NAME, tiny())
    (tmp_path / "full" / "old").mkdir(parents=True)
    assert_refused(run_cli(*arguments), word)
    assert not hub.weights_sent()


def test_an_adapter_or_pickled_weights_are_refused_before_the_download(hub, tiny, tmp_path):
    folder = edited(tiny(), tmp_path / "model")
    hub.add(NAME, folder)
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert_refused(run_cli("verify", NAME), "lab/moe: found no weights")
    (folder / "pytorch_model.bin").rename(folder / "adapter_model.bin")
    assert_refused(run_cli("verify", NAME), "found an adapter")
    assert {*hub.whole_files} == {"config.json", "generation_config.json"}


@pytest.mark.parametrize("serves_ranges", [True, False])
def test_a_good_model_is_downloaded_once(hub, tiny, serves_ranges):
    hub.add(NAME, tiny())
    hub.serves_ranges = serves_ranges
    assert torch.equal(logits(NAME), logits(tiny()))
    hub.requests.clear()
    logits(NAME)
    assert hub.weights_sent() == ["model.safetensors"]
    assert not any("safetensors" in path for path in hub.requests)


def test_an_export_that_needs_values_to_plan_gets_them(hub, in_format, tmp_path):
    cli("convert", in_format("w4a16-asym"), tmp_path / "packed")
    hub.add(NAME, tmp_path / "packed")
    for source, target in ((NAME, "remote"), (tmp_path / "packed", "local")):
        cli("convert", source, target, "--format", "compressed-tensors")
    assert inspect("remote") == inspect("local")


def test_the_download_has_code_drafts_templates_and_terms_but_no_second_weights(
    hub, tiny, tmp_path
):
    folder = edited(tiny(), tmp_path / "model")
    wanted = {"modeling_moe.py", "mtp.safetensors", "additional_chat_templates/tools.jinja"}
    wanted |= {"adapter_config.json", "tokenizer.model.v3", "NOTICE", "MODEL_LICENSE", "licence"}
    others = {"pytorch_model.bin", "consolidated.safetensors", "fp8/model.safetensors", "a.gguf"}
    usual = {path.name for path in folder.iterdir()}
    for name in wanted | others:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(name)
    hub.add(NAME, folder)
    find_checkpoint(NAME)
    assert {*hub.whole_files} == usual | wanted


@pytest.fixture
def elsewhere(hub, tiny, tmp_path):
    """Another model lies in a subfolder of a branch, behind a token."""
    hub.add(NAME, tiny(), token="hf_secret")
    branch = edited(tiny(), tmp_path / "branch")
    shutil.copytree(tiny("mixtral", tokenizer=True), branch / "small" / "v[2]")
    hub.add(NAME, branch, "old", token="hf_secret")
    return {"revision": "old", "subfolder": "small/v[2]", "token": "hf_secret", "cache_dir": "own"}


def test_load_model_takes_the_hubs_arguments(hub, tiny, tmp_path, elsewhere):
    expected = logits(tiny("mixtral", tokenizer=True))
    assert torch.equal(logits(NAME, **elsewhere), expected)
    assert hub.weights_sent() == ["small/v[2]/model.safetensors"]
    assert not (tmp_path / "cache").exists()

    hub.requests.clear()
    assert torch.equal(logits(NAME, **elsewhere, local_files_only=True), expected)
    with pytest.raises(moeq.Error, match="local_files_only"):
        logits(NAME, **elsewhere | {"revision": "main"}, local_files_only=True)
    assert not hub.requests
    assert torch.equal(logits(tmp_path / "branch", subfolder="small/v[2]"), expected)


def test_the_commands_take_them_too(tiny, tmp_path, elsewhere):
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in elsewhere.items()]
    assert json.loads(cli("inspect", NAME, *flags, "--json"))["model_type"] == "mixtral"
    cli("quantize", NAME, "out", *flags)
    assert "hf_secret" not in (tmp_path / "out" / "README.md").read_text()
    assert cli("generate", NAME, "--prompt", "5", "--max-new-tokens", 1, *flags)

    of_source = [
        f.replace("--rev", "--against-rev").replace("--sub", "--against-sub") for f in flags
    ]
    assert "Experts: 12" in cli("verify", "out", "--against", NAME, "--weights-only", *of_source)
    (tmp_path / "text").write_text("5 6 7 8")
    assert "KL" in cli("eval", "out", "--against", NAME, "--text", "text", *of_source)


def test_no_message_shows_a_token(elsewhere):
    for flags in (
        ["--token", "hf_wrong"],
        ["--token", "hf_wrong\n"],
        ["--token=hf_wrong", "--token=b"],
    ):
        result = run_cli("inspect", NAME, *flags)
        assert result.code != 0
        assert "hf_wrong" not in result.err
    assert "hf_secret" not in repr(Place(**elsewhere))


def test_inspecting_a_newer_commit_leaves_the_cached_one_usable(hub, tiny, monkeypatch):
    hub.add(NAME, tiny())
    snapshot = find_checkpoint(NAME)
    hub.folders[NAME, "main"] = hub.folders[NAME, hub.add(NAME, tiny("mixtral"), "next")]
    assert inspect(NAME)["model_type"] == "mixtral"
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert find_checkpoint(NAME) == snapshot


def test_an_engine_may_pass_a_revision_with_the_folder_that_it_led_to(hub, tiny):
    hub.add(NAME, tiny(), "old")
    folder = ServedCheckpoint.find(NAME, Place("old"), None).folder
    assert ServedCheckpoint.find(str(folder), Place("old"), None).folder == folder


def test_a_place_that_cannot_be_meant_is_refused(tiny):
    with pytest.raises(moeq.Error, match="revision 'old' for a folder"):
        moeq.load_model(tiny(), revision="old")
    for outside in ("../other", "/etc"):
        with pytest.raises(moeq.Error, match=r"^subfolder: found"):
            moeq.load_model(tiny(), subfolder=outside)


def test_a_folder_of_headers_gives_no_values(tiny, tmp_path):
    folder = edited(tiny(), tmp_path / "model")
    (folder / moeq._core.HEADERS_ONLY_FILE).touch()
    assert_refused(run_cli("quantize", folder, tmp_path / "out"), moeq._core.HEADERS_ONLY_FILE)
