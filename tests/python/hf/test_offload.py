"""A model that is larger than its GPU gives what the resident one does."""

import copy
import re
import shutil
import threading
from functools import partial

import moeq
import pytest
import torch
from helpers import assert_refused, cli, random_inputs, replayable, run_cli, worst_row
from moeq import _core
from moeq._engines.placing import Placer
from moeq._torch import offload
from moeq._torch.cached import CachedExperts, hit_rate
from tiny_models import experts_of
from torch._dynamo.testing import CompileCounterWithBackend

EXPERTS, LAYERS, HIDDEN = 16, 4, 256
GIB = 2**30


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    """Its last layer has experts of two widths."""
    source = tiny(
        hidden=HIDDEN, size=128, num_experts=EXPERTS, num_hidden_layers=LAYERS, tokenizer=True
    )
    target = tmp_path_factory.mktemp("offload") / "model"
    cli("quantize", source, target, "--scheme", r"re:.*layers\.3\..*experts\.[15]\.=w8a8")
    return target


@pytest.fixture
def device(device, monkeypatch):
    """Without a GPU, the cache's rooms lie in the host's memory too."""
    if device == "cpu":
        monkeypatch.setattr(offload, "free_bytes", lambda _: 64 * GIB)
    return device


@pytest.fixture
def resident(folder, device):
    return moeq.load_model(folder, device)


def expert_bytes(model):
    return sum(experts_of(model, layer).blocks.nbytes for layer in range(LAYERS))


def dense_bytes(model):
    return sum(tensor.nbytes for tensor in model.parameters()) + 1024


def with_share(folder, resident, share, **settings):
    size = dense_bytes(resident) + int(share * expert_bytes(resident))
    model = moeq.load_model(folder, resident.device, gpu_memory=size, **settings)
    assert isinstance(experts_of(model, 0), CachedExperts)
    return model


def assert_same_logits(model, resident):
    # The longest fetches each layer's experts ahead.
    for shape in ((1, 1), (16, 40), (1, 1), (3, 5)):
        tokens = torch.randint(96, shape, device=model.device)
        assert torch.equal(model(tokens).logits, resident(tokens).logits), shape


@pytest.mark.parametrize("share", [0.07, 0.3, 0.9])
def test_any_budget_gives_the_same_bits(folder, resident, share):
    model = with_share(folder, resident, share)
    assert_same_logits(model, resident)
    assert 0 <= hit_rate(model) < 1
    assert hit_rate(resident) is None


@pytest.mark.parametrize("is_in_files", [False, True])
@pytest.mark.parametrize("cpu_assist", [False, True])
@pytest.mark.parametrize("tokens", [1, 12])
@pytest.mark.filterwarnings("ignore:.*stay in their files")
def test_a_graph_replays_any_routing(
    folder, resident, device, monkeypatch, tokens, cpu_assist, is_in_files
):
    if is_in_files:
        monkeypatch.setattr(offload, "pinnable_bytes", lambda: 0)
    model = with_share(folder, resident, 0.15, cpu_assist=cpu_assist)
    inputs = random_inputs(tokens, HIDDEN, EXPERTS, top_k=4, device=device)

    def step(model):
        return torch.cat([experts_of(model, layer)(*inputs) for layer in range(LAYERS)])

    replay = replayable(lambda: step(model), device)
    for skew in (1, 1, 4, 100, 1, 2):
        x, ids, weights = random_inputs(tokens, HIDDEN, EXPERTS, top_k=4, device=device)
        for fixed, new in zip(inputs, (x, ids // skew, weights), strict=True):
            fixed.copy_(new)
        assert worst_row(replay(), step(resident)) <= (0.1 if cpu_assist else 0)
    assert (experts_of(model, 0)._cache.counts().left_to_cpu > 0) == cpu_assist


@pytest.mark.gpu
@pytest.mark.parametrize("decoding", ["graph", "compile"])
def test_decoding_stays_in_one_graph(folder, decoding, recwarn):
    resident = moeq.load_model(folder, "cuda", decoding=decoding)
    model = with_share(folder, resident, 0.3, decoding=decoding)
    # The compiler rounds the rest of two models in two ways, so the experts get the same inputs.
    counts = torch.zeros(2, dtype=torch.int64, device="cuda")

    def compare(experts, _, inputs, y):
        counts[0].add_(len(y))
        counts[1].add_((y != experts(*inputs)).sum())

    for layer in range(LAYERS):
        experts_of(model, layer).register_forward_hook(
            partial(compare, experts_of(resident, layer))
        )
    prompt = torch.randint(3, 96, (1, 6), device="cuda")
    answers = [
        each.generate(prompt, min_new_tokens=20, max_new_tokens=20) for each in (model, resident)
    ]
    assert counts.tolist() == [LAYERS * (6 + 19), 0]
    assert decoding == "compile" or torch.equal(*answers)
    assert not [warning for warning in recwarn if "CUDA graph" in str(warning.message)]


@pytest.mark.gpu
def test_the_weights_on_the_gpu_keep_to_the_budget(folder):
    resident = moeq.load_model(folder, "cuda")
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    with_share(folder, resident, 0.3)
    # The cache itself is not PyTorch's.
    assert (
        torch.cuda.max_memory_allocated() - before
        < dense_bytes(resident) + expert_bytes(resident) / 4
    )


def test_one_compiled_function_serves_all_layers(folder, resident, device):
    model, counter = with_share(folder, resident, 0.3), CompileCounterWithBackend("aot_eager")
    run = torch.compile(lambda experts, *inputs: experts(*inputs), backend=counter, fullgraph=True)
    inputs = random_inputs(3, HIDDEN, EXPERTS, device=device)
    for layer in range(LAYERS):
        assert torch.equal(
            run(experts_of(model, layer), *inputs), experts_of(resident, layer)(*inputs)
        )
    assert counter.frame_count == 1


def test_threads_take_turns(folder, resident, device):
    model, found = with_share(folder, resident, 0.07), {}
    inputs = random_inputs(2, HIDDEN, EXPERTS, device=device)

    def work(layer):
        found[layer] = torch.stack([experts_of(model, layer)(*inputs) for _ in range(30)])

    threads = [threading.Thread(target=work, args=(layer,)) for layer in range(LAYERS)]
    for step in (threading.Thread.start, threading.Thread.join):
        [*map(step, threads)]
    assert all((found[n] == experts_of(resident, n)(*inputs)).all() for n in range(LAYERS))


def test_too_small_a_budget_is_refused_with_the_least_that_does(
    folder, resident, device, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr("moeq._hf.loading.read_tensor", None)
        with pytest.raises(
            moeq.Error, match=r"gpu_memory: found 100 KiB, .* and 2 experts"
        ) as error:
            moeq.load_model(folder, device, gpu_memory="100KiB")
    least = re.search(r"at least (\d+)MiB", str(error.value))[1]
    assert_same_logits(moeq.load_model(folder, device, gpu_memory=f"{least}MiB"), resident)
    with pytest.raises(moeq.Error, match="expected at least"):
        moeq.load_model(folder, device, gpu_memory=f"{int(least) - 1}MiB")


def test_a_model_that_does_not_fit_takes_what_is_free_and_says_so(
    folder, resident, device, monkeypatch
):
    assert not isinstance(
        experts_of(moeq.load_model(folder, device, gpu_memory="1TB"), 0), CachedExperts
    )
    free = dense_bytes(resident) + expert_bytes(resident) // 2
    monkeypatch.setattr(offload, "free_bytes", lambda _: free)
    with pytest.warns(UserWarning, match="so the experts stay on the host") as warnings:
        model = moeq.load_model(folder, device)
    assert sum("on the host" in str(each.message) for each in warnings) == 1
    assert_same_logits(model, resident)
    with pytest.raises(moeq.Error, match=r"found 1 GiB, expected at most the .* that are free"):
        moeq.load_model(folder, device, gpu_memory="1GiB")


def test_a_reserve_is_left_of_the_free_memory(resident):
    layout, size = experts_of(resident, 0)._layout, experts_of(resident, 0).blocks.nbytes
    with pytest.warns(UserWarning, match="behind a cache of 5 GiB"):
        found = offload.Offload().cache_bytes(
            [layout] * (20 * GIB // size), 2, GIB, 8 * GIB, 2 * GIB
        )
    assert found == 5 * GIB


def test_where_pinning_is_refused_the_experts_stay_in_their_files(folder, resident, monkeypatch):
    monkeypatch.setattr(_core.HostExperts, "pinned", lambda *_: None)
    with pytest.warns(UserWarning, match="refuses to pin them.*several times slower"):
        model = with_share(folder, resident, 0.07)
    assert_same_logits(model, resident)
    with pytest.raises(moeq.Error, match="stay in their files"):
        model.state_dict()


@pytest.mark.parametrize("device", ["cpu"], indirect=True)  # A GPU would be lost to the process.
@pytest.mark.filterwarnings("ignore:.*stay in their files")
def test_a_file_that_changes_gives_no_answer(folder, resident, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(offload, "pinnable_bytes", lambda: 0)
    model = with_share(shutil.copytree(folder, tmp_path / "model"), resident, 0.07)
    file = tmp_path / "model" / "model.safetensors"
    file.write_bytes(file.read_bytes()[::-1])
    with pytest.raises(moeq.Error, match="failed to serve"):
        model(torch.randint(96, (1, 9)))
    assert str(file) in capfd.readouterr().err


def test_it_is_saved_and_counted_whole_but_not_moved_or_overwritten(folder, resident, tmp_path):
    model = with_share(folder, resident, 0.3)
    assert model.num_parameters() == resident.num_parameters()
    model.save_pretrained(tmp_path)
    assert_same_logits(moeq.load_model(tmp_path, model.device), resident)
    resident.load_state_dict(model.state_dict())
    for name, tensor in model.state_dict().items():
        if name.endswith("experts.blocks"):
            tensor.zero_()
    assert_same_logits(model, resident)
    assert model.to(model.device) is model
    experts = experts_of(model, 0)
    for action in (
        lambda: experts.to("meta"),
        lambda: experts.blocks,
        lambda: copy.deepcopy(experts),
        lambda: model.load_state_dict(resident.state_dict()),
    ):
        with pytest.raises(moeq.Error, match="found experts behind a cache"):
            action()
    x, *routing = random_inputs(1, HIDDEN, EXPERTS, device=model.device)
    with pytest.raises(moeq.Error, match="no gradient"):
        experts(x.requires_grad_(), *routing).sum().backward()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"gpu_memory": "1GiB"}, "gpu_memory: found it with the CPU"),
        ({"cpu_assist": True}, "cpu_assist: found it with the CPU"),
        ({"gpu_memory": "1GiB", "backend": "reference"}, "with the back end 'reference'"),
        ({"gpu_memory": "1GiB", "parallel": moeq.ExpertParallel()}, "with `parallel`"),
        ({"gpu_memory": "much"}, "gpu_memory: found 'much', expected a size"),
        ({"cpu_assist": "no"}, "cpu_assist: found 'no'"),
    ],
)
def test_a_setting_that_cannot_hold_is_refused(folder, settings, words):
    with pytest.raises(moeq.Error, match=words):
        moeq.load_model(folder, **settings)


def test_generate_ends_with_the_hit_rate(folder, resident, device):
    command = "generate", folder, "--prompt", "5 6", "--max-new-tokens", 9, "--device", device
    size = dense_bytes(resident) + expert_bytes(resident) // 2
    cached, plain = run_cli(*command, "--gpu-memory", size), run_cli(*command)
    assert (cached.code, cached.out) == (0, plain.out)
    assert re.search(r", cache hit rate \d+%\]$", cached.err.strip())
    assert "hit rate" not in plain.err
    assert run_cli(*command, "--gpu-memory", size, "--cpu-assist").code == 0
    assert_refused(run_cli(*command, "--gpu-memory", "1KiB"), "expected at least")


def test_an_engines_rank_caches_its_own_experts(folder, resident, device):
    own, checkpoint = [1, 4, 5, 6, 9, 15], _core.Model(folder, None)
    loaded = torch.cuda.memory_allocated() if device == "cuda" else 0
    placer = Placer(offload.Offload(loaded + expert_bytes(resident) // 8), 1, 1)
    placer.sources = {layer: checkpoint.experts(layer).subset(own) for layer in range(LAYERS)}
    layers = [placer.experts(layer, 2, resident.device) for layer in range(LAYERS)]
    x, ids, weights = random_inputs(9, HIDDEN, EXPERTS, device=device)
    places = torch.full((EXPERTS,), -1, dtype=torch.int32)
    places[own] = torch.arange(len(own), dtype=torch.int32)
    places = places.to(device)
    for layer, experts in enumerate(layers):
        assert isinstance(experts, CachedExperts)
        expected = experts_of(resident, layer)(x, ids.where(places[ids] >= 0, -1), weights)
        assert torch.equal(experts(x, ids, weights, expert_map=places), expected)


def test_the_ranks_of_a_host_share_its_free_memory(folder, resident, device, monkeypatch):
    monkeypatch.setattr(offload, "pinnable_bytes", lambda: 3 * expert_bytes(resident) // 2)
    loaded = torch.cuda.memory_allocated() if device == "cuda" else 0
    placer = Placer(offload.Offload(loaded + expert_bytes(resident) // 4), 1, ranks_on_host=2)
    placer.sources = {layer: _core.Model(folder, None).experts(layer) for layer in range(LAYERS)}
    with pytest.warns(UserWarning, match="stay in their files"):
        placer.experts(0, 2, resident.device)
