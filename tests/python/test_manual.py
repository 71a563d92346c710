"""The examples of the README, the manual and `--help`. Tiny models stand in for the named ones."""

import io
import json
import os
import re
import shlex
import shutil
import sys
from pathlib import Path
from unittest import mock

import moeq
import pytest
import torch
from helpers import cli, edited, random_experts, random_inputs
from moeq._bench import workloads
from moeq._bench.timing import Roofline
from moeq._cli import arguments
from moeq._cli.help import epilog
from processes import run_ranks
from tiny_models import save_tokenizer, write_text

ROOT = Path(__file__).resolve().parents[2]
PAGES = {path.stem: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
HUB_NAMES = ["ibm-granite/granite-3.1-1b-a400m-instruct", "Qwen/Qwen3-30B-A3B"]
TEMPLATE = "{% for m in messages %}{{ m.content }} 9 {% endfor %}"
# Their own tests run them, or they need a network, an engine or a GPU.
OTHER_PROGRAMS = {"pip", "cmake", "curl", "vllm", "sglang", "lm_eval", "torchrun", "python"}
BASE = {"quantization": "mix_quant", "moe_quant_type": "w4afp8", "hadamard_block_size": 512}
STORED = BASE | {"is_moe_quantized": True}
MODES = {
    2: STORED | {"moe_dynamic_quant": True, "is_permuted": False},
    3: STORED | {"moe_dynamic_quant": True},
    4: STORED,
    5: BASE | {"is_quantized": True, "dense_quant_type": "block_wise_fp8"},
}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.M | re.S)


def shell_lines():
    texts = [block.replace("\\\n", " ") for page in PAGES for block in blocks(page, "sh")]
    texts += [epilog(name).partition("examples:")[2] for name in arguments._COMMANDS]
    words = (shlex.split(line, comments=True) for text in texts for line in text.splitlines())
    return sorted({tuple(each) for each in words if each})


COMMANDS = [words[1:] for words in shell_lines() if words[0] == "moeq"]


@pytest.fixture(scope="module")
def files(tiny, tmp_path_factory):
    """All that an example may take to be there."""
    folder = tmp_path_factory.mktemp("manual")
    sizes = {"hidden": 128, "size": 512, "intermediate_size": 128, "moe_layer_start_index": 0}
    sizes["num_attention_heads"] = 1
    source = edited(tiny("ernie4_5_moe", **sizes, initializer_range=0.02), folder / "SRC")
    save_tokenizer(source, chat_template=TEMPLATE)
    cli("quantize", source, folder / "DIR", "--scheme", "w4a16")
    for name in ("DIR1", "DIR2", "granite-w4afp8"):
        (folder / name).symlink_to("DIR")
    for mode, settings in MODES.items():
        (folder / f"mode{mode}.json").write_text(json.dumps(settings))
    for name in ("MODE2", "MODE3"):
        config = folder / f"{name.lower()}.json"
        cli("quantize", source, folder / name, "--format", "fastdeploy", "--config", config)
    for name in ("text.txt", "README.md"):
        write_text(folder / name, torch.randint(96, (256,)))
    chat = [{"role": "user", "content": "5 6"}, {"role": "assistant", "content": "7 8 3"}]
    (folder / "chats.jsonl").write_text(f"{json.dumps({'messages': chat})}\n" * 32)
    return folder


@pytest.fixture
def workplace(files, hub, tmp_path, monkeypatch):
    shutil.copytree(files, tmp_path, symlinks=True, dirs_exist_ok=True)
    for name in HUB_NAMES:
        hub.add(name, files / "SRC")
    for name in workloads.MODELS:
        monkeypatch.setitem(workloads.MODELS, name, (128, 128, 4, 2))
    monkeypatch.setattr("moeq._bench.dense.SHAPES", [(128, 128)])
    monkeypatch.setattr("moeq._bench.experts.release_cached_memory", lambda: None)
    monkeypatch.setattr("moeq._bench.Roofline.measure", lambda _: Roofline(1e4, 1e6, 1e6))
    monkeypatch.setattr("moeq._torch.offload.free_bytes", lambda _: 2**40)  # As if on a GPU.
    monkeypatch.setattr("moeq._cli.source_runs.TOKENS", 256)
    monkeypatch.setattr(sys, "stdin", io.StringIO("5 6\n"))


def test_all_other_lines_are_of_known_programs_and_name_files_that_exist():
    assert len(COMMANDS) > 40
    for program, *words in shell_lines():
        assert program in {"moeq", *OTHER_PROGRAMS} or (ROOT / program).exists()
        assert all((ROOT / word).exists() for word in words if word.endswith(".py"))


@pytest.mark.parametrize("words", COMMANDS, ids=" ".join)
def test_a_command_runs(workplace, words):
    # These need data sets from the Hub, or 31 GB and a GPU. Their own tests run small ones.
    if "--tasks" in words or "offload" in words:
        options = vars(arguments.parse(words))
        assert options.get("tasks") or options["model"] == ["offload"]
        return
    if words[0] in ("quantize", "convert") and Path(words[2]).exists():
        Path(words[2]).rename("replaced")
    assert cli(*words).strip()


def run_python(page, names):
    for code in blocks(page, "python"):
        if not torch.cuda.is_available():
            code = code.replace('"cuda"', '"cpu"')
        exec(code, names)
        shutil.rmtree("DST", ignore_errors=True)


@pytest.mark.parametrize("page", ["README", "quantizing", "api", "offloading"])
def test_the_python_examples_run(workplace, tiny, page):
    device = "cuda" if page == "README" and torch.cuda.is_available() else "cpu"
    x, topk_ids, topk_weights = random_inputs(3, 128, 4, device=device)
    gate_up, down = random_experts(4, 128, 128)
    attention = "model.layers.0.self_attn"
    names = {name: f"{attention}.{name}" for name in ("q_proj", "k_proj", "v_proj", "o_proj")}
    names |= {"moeq": moeq, "torch": torch, "source": "SRC", "destination": "DST"}
    names |= {"path": tiny(hidden=128, size=256, num_experts=8), "layer": 1, "rank": 0, "ranks": 2}
    names |= {"x": x, "topk_ids": topk_ids, "topk_weights": topk_weights}
    names |= {"gate_up": gate_up, "down": down, "scratch": torch.empty(0, dtype=torch.uint8)}
    names["places"] = torch.tensor([-1, -1, -1, -1, 0, 1, 2, -1], dtype=torch.int32)
    run_python(page, names)
    assert names["model"].num_parameters() > 0


def run_on_a_rank(rank, ranks, folder):
    os.chdir(folder)
    loads = torch.rand(1, 256)
    names = {"moeq": moeq, "torch": torch, "path": "granite-w4afp8", "loads": loads}
    names |= {"new_loads": loads.flip(1), "tokens": torch.tensor([[5, 6]])}
    names["placement"] = torch.stack([torch.arange(18), torch.arange(14, 32)]).flip(0)
    # The test's ranks have their group already.
    own = {"init_process_group": mock.Mock(), "destroy_process_group": mock.Mock()}
    with mock.patch.multiple(torch.distributed, **own):
        run_python("expert-parallelism", names)
    assert names["plan"].shape == (1, 32, 9)


def test_the_examples_of_expert_parallelism_run(tiny, tmp_path):
    source = tiny(num_experts=32, size=32, max_position_embeddings=128)
    cli("quantize", source, tmp_path / "granite-w4afp8")
    run_ranks(2, run_on_a_rank, tmp_path)


def test_no_page_with_python_is_left_out():
    pages = {page for page in PAGES if blocks(page, "python")}
    assert pages == {"README", "quantizing", "api", "offloading", "expert-parallelism"}


def test_every_link_leads_to_a_file_and_a_heading():
    def anchors(path):
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    others = [*ROOT.glob("*.md"), ROOT / "benchmarks" / "README.md"]
    for page in {*PAGES.values(), *others}:
        for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name}: {file}"
            assert not anchor or anchor in anchors(target), f"{page.name}: {file}#{anchor}"
