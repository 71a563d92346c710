"""Sources that are Hub names. The Hub is a mock, or switched off."""

import json
import shutil
from unittest import mock

import huggingface_hub
import pytest
from helpers import assert_refused, run_cli
from moeq._sources import find_checkpoint


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "cache"


def fill_cache(cache, source, uncached):
    commit, repository = "a" * 40, cache / "models--lab--moe"
    snapshot = shutil.copytree(source, repository / "snapshots" / commit)
    names = [*(path.name for path in snapshot.iterdir()), *uncached]
    tree = {"format_version": 1, "files": {n: {"size": 1, "blob_id": "b" * 40} for n in names}}
    for name, text in {"refs/main": commit, f"trees/{commit}.json": json.dumps(tree)}.items():
        (repository / name).parent.mkdir()
        (repository / name).write_text(text)
    return snapshot


def test_a_mistyped_path_is_not_sent(tmp_path):
    (tmp_path / "runs").mkdir()
    with mock.patch("huggingface_hub.HfApi.model_info") as ask:
        assert_refused(run_cli("inspect", "runs/secret"), "runs/secret", "runs is a folder")
    ask.assert_not_called()


def test_a_cached_model_opens_beside_a_folder_of_its_owners_name(tiny, cache, tmp_path):
    snapshot = fill_cache(cache, tiny(), [])
    (tmp_path / "lab").mkdir()
    assert find_checkpoint("lab/moe") == snapshot


def test_a_cached_model_opens_offline_without_its_side_files(tiny, cache):
    snapshot = fill_cache(cache, tiny(shard_size="300KB"), ["NOTICE", "modeling.py", "merges.txt"])
    assert find_checkpoint("lab/moe") == snapshot
    result = run_cli("quantize", "lab/moe", "out")
    assert result.code == 0
    assert ("NOTICE" in result.err) == hasattr(huggingface_hub.errors, "IncompleteSnapshotError")


def test_half_a_download_is_refused(tiny, cache):
    snapshot = fill_cache(cache, tiny(shard_size="300KB"), [])
    shard = max(snapshot.glob("*.safetensors"))
    shard.unlink()
    assert_refused(run_cli("verify", "lab/moe"), shard.name)


def test_the_hubs_advice_stays_whole():
    advice = f"401 Client Error. {'Request ID: 0123456789. ' * 12}\n\nAccept the terms and log in."
    with mock.patch("huggingface_hub.HfApi.model_info", side_effect=OSError(advice)):
        result = run_cli("inspect", "lab/gated")
    assert_refused(result, "lab/gated", "401 Client Error", "Accept the terms and log in.")
