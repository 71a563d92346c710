"""Calibration text that is no file: the model's own, and a data set's."""

import json

import moeq
import pytest
import torch
from helpers import assert_refused, assert_same_tensors, cli, edited, read_tensors, run_cli
from moeq._calibration.data_sets import names_data_set
from moeq._calibration.sampling import sample_windows
from tiny_models import save_tokenizer

TEMPLATE = "{% for m in messages %}91 92 {{ m.content }} 93 {% endfor %}"
LINES = [" ".join(map(str, row)) for row in torch.arange(3, 93).view(3, -1).tolist()]


@pytest.fixture(scope="module")
def opinionated(tiny, tmp_path_factory):
    """A random model whose next token is far from uniform."""
    folder = tmp_path_factory.mktemp("self") / "source"
    edited(tiny(), folder, tensors=lambda tensors: tensors["lm_head.weight"].mul_(4))
    save_tokenizer(folder, start="95", chat_template=TEMPLATE)
    return folder


@torch.no_grad()
def test_the_models_own_text_is_drawn_from_it_and_repeats(opinionated):
    state = torch.get_rng_state()
    windows = sample_windows(opinionated, 512, torch.device("cpu"))
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(windows, sample_windows(opinionated, 512, torch.device("cpu")))
    assert windows.shape == (8, 64)
    assert windows[:4, 0].tolist() == [95] * 4
    assert windows[4:, :2].tolist() == [[91, 92]] * 4

    model = moeq.load_model(opinionated, quantization="w4afp8", dtype=torch.float32)
    logits = model(windows).logits[:, 3:-1]
    predictions = torch.distributions.Categorical(logits=logits)
    entropy = float(predictions.entropy().mean())
    assert entropy < 3
    assert float(-predictions.log_prob(windows[:, 4:]).mean()) == pytest.approx(entropy, rel=0.25)


def test_calibrating_on_it_lowers_the_loss(opinionated, tmp_path):
    (text := tmp_path / "text.txt").write_text(" ".join(LINES * 12))
    cli("quantize", opinionated, tmp_path / "plain")
    cli(
        "quantize",
        opinionated,
        tmp_path / "self",
        "--calibration",
        "self",
        "--calibration-tokens",
        2048,
    )
    command = (
        "eval",
        tmp_path / "plain",
        tmp_path / "self",
        "--against",
        opinionated,
        "--text",
        text,
    )
    plain, calibrated = json.loads(cli(*command, "--json"))
    assert calibrated["kl"] < 0.9 * plain["kl"]


@pytest.fixture
def data_set(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets", reason="needs pip install 'moeq[tasks]'")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (folder := tmp_path / "set").mkdir()
    for split, texts in (("test", LINES[:1]), ("train", ["", *LINES])):
        datasets.Dataset.from_dict({"text": texts}).to_parquet(folder / f"{split}.parquet")
    return folder


@pytest.mark.parametrize(("suffix", "lines"), [("", LINES), ("::test", LINES[:1])])
def test_a_data_set_gives_what_its_records_give(tiny, data_set, tmp_path, suffix, lines):
    source = tiny(tokenizer=True, num_hidden_layers=1)
    (file := tmp_path / "records.json").write_text(json.dumps(lines))
    cli("quantize", source, tmp_path / "file", "--calibration", file)
    cli("quantize", source, tmp_path / "found", "--calibration", f"{data_set}{suffix}")
    assert_same_tensors(read_tensors(tmp_path / "found"), read_tensors(tmp_path / "file"))


def test_a_name_goes_to_the_library_with_its_config(tiny, data_set, tmp_path, monkeypatch):
    import datasets

    asked, load = [], datasets.load_dataset

    def from_the_folder(*names, **settings):
        asked.append(names)
        return load(str(data_set), **settings)

    monkeypatch.setattr(datasets, "load_dataset", from_the_folder)
    result = run_cli("quantize", tiny(), tmp_path / "out", "--calibration", "owner/name:en:dev")
    assert asked == [("owner/name", "en")]
    assert_refused(result, "owner/name:en:dev: found the split 'dev', expected one of train, test")


def test_what_may_be_a_mistyped_path_is_not_sent_to_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "texts").mkdir()
    (tmp_path / "texts:old").touch()
    assert not any(map(names_data_set, ["texts/mine", "text/a.txt", "mine", "a/b/c", "texts:old"]))
