"""The plugin for vLLM. Every process of every vLLM calls `register`, whatever it serves."""

import importlib
import logging


def register() -> None:
    try:
        importlib.import_module("moeq._engines.vllm.config")
    except Exception as error:
        # It must not stop a server that has no use for moeq.
        logging.getLogger("vllm").warning("moeq has no plugin for this vLLM: %s", error)
