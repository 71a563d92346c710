"""Runs an engine's server on the loopback address."""

import os
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import openai

_SECONDS_TO_START = 600


class StartError(Exception):
    """The server ended before it served. The message is its log."""


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def serving(*command):
    """Gives an OpenAI client, to which the model is "model"."""
    port = _free_port()
    command = [*command, "--host", "127.0.0.1", "--port", port, "--served-model-name", "model"]
    with tempfile.TemporaryDirectory() as scratch, Path(scratch, "log").open("w+") as log:
        server = subprocess.Popen(
            [*map(str, command)],
            stdout=log,
            stderr=subprocess.STDOUT,
            env=os.environ | {"HF_HUB_OFFLINE": "1", "VLLM_CACHE_ROOT": scratch},
            start_new_session=True,
        )
        try:
            client = openai.OpenAI(
                base_url=f"http://127.0.0.1:{port}/v1", api_key="-", max_retries=0
            )
            deadline = time.monotonic() + _SECONDS_TO_START
            while server.poll() is None and time.monotonic() < deadline:
                with suppress(openai.APIConnectionError):
                    client.models.list()
                    break
                time.sleep(0.5)
            else:
                raise StartError(Path(log.name).read_text())
            client.log = Path(log.name)
            yield client
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
            server.wait()
            print(Path(log.name).read_text()[-8000:])
