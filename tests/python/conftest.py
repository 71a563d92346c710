import functools
import os
from pathlib import Path

import huggingface_hub
import pytest
import torch
from formats import MODEL, save_in_format
from hypothesis import settings
from mock_hub import MockHub, serving
from tiny_models import save_tiny_model

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("this machine has no GPU")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """With an empty cache, and `tmp_path` as the working folder."""
    mock, constants = MockHub(), huggingface_hub.constants
    with serving(mock) as address:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.chdir(tmp_path)
        yield mock


@pytest.fixture(scope="session")
def shared():
    """The folder of checkpoints that other tools wrote, which is not part of the repository."""
    path = Path(os.environ.get("MOEQ_SHARED", Path(__file__).resolve().parents[3] / "shared"))
    if not (path / "fixtures").is_dir():
        pytest.skip(f"the shared fixtures are not at {path}; MOEQ_SHARED names another place")
    return path


@pytest.fixture(scope="session")
def fixture_path(shared):
    return lambda name: shared / "fixtures" / "compressed-tensors" / f"qwen3moe-{name}"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives the folder of a small random float model. Tests that change it work on a copy."""

    @functools.cache
    def make(family="qwen3_moe", **options):
        folder = tmp_path_factory.mktemp(family)
        save_tiny_model(folder, family, **options)
        return folder

    return make


@pytest.fixture(scope="session")
def in_format(tiny, tmp_path_factory):
    """Gives the folder of one model in any of `formats.FORMATS`."""

    @functools.cache
    def make(name):
        source = tiny("ernie4_5_moe", **MODEL)
        return save_in_format(source, tmp_path_factory.mktemp(name) / "model", name)

    return make
