import os

import pytest
from huggingface_hub import snapshot_download
from tiny_models import save_tiny_model, save_tokenizer

# No engine may look for anything beyond this machine.
os.environ.update(
    VLLM_TARGET_DEVICE="cpu",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    VLLM_HOST_IP="127.0.0.1",
    SGLANG_USE_CPU_ENGINE="1",
    SGLANG_HOST_IP="127.0.0.1",
    SGLANG_NCCL_SO_PATH="none",
    GLOO_SOCKET_IFNAME="lo",
    OMP_NUM_THREADS="1",
)

TEMPLATE = "{% for message in messages %}{{ message.content }} {% endfor %}"
LOG_CHOICES = """
import wrapt

@wrapt.when_imported("moeq._torch.routing")
def log(module):
    def logged(plain, _, arguments, settings):
        with open({log!r}, "a") as file:
            print(arguments[4].shared_experts, file=file)
        return plain(*arguments, **settings)

    wrapt.wrap_function_wrapper(module, "choose_experts", logged)
"""
YARN = {
    "rope_type": "yarn",
    "rope_theta": 10000.0,
    "factor": 4.0,
    "original_max_position_embeddings": 32,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}


@pytest.fixture
def tiny(tmp_path):
    def make(family, size=384, **options):
        folder = tmp_path / family
        sizes = {"hidden": 256, "size": size, "intermediate_size": 256, "num_attention_heads": 4}
        if family in ("granitemoe", "mixtral"):
            del sizes["intermediate_size"]
        if family in ("qwen3_moe", "glm4_moe"):
            sizes["head_dim"] = 64
        if family == "glm4_moe":
            sizes["routed_scaling_factor"] = 2.5
        if family == "deepseek_v3":  # vLLM's attention takes only the real model's head sizes.
            heads = {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
            sizes |= heads | {"num_key_value_heads": 4, "q_lora_rank": 128, "kv_lora_rank": 512}
            sizes["rope_parameters"] = YARN
        save_tiny_model(folder, family, max_position_embeddings=128, **sizes | options)
        save_tokenizer(folder, chat_template=TEMPLATE)
        return folder

    return make


@pytest.fixture
def at_start(tmp_path, monkeypatch):
    """Makes each of a server's processes run some code first."""
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)

    def add(code):
        with (tmp_path / "sitecustomize.py").open("a") as file:
            file.write(code)

    return add


@pytest.fixture
def routed_choices(at_start, tmp_path):
    """Returns a function that gives how many shared experts moeq's top k has ever appended."""
    log = tmp_path / "choices"
    log.touch()
    at_start(LOG_CHOICES.format(log=str(log)))
    return lambda: {*map(int, log.read_text().split())}


@pytest.fixture
def granite():
    return snapshot_download("ibm-granite/granite-3.1-1b-a400m-instruct")
