"""Which scheme a module gets, and what is refused."""

import moeq
import pytest
import torch
from helpers import assert_refused, cli, edited, inspect, read_config, run_cli, worst_row

EXPERT = "model.layers.0.mlp.experts.1"


@pytest.fixture(scope="module")
def source(tiny, tmp_path_factory):
    """Unpacked int4, whose tensors fit any activations: only the config decides."""
    folder = tmp_path_factory.mktemp("w4a8") / "model"
    flags = ["--scheme", "w4a8", "--format", "compressed-tensors"]
    cli("quantize", tiny(hidden=256, size=128), folder, *flags)
    return folder


@pytest.fixture
def variant(source, tmp_path):
    def make(settings=None, tensors=None):
        config = settings and (lambda c: settings(c["quantization_config"]))
        return edited(source, tmp_path / "variant", config, tensors)

    return make


def first_group(settings):
    return settings["config_groups"]["group_0"]


def set_groups(*groups):
    """Each is (targets, activation type or None)."""

    def change(settings):
        base = first_group(settings)
        settings["config_groups"] = {
            f"group_{index}": base
            | {
                "targets": targets,
                "input_activations": kind and base["input_activations"] | {"type": kind},
            }
            for index, (targets, kind) in enumerate(groups)
        }

    return change


def up_schemes(folder):
    groups = inspect(folder)["layers"][0]["groups"]
    return " ".join(next(g["up"].split()[0] for g in groups if e in g["experts"]) for e in range(3))


@pytest.mark.parametrize(
    ("groups", "expected"),
    [
        # A full name beats a pattern, which beats the class.
        (
            [
                ([f"{EXPERT}.up_proj"], "float"),
                ([r"re:.*experts\.[12]"], None),
                (["Linear"], "int"),
            ],
            "w4a8 w4afp8 w4a16",
        ),
        # The pattern that sorts first, not the first in the file.
        ([(["re:model"], "int"), ([r"re:.*\.2\."], None)], "w4a8 w4a8 w4a16"),
        # The later of two groups with one target.
        ([(["Linear"], "int"), (["Linear"], None)], "w4a16 w4a16 w4a16"),
        # Patterns are anchored at the start, and a parent does not cover its children.
        ([(["Linear"], "int"), (["re:up_proj", EXPERT], None)], "w4a8 w4a8 w4a8"),
        ([(["Linear"], "int"), ([r"re:(?!.*experts\.0).*up_proj\Z"], None)], "w4a8 w4a16 w4a16"),
    ],
)
def test_precedence(variant, groups, expected):
    assert up_schemes(variant(set_groups(*groups))) == expected


def test_patterns_that_match_nothing_are_reported(variant):
    def change(settings):
        first_group(settings)["targets"] += ["re:up_proj", EXPERT]
        settings["ignore"] += ["re:.*visual.*", "re:.*mlp.gate$"]

    folder = variant(change)
    assert inspect(folder)["unmatched_patterns"] == [EXPERT, "re:up_proj", "re:.*visual.*"]
    assert "Patterns that match nothing" in cli("inspect", folder)


def test_old_and_short_spellings_mean_the_same(source, tmp_path):
    def old(config):
        settings = config.pop("quantization_config")
        del settings["quant_method"], first_group(settings)["format"]
        del first_group(settings)["weights"]["strategy"]
        config["compression_config"] = settings | {"quantization_status": "frozen"}

    def short(config):
        config["quantization_config"]["config_groups"] = {"W4A8": ["Linear"]}

    def folded_transform(config):
        apply = [{"targets": ["Linear"], "location": "weight_input"}]
        config["quantization_config"]["transform_config"] = {
            "config_groups": {"R1": {"apply": apply}}
        }

    for change in (old, short, folded_transform):
        folder = edited(source, tmp_path / change.__name__, change)
        assert torch.equal(moeq.load_experts(folder).blocks, moeq.load_experts(source).blocks)
        assert moeq.load_model(folder)(torch.tensor([[1, 2]])).logits.isfinite().all()


def weights(**changes):
    return lambda settings: first_group(settings)["weights"].update(changes)


def activations(**changes):
    return lambda settings: first_group(settings)["input_activations"].update(changes)


def top(**changes):
    return lambda settings: settings.update(changes)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (
            top(transform_config={"config_groups": {"R4": {"apply": [{"location": "input"}]}}}),
            ["transform", "R4"],
        ),
        (
            top(sparsity_config={"format": "sparse-24-bitmask"}),
            ["sparsity_config", "sparse-24-bitmask"],
        ),
        (lambda s: first_group(s).update(format="marlin-24"), ["marlin-24"]),
        (lambda s: first_group(s).update(format="pack-quantized"), ["unpacked", "pack-quantized"]),
        (lambda s: first_group(s).update(output_activations={}), ["output_activations"]),
        (weights(type="float", strategy="tensor_group", group_size=32), ["group_size", "32", "16"]),
        (weights(num_bits=3), ["num_bits", "3"]),
        (weights(group_size=48), ["group size of 48"]),
        (weights(group_size=64), ["weight_scale", "[128, 2]", "[128, 4]"]),
        (weights(symmetric=False), ["weight_zero_point", "missing"]),
        (weights(symmetric="maybe"), ["symmetric", "maybe"]),
        (weights(type="codebook"), ["type", "codebook"]),
        (weights(sub_block_structure=[1, 32]), ["sub_block_structure"]),
        (activations(scale_dtype="uint8"), ["input_activations", "scale_dtype", "uint8"]),
        (weights(actorder="group"), ["weight_g_idx", "missing"]),
        (weights(groupsize=128), ["groupsize"]),
        (activations(symmetric=False), ["input_activations", "symmetric"]),
        (activations(strategy="tensor"), ["dynamic scales by tensor"]),
        (activations(strategy="tensor", dynamic=False), ["input_scale", "missing"]),
        (
            lambda s: s["ignore"].append(f"{EXPERT}.up_proj"),
            [f"{EXPERT}.up_proj.weight", "ignores"],
        ),
        (top(ignore=[]), ["lm_head.weight", "BF16", "w4a8"]),
        (top(ignore=["re:(a*)*b(?i)"]), ["(?i)"]),
        (top(ignore=["re:(.*.*)*x$"]), ["backtracks"]),
    ],
)
def test_what_is_not_applied_is_refused_by_name(variant, change, words):
    assert_refused(run_cli("inspect", variant(change)), *words)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda t: t.pop(f"{EXPERT}.up_proj.weight_scale"), ["up_proj.weight_scale", "missing"]),
        (
            lambda t: t.update({f"{EXPERT}.up_proj.input_scale": torch.ones(1)}),
            ["input_scale", "not apply"],
        ),
        (
            lambda t: t.update({"model.layers.0.mlp.gate.weight_scale": torch.ones(1)}),
            ["gate.weight_scale"],
        ),
        (lambda t: t[f"{EXPERT}.up_proj.weight"][5, 5].fill_(8), ["found 8", "-8 to 7"]),
        (lambda t: t[f"{EXPERT}.up_proj.weight_scale"][9, 1].fill_(float("inf")), ["Inf", "row 9"]),
    ],
)
def test_tensors_are_checked_against_the_config(variant, tmp_path, change, words):
    assert_refused(run_cli("convert", variant(tensors=change), tmp_path / "out"), *words)
    assert not (tmp_path / "out").exists()


def test_a_kv_cache_scheme_leaves_the_experts_alone(source, variant):
    folder = variant(top(kv_cache_scheme={"num_bits": 8}))
    assert torch.equal(moeq.load_experts(folder).blocks, moeq.load_experts(source).blocks)


def test_a_draft_layer_may_be_float_although_it_is_a_target(source, variant):
    def add_draft(tensors):
        for name in ("self_attn.q_proj", "mlp.experts.0.up_proj", "eh_proj"):
            tensors[f"model.layers.2.{name}.weight"] = torch.ones(128, 256).bfloat16()

    assert inspect(variant(tensors=add_draft))["layers"] == inspect(source)["layers"]


def test_a_config_that_was_left_over_float_weights_plays_no_part(tiny, source, tmp_path):
    clean = tiny(hidden=256, size=128)
    stale = edited(clean, tmp_path / "stale", lambda config: config.update(read_config(source)))
    tokens = torch.tensor([[1, 2, 3]])
    for options in ({}, {"quantization": "w8a8"}):
        found, expected = (moeq.load_model(f, **options)(tokens).logits for f in (stale, clean))
        assert torch.equal(found, expected)


def test_negative_scales_mean_what_they_say(source, variant, tmp_path, device):
    def negate(tensors):
        for name, tensor in tensors.items():
            if name.endswith("down_proj.weight_scale"):
                tensor.neg_()

    folder = variant(tensors=negate)
    inputs = torch.randn(4, 256).bfloat16(), torch.tensor([[0, 1]] * 4), torch.ones(4, 2)
    inputs = [tensor.to(device) for tensor in inputs]
    negated, plain = (moeq.load_experts(f, device=device)(*inputs) for f in (folder, source))
    assert worst_row(negated, -plain) == 0
    assert (
        "negative"
        in run_cli("convert", folder, tmp_path / "out", "--format", "compressed-tensors").err
    )


def test_fused_quantized_experts_equal_separate_ones(source, variant):
    def fuse(tensors):
        for prefix in ("model.layers.0.mlp", "model.layers.1.mlp"):
            for suffix in ("weight", "weight_scale"):
                gate, up, down = (
                    torch.stack(
                        [
                            tensors.pop(f"{prefix}.experts.{e}.{name}_proj.{suffix}")
                            for e in range(6)
                        ]
                    )
                    for name in ("gate", "up", "down")
                )
                tensors[f"{prefix}.input_linear.{suffix}"] = torch.cat([gate, up], dim=1)
                tensors[f"{prefix}.output_linear.{suffix}"] = down

    assert torch.equal(
        moeq.load_experts(variant(tensors=fuse)).blocks, moeq.load_experts(source).blocks
    )


def test_a_recipe_that_the_format_cannot_hold_is_refused(tiny, tmp_path):
    flags = ["--format", "compressed-tensors"]
    assert_refused(
        run_cli("quantize", tiny(), tmp_path / "out", *flags), "192 inputs", "group size"
    )
    cli("quantize", tiny(hidden=256, size=128), tmp_path / "rotated")
    assert_refused(run_cli("convert", tmp_path / "rotated", tmp_path / "out", *flags), "Hadamard")
    assert_refused(run_cli("convert", tiny(), tmp_path / "out"), "float checkpoint")
    assert [path.name for path in tmp_path.iterdir()] == ["rotated"]


def test_the_config_is_replaced_and_the_rest_kept(tiny, source):
    written = read_config(source)
    assert written.pop("quantization_config")["quant_method"] == "compressed-tensors"
    assert written == read_config(tiny(hidden=256, size=128))
