"""Decoding in a CUDA graph gives what eager decoding does."""

import warnings
from functools import partial

import moeq
import pytest
import torch
import transformers
from all_families import random_model
from helpers import assert_refused, row_distances, run_cli
from moeq import _core
from moeq._cli.answering import continue_text
from moeq._hf import decoding
from tiny_models import FAMILIES, save_tiny_model, save_tokenizer
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

STEPS = 12
PROMPTS = torch.randint(3, 96, (2, 6), generator=torch.Generator().manual_seed(0))
MASK = torch.tensor([[1] * 6, [0, 0, 1, 1, 1, 1]])


class Recording(TorchDispatchMode):
    """Like a graph, it repeats the operations on the same memory, and runs none of the model."""

    def __init__(self):
        super().__init__()
        self.calls, self.before = [], []

    def __torch_dispatch__(self, operator, types, arguments=(), settings=None):
        for value, declared in zip(arguments, operator._schema.arguments, strict=False):
            if declared.is_write:
                self.before.append((value, value.clone()))
        result = operator(*arguments, **(settings or {}))
        self.calls.append((operator, arguments, settings or {}, result))
        return result


def capture_on_cpu(step, device):
    with Recording() as recording:
        output = step()
    for tensor, values in reversed(recording.before):
        tensor.copy_(values)

    def replay():
        made = {}
        for operator, arguments, settings, result in recording.calls:
            new = tree_map_only(torch.Tensor, lambda t: made.get(id(t), t), (arguments, settings))
            pairs = zip(tree_leaves(result), tree_leaves(operator(*new[0], **new[1])), strict=True)
            made.update((id(old), value) for old, value in pairs)
        return tree_map_only(torch.Tensor, lambda t: made.get(id(t), t), output)

    return replay


@pytest.fixture
def load(device, monkeypatch):
    """Gives a model, which counts the calls of its embedding."""
    if device == "cpu":
        monkeypatch.setattr(decoding, "capture", capture_on_cpu)
        monkeypatch.setattr("moeq._hf.loading.check_decoding", lambda *_: None)

    def load(folder, mode):
        model = moeq.load_model(folder, device, dtype=torch.float32, decoding=mode)
        if device == "cpu" and hasattr(model.get_compiled_call, "func"):
            model._valid_auto_compile_criteria = lambda *_: True
        model.calls = []
        model.get_input_embeddings().register_forward_hook(lambda *_: model.calls.append(1))
        return model

    return load


def logits_of(model, **settings):
    """The tokens are forced, so that a near tie cannot part two runs."""
    output = model.generate(
        PROMPTS.to(model.device),
        attention_mask=MASK.to(model.device),
        max_new_tokens=STEPS,
        do_sample=False,
        prefix_allowed_tokens_fn=lambda row, so_far: [3 + (7 * len(so_far) + row) % 90],
        return_dict_in_generate=True,
        output_logits=True,
        **settings,
    )
    return torch.stack(output.logits).cpu()


def saved(family, folder):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {family}")
    if family in ("aria_text", "longcat_flash") and transformers.__version__.startswith("5.17"):
        pytest.skip(f"transformers 5.17 has other experts for {family}")
    if family in FAMILIES:
        save_tiny_model(folder, family)
    else:
        # The text outgrows this window.
        window = {"sliding_window": 8} if family == "gpt_oss" else {}
        random_model(family, **window).bfloat16().save_pretrained(folder)
    return folder


def outcome(load, folder, mode):
    """How often the model ran, and why it was not replayed."""
    expected = logits_of(load(folder, "eager"))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = logits_of(model := load(folder, mode))
    assert row_distances(found, expected).max() < 0.01
    return len(model.calls), [str(w.message) for w in caught if "CUDA graph" in str(w.message)]


# The prompt, the first step and the capture.
REPLAYED = 3, []
POPULAR = ["qwen3_moe", "deepseek_v3", "mixtral", "gpt_oss", "qwen3_next", "qwen3_vl_moe"]


@pytest.mark.parametrize("family", POPULAR)
def test_a_step_is_replayed(family, load, tmp_path):
    assert outcome(load, saved(family, tmp_path), "graph") == REPLAYED


def test_a_shorter_text_may_follow_a_longer_one(load, tmp_path):
    model = load(saved("gpt_oss", tmp_path), "graph")
    expected = logits_of(model)
    model.generate(PROMPTS.repeat(1, 4).to(model.device), max_new_tokens=3)
    assert row_distances(logits_of(model), expected).max() < 0.01


@pytest.mark.parametrize("ends", [False, True])
def test_a_text_in_rounds_is_the_text_in_one(ends, load, tiny, tmp_path, capsys):
    model = load(tiny(), "graph")
    save_tokenizer(tmp_path)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    prompt = PROMPTS[:1].to(model.device)

    def printed(first_round):
        tokens = continue_text(model, tokenizer, prompt, 11, first_round, prints=True)
        return len(tokens), capsys.readouterr().out

    whole = model.generate(prompt, max_new_tokens=11, do_sample=False, eos_token_id=-1)[
        0, 6:
    ].tolist()
    # The second round, of four tokens after two, then ends on it.
    model.generation_config.eos_token_id = whole[5] if ends else None
    count, text = printed(11)
    assert count == (whole.index(whole[5]) + 1 if ends else 11)
    assert printed(2) == (count, text)


@pytest.mark.parametrize("family", ["minimax", "deepseek_v32"])
def test_a_cache_that_no_graph_can_follow_is_told_of(family, load, tmp_path):
    calls, [reason] = outcome(load, saved(family, tmp_path), "graph")
    assert calls == STEPS
    assert "cache" in reason.partition(":")[2]


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize("family", [name for name in _core.families() if name not in POPULAR])
def test_every_other_family_is_replayed_or_says_why_not(family, load, tmp_path):
    calls, reasons = outcome(load, saved(family, tmp_path), "graph")
    assert (calls, reasons) == REPLAYED or len(reasons) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_a_step_that_waits_for_the_gpu_runs_eagerly(load, tiny):
    def load_waiting(folder, mode):
        model = load(folder, mode)
        model.lm_head.register_forward_hook(lambda _, __, logits: logits + logits.sum().item())
        return model

    _, [reason] = outcome(load_waiting, tiny(), "graph")
    assert "cannot be captured" in reason
    assert torch.randn(4, device="cuda").isfinite().all()
    assert outcome(load, tiny(), "graph") == REPLAYED


def test_one_compiled_layer_serves_all_layers_and_steps(load, tmp_path, device, monkeypatch):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("inductor" if device == "cuda" else "eager")
    counting = partial(torch.compile, backend=counter)
    monkeypatch.setattr(torch, "compile", lambda run, options: counting(run))
    if device == "cpu":
        # torch.compile leaves code alone under a dispatch mode.
        monkeypatch.setattr(decoding, "capture", lambda step, _: step)
    _, reasons = outcome(load, saved("qwen2_moe", tmp_path), "compile")
    assert (counter.frame_count, reasons) == (1, [])


@pytest.mark.gpu
def test_compiled_decoding_stays_in_a_graph_at_another_batch_size(tiny, recwarn):
    torch.compiler.reset()
    model = moeq.load_model(tiny(), "cuda", quantization="w4a16", decoding="compile")
    for shape in ((2, 5), (1, 9)):
        model.generate(
            torch.randint(3, 96, shape, device="cuda"), min_new_tokens=4, max_new_tokens=4
        )
    assert not [warning for warning in recwarn if "CUDA graph" in str(warning.message)]


@pytest.mark.parametrize(
    ("mode", "words"), [("fast", "expected one of eager, graph, compile"), ("graph", "one GPU")]
)
def test_a_decoding_that_cannot_be_had_is_refused(tiny, mode, words):
    with pytest.raises(moeq.Error, match=words):
        moeq.load_model(tiny(), decoding=mode)


def test_the_command_does_not_compile_for_the_cpu(tiny):
    result = run_cli("generate", tiny(), "--prompt", "5", "--device", "cpu", "--compile")
    assert_refused(result, "compile", "one GPU")
