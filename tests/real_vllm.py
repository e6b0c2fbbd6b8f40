"""Real vLLM on the CPU, and runs that show whether it samples from the policy."""

import os
import signal
import socket
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import pytest

from grpo_lightning import Sampling
from grpo_lightning.callbacks import VLLMWeightSync
from grpo_lightning.engines.server.client import Client, ServerError
from tests import tiny, vision
from tests.ranks import LOOPBACK
from tests.runs import fit, grpo, prompts

PRIVATE = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
}
ON_CPU = PRIVATE | LOOPBACK | {"VLLM_TARGET_DEVICE": "cpu", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
SMALL = {"enforce_eager": True, "max_num_seqs": 32, "kv_cache_memory_bytes": 8 << 20}
SMALL_FLAGS = ["--enforce-eager", "--max-num-seqs", "32", "--kv-cache-memory-bytes", str(8 << 20)]
# Longer than a block of vLLM's prefix cache, and the same at every step.
LONG_PROMPTS = ["abc de 345+6" * 12, "7" + "e+d 98" * 23]
GAP = "sampling/sampling_logp_difference/max"

needs_vllm = pytest.mark.skipif(
    find_spec("vllm") is None and not os.environ.get("REQUIRE_VLLM"), reason="vLLM is not installed: run `make vllm`."
)


def model(family="llama", **options):
    """vLLM's CPU kernels need heads of 32."""
    shape = {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 256}
    return tiny.model(family, **shape | options)


def seeing_model(family="idefics3", **options):
    shape = {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}
    return vision.model(family, **shape | options)


def train(source, engine, module_options=None, data=None, bucket_megabytes=0.05, **options):
    """Three steps that each move the weights far. Returns the log, and the number of pushes."""
    sync = VLLMWeightSync(engine, bucket_megabytes=bucket_megabytes)
    module = grpo(
        source,
        engine=engine,
        **{"sampling": Sampling(num_generations=3, max_completion_length=6)} | (module_options or {}),
    )
    callbacks = [sync, *options.pop("callbacks", [])]
    run = fit(
        module, data or prompts(LONG_PROMPTS, prompts_per_step=2), callbacks=callbacks, **{"max_steps": 3} | options
    )
    return run.logger, sync.pushes


def assert_agrees(log, pushes, expected_pushes=3):
    assert log[GAP]
    assert max(log[GAP]) < 1e-3
    assert pushes == expected_pushes


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Server:
    """A process that serves on `port`, started by `python *arguments`."""

    def __init__(self, arguments, port, log, **environment):
        self.url, self.log = f"http://127.0.0.1:{port}", Path(log)
        self._command, self._environment = [sys.executable, *map(str, arguments)], os.environ | ON_CPU | environment
        self._environment.pop("VLLM_ENABLE_V1_MULTIPROCESSING", None)
        self.start()

    def start(self):
        with self.log.open("a") as output:
            self._process = subprocess.Popen(
                self._command, env=self._environment, stdout=output, stderr=output, start_new_session=True
            )

    def wait(self, seconds=280):
        deadline = time.monotonic() + seconds
        while self._process.poll() is None and time.monotonic() < deadline:
            try:
                Client(self.url, None, 5).wait_until_up(1)
            except ServerError:
                continue
            return self
        self.kill()
        raise RuntimeError(f"The server did not start:\n{self.log.read_text()[-3000:]}")

    def kill(self):
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
