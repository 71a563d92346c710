"""load_model takes the checkpoint that the core reads, whatever else transformers would pick up."""

import json

import moeq
import pytest
import torch
import transformers
from helpers import cli, edited

TOKENS = torch.tensor([[3, 5, 7]])


@pytest.mark.parametrize(
    "argument",
    [
        {"proxies": {}},
        {"use_safetensors": False},
        {"variant": "fp16"},
        {"device_map": "balanced"},
        {"device_map": {"model": "cpu", "lm_head": "disk"}},
        {"state_dict": {}},
    ],
    ids=lambda argument: next(iter(argument)),
)
def test_an_argument_that_the_experts_would_not_follow_is_refused(tiny, argument):
    with pytest.raises(moeq.Error, match=f"^{next(iter(argument))}: found"):
        moeq.load_model(tiny(), **argument)


def test_the_arguments_that_people_pass_are_taken(tiny, device):
    expected = moeq.load_model(tiny(), device)
    usual = {"trust_remote_code": True, "use_safetensors": True, "low_cpu_mem_usage": True}
    usual |= {"torch_dtype": "auto", "revision": "main", "local_files_only": True, "token": None}
    for device_map in (device, torch.device(device), {"": device}, {"a": device, "b": device}):
        model = moeq.load_model(tiny(), device_map=device_map, **usual)
        tokens = TOKENS.to(device)
        assert torch.equal(model(tokens).logits, expected(tokens).logits)


def test_the_automatic_device_is_the_gpu_if_there_is_one(tiny):
    expected = "cuda" if torch.cuda.is_available() else "cpu"
    assert moeq.load_model(tiny(), device_map="auto").device.type == expected


@pytest.mark.gpu
def test_two_devices_are_refused(tiny):
    with pytest.raises(moeq.Error, match="found cpu and 0, expected one device"):
        moeq.load_model(tiny(), "cpu", device_map={"": 0})


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])
def test_a_file_of_another_name_is_no_part_of_it(tiny, tmp_path, family):
    source = edited(tiny(family), tmp_path / "source")
    (source / "shard-00001-model-00001-of-00001.safetensors").write_text("no tensors")
    (source / "generation_config.json").write_text(json.dumps({"max_new_tokens": 3}))
    model = moeq.load_model(source)
    assert torch.equal(model(TOKENS).logits, moeq.load_model(tiny(family))(TOKENS).logits)
    assert model.generation_config.max_new_tokens == 3


@pytest.mark.parametrize("name", ["generation_config.json", "model.safetensors.index.json"])
def test_a_byte_order_mark_changes_nothing(tiny, tmp_path, name):
    source = edited(tiny(shard_size="1MB"), tmp_path / "source")
    (source / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 9]}))
    (source / name).write_text((source / name).read_text(), "utf-8-sig")
    model = moeq.load_model(source)
    assert torch.equal(model(TOKENS).logits, moeq.load_model(tiny())(TOKENS).logits)
    assert model.generation_config.eos_token_id == [2, 9]


@pytest.mark.parametrize("text", ['{"eos_token_id": 9,}', "[9]", ""])
def test_broken_generation_settings_are_refused(tiny, tmp_path, text):
    source = edited(tiny(), tmp_path / "source")
    (source / "generation_config.json").write_text(text)
    with pytest.raises(moeq.Error, match=r"generation_config\.json: .*expected"):
        moeq.load_model(source)


def test_only_the_caller_turns_on_kernels_from_the_hub(tiny, monkeypatch):
    asked = []
    monkeypatch.setattr(
        transformers.PreTrainedModel, "set_use_kernels", lambda _, on, *rest: asked.append(on)
    )
    moeq.load_model(tiny())
    moeq.load_model(tiny(), use_kernels=True)
    assert asked == [False, True]


def test_the_checkpoint_is_opened_once(tiny, monkeypatch):
    source, opened, open_model = tiny(), [], moeq._core.Model
    monkeypatch.setattr(
        moeq._core, "Model", lambda path, request: opened.append(path) or open_model(path, request)
    )
    moeq.load_model(source, quantization="w4afp8")
    assert opened == [source]


@pytest.fixture
def packed(tiny, tmp_path):
    cli("quantize", tiny(), tmp_path / "packed")
    return tmp_path / "packed"


def test_a_failed_load_leaves_no_checkpoint_to_the_next(tiny, packed):
    expected = moeq.load_model(packed)
    with pytest.raises(TypeError, match="no_such_argument"):
        moeq.load_model(tiny(), no_such_argument=1)
    found = transformers.AutoModelForCausalLM.from_pretrained(packed)
    assert torch.equal(found(TOKENS).logits, expected(TOKENS).logits)


def test_a_state_dict_is_refused_in_place_of_a_folder(packed):
    config = transformers.AutoConfig.from_pretrained(packed)
    with pytest.raises(moeq.Error, match="found a state dict, expected a checkpoint folder"):
        transformers.Qwen3MoeForCausalLM.from_pretrained(None, config=config, state_dict={})
