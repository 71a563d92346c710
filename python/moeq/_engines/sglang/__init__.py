"""The plugin for SGLang. It logs a plugin's failure, and goes on without it."""


def register() -> None:
    from sglang.srt.arg_groups.choices import add_quantization_method_choices
    from sglang.srt.layers.quantization import CPU_QUANTIZATION_METHODS, QUANTIZATION_METHODS
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    from moeq._engines.sglang.config import MoeqConfig, give_float_tensors, prepare

    loader = "sglang.srt.model_loader.loader"
    HookRegistry.register(f"{loader}._get_quantization_config", prepare, HookType.BEFORE)
    reading = f"{loader}.DefaultModelLoader._get_all_weights"
    HookRegistry.register(reading, give_float_tensors, HookType.AROUND)
    QUANTIZATION_METHODS["moeq"] = CPU_QUANTIZATION_METHODS["moeq"] = MoeqConfig
    add_quantization_method_choices(["moeq"])
