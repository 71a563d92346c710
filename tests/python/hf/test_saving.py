"""save_pretrained writes what the model holds, and num_parameters counts it."""

import gc
import shutil
import weakref

import moeq
import pytest
import torch
import transformers
from formats import FORMATS
from helpers import assert_same_tensors, cli, edited, inspect, read_config, read_tensors
from processes import run_ranks
from tiny_models import FAMILIES, save_tokenizer

TOKENS = torch.tensor([[3, 5, 7]])
MIXED = {"quantization": "mix_quant", "moe_quant_type": "w4afp8", "hadamard_block_size": 32}
MIXED |= {"dense_quant_type": "block_wise_fp8"}


def assert_reloads(model, folder):
    cli("verify", folder)
    assert inspect(folder)["format"] == "moeq"
    again = moeq.load_model(folder, model.device)
    tokens = TOKENS.to(model.device)
    assert torch.equal(again(tokens).logits, model(tokens).logits)


@pytest.mark.parametrize("family", FAMILIES)
def test_quantizing_at_load_and_saving_gives_the_commands_tensors(tiny, tmp_path, family, device):
    cli("quantize", tiny(family), tmp_path / "command")
    moeq.load_model(tiny(family), device, "w4afp8").save_pretrained(tmp_path / "saved")
    found, expected = (read_tensors(tmp_path / name) for name in ("saved", "command"))
    # transformers keeps some small tensors in fp32.
    assert_same_tensors(found, {name: t.to(found[name].dtype) for name, t in expected.items()})
    names = {path.name for path in (tmp_path / "saved").iterdir()}
    assert names == {"config.json", "generation_config.json", "model.safetensors"}
    assert str(tiny(family)) not in (tmp_path / "saved" / "config.json").read_text()


@pytest.mark.parametrize("name", FORMATS)
def test_a_model_of_any_format_is_saved_packed(in_format, tmp_path, name):
    model = moeq.load_model(in_format(name))
    model.save_pretrained(tmp_path, max_shard_size="200KB")
    assert (tmp_path / "model.safetensors.index.json").exists()
    assert_reloads(model, tmp_path)


def test_what_was_changed_is_saved_even_if_the_source_is_gone(tiny, tmp_path, device):
    source = edited(tiny(), tmp_path / "source")
    model = moeq.load_model(source, device, MIXED, dtype=torch.float16, num_experts_per_tok=3)
    shutil.rmtree(source)
    model.resize_token_embeddings(100)
    model.model.norm.weight.data.mul_(2)
    model.model.layers[0].mlp.experts.update(1, model.model.layers[1].mlp.experts, 4)
    model.generation_config.max_new_tokens = 7
    model.save_pretrained(tmp_path / "saved")
    assert_reloads(model, tmp_path / "saved")
    assert moeq.load_model(tmp_path / "saved").generation_config.max_new_tokens == 7


def test_a_model_from_from_pretrained_is_saved_too(tiny, tmp_path):
    cli("quantize", tiny(tie_word_embeddings=True), tmp_path / "packed")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "packed")
    model.save_pretrained(tmp_path / "saved")
    assert_same_tensors(read_tensors(tmp_path / "saved"), read_tensors(tmp_path / "packed"))


def test_a_tokenizer_may_be_there_first_but_no_checkpoint_is_overwritten(tiny, tmp_path):
    model = moeq.load_model(tiny(), quantization="w8a8")
    save_tokenizer(tmp_path)
    model.save_pretrained(tmp_path)
    assert cli("generate", tmp_path, "--prompt", "5", "--max-new-tokens", 1)
    with pytest.raises(moeq.Error, match="found a checkpoint there"):
        model.save_pretrained(tmp_path)


def test_what_cannot_be_saved_as_it_is_leaves_nothing(tiny, tmp_path):
    model = moeq.load_model(tiny(), quantization="w8a8")
    with pytest.raises(moeq.Error, match="found a part of a model"):
        model.model.save_pretrained(tmp_path)
    with pytest.raises(moeq.Error, match=r"^variant: found"):
        model.save_pretrained(tmp_path, variant="fp8")
    model.config.hidden_act = "gelu"
    with pytest.raises(moeq.Error, match=r"found experts .* expected the config's|hidden_act"):
        model.save_pretrained(tmp_path)
    model.config.hidden_act = "silu"
    model.model.norm.weight.data[0] = torch.nan
    with pytest.raises(moeq.Error, match=r"model\.norm\.weight: found NaN"):
        model.save_pretrained(tmp_path)
    assert not [*tmp_path.iterdir()]


def _save_a_share(rank, ranks, source, target):
    model = moeq.load_model(source, parallel=moeq.ExpertParallel())
    with pytest.raises(moeq.Error, match="one rank's experts"):
        model.save_pretrained(target)


def test_a_rank_does_not_save_its_share_as_the_model(tiny, tmp_path):
    run_ranks(2, _save_a_share, tiny(), tmp_path)


def test_other_models_are_saved_as_ever(tiny, tmp_path):
    moeq.load_model(tiny())
    transformers.AutoModelForCausalLM.from_pretrained(tiny()).save_pretrained(tmp_path)
    assert "quantization_config" not in read_config(tmp_path)
    assert_same_tensors(read_tensors(tmp_path), read_tensors(tiny()))


@pytest.mark.parametrize("settings", [{}, {"exclude_embeddings": True}])
def test_the_parameters_are_those_of_the_float_model(tiny, settings):
    plain = transformers.AutoModelForCausalLM.from_pretrained(tiny("glm4_moe"))
    model = moeq.load_model(tiny("glm4_moe"), quantization=MIXED)
    assert model.num_parameters(**settings) == plain.num_parameters(**settings)
    assert model.model.num_parameters(**settings) == plain.model.num_parameters(**settings)
    assert model.num_parameters(only_trainable=True) == 0


def test_a_model_that_is_dropped_frees_its_experts_at_once(tiny):
    model = moeq.load_model(tiny())
    gc.collect()
    blocks = weakref.ref(model.model.layers[0].mlp.experts.blocks)
    del model
    assert blocks() is None
