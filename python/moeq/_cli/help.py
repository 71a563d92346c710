"""What `--help` says after the options."""

_SCHEMES = {
    "w4afp8": "4-bit weights and FP8 activations. The fastest on Hopper, and the default",
    "best": "the most accurate recipe of at most 4.2 bits. It runs the model once",
    "w8a8": "8-bit weights and activations. Nearly lossless, at twice the size",
    "w4a16": "4-bit weights and 16-bit activations, which most other engines load",
    "w4a16-asym": "the same with zero points: a little larger, and more accurate",
    "w4a8": "4-bit weights and int8 activations, which a CPU computes exactly",
    "w4a8-fine": "the same with a scale for every 32 weights, which loses the least",
    "fp8-block": "FP8 with a scale for each 128 x 128 weights, as DeepSeek publishes",
    "fp8-channel": "FP8 with a scale for each row, which every engine loads",
    "mxfp4": "FP4 in groups of 32, as gpt-oss has it, with 16-bit activations",
    "nvfp4": "FP4 in groups of 16, as NVIDIA publishes, with 16-bit activations",
}
_EXAMPLES = {
    "quantize": [
        "quantize ibm-granite/granite-3.1-1b-a400m-instruct granite-w4afp8",
        "quantize SRC DST --scheme best --calibration self",
        "quantize SRC DST --scheme w4a16 --format compressed-tensors",
    ],
    "convert": ["convert DIR DST", "convert DIR DST --max-shard-size 2GB"],
    "inspect": ["inspect ibm-granite/granite-3.1-1b-a400m-instruct", "inspect DIR --json"],
    "verify": ["verify DIR", "verify DIR --against SRC --heat-map errors.png"],
    "eval": [
        "eval DIR --against SRC --text chats.jsonl",
        "eval DIR --against SRC --tasks gsm8k --limit 500",
    ],
    "generate": [
        'generate DIR --prompt "Why is the sky blue?"',
        'generate DIR --prompt "Write a poem." --temperature 0.7 --seed 1',
    ],
    "chat": ["chat DIR", 'chat DIR --system "Answer in French." --temperature 0.7'],
    "bench": ["bench", "bench --scheme w8a8 w4a16 --model qwen3-30b --tokens 1 16"],
}


def epilog(command: str) -> str:
    lines = ["examples:", *(f"  moeq {example}" for example in _EXAMPLES[command])]
    if command in ("quantize", "generate", "chat", "bench"):
        # Only a command that writes a checkpoint can spend a budget.
        names = [name for name in _SCHEMES if name != "best" or command == "quantize"]
        lines = ["schemes:", *(f"  {name:<13}{_SCHEMES[name]}" for name in names), "", *lines]
    return "\n".join(lines)
