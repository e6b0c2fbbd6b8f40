"""What vLLM is told on a GPU. Its kernels cannot run here, so each test names the source of 0.35 that asks for it."""

import json
import os
import sys
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from grpo_lightning.distributed.ranks import Ranks
from grpo_lightning.engines import VLLMEngine, VLLMServerEngine
from grpo_lightning.engines.server.client import ServerError
from tests import tiny
from tests.engines.test_server_faults import fake_server
from tests.ranks import RankFailure
from tests.runs import fit, grpo

T4, H100 = (7, 5), (9, 0)


@contextmanager
def stand_in_for_vllm():
    """Treats streams as `current_stream` in vllm/utils/torch_utils.py does, and yields each engine that is built."""
    engines, known_streams = [], []

    def set_stream(stream, set_stream=torch.cuda.set_stream):
        known_streams.append(stream)
        set_stream(stream)

    def build(**options):
        if not known_streams:
            set_stream(torch.cuda.Stream())
        llm = mock.Mock(options=options, awaited_stream=torch.cuda.current_stream())
        llm.llm_engine.model_executor.is_sleeping = False
        engines.append(llm)
        return llm

    with mock.patch.dict(sys.modules, vllm=SimpleNamespace(LLM=build)), mock.patch("torch.cuda.set_stream", set_stream):
        yield engines


def started(engine, model, dtype=torch.float32):
    engine.start(model.cuda(), dtype, Ranks())
    return engine


def served(module, precision=None, devices="auto"):
    """The server's arguments and environment, as `grpo-lightning serve` would start it."""
    from grpo_lightning.cli.serve import serve  # `make gpu-check` runs without jsonargparse.

    with mock.patch("os.execve") as execute, mock.patch("grpo_lightning.cli.serve.find_spec"):
        serve(module, precision, devices)
    return execute.call_args.args[1:]


@pytest.mark.parametrize(
    ("trained", "takes_adapter", "capability", "expected"),
    [
        # vllm/lora/ops/triton_ops/lora_shrink_op.py asserts that its input has 16 bits.
        ("32-true", True, H100, "bfloat16"),
        ("16-mixed", True, H100, "float16"),
        ("32-true", False, H100, "float32"),
        # `check_if_supports_dtype` in vllm/platforms/cuda.py refuses bf16 below capability 8.0.
        ("32-true", True, T4, "float16"),
        ("bf16-mixed", False, T4, "float16"),
    ],
)
def test_both_engines_get_a_dtype_that_has_kernels(pretend, trained, takes_adapter, capability, expected, model_folder):
    def choose():
        dtype = {"32-true": torch.float32, "16-mixed": torch.float16, "bf16-mixed": torch.bfloat16}[trained]
        with stand_in_for_vllm() as engines:
            started(VLLMEngine(**{} if takes_adapter else {"enable_lora": False}), tiny.trained_adapter(), dtype)
        engine = VLLMServerEngine(serve_args=[] if takes_adapter else ["--no-enable-lora"])
        arguments, _ = served(grpo(model_folder, peft_config=tiny.lora(), engine=engine), trained)
        return engines[0].options["dtype"], arguments[arguments.index("--dtype") + 1], "--enable-lora" in arguments

    assert pretend.run(choose, capability=capability) == (getattr(torch, expected), expected, takes_adapter)


def test_the_server_gets_the_dtype_in_which_the_model_is_loaded(pretend, model_folder):
    module = grpo(model_folder, model_init_kwargs={"dtype": "bfloat16"}, engine=VLLMServerEngine())
    assert "--dtype bfloat16" in " ".join(pretend.run(lambda: served(module))[0])


def test_an_adapter_in_fp32_is_refused_if_it_is_asked_for(pretend, model_folder):
    module = grpo(model_folder, peft_config=tiny.lora(), engine=VLLMServerEngine(serve_args=["--dtype=float32"]))
    for start in (lambda: started(VLLMEngine(dtype="float32"), tiny.trained_adapter()), lambda: served(module)):
        with pytest.raises(RankFailure, match="applies an adapter only in 16 bits"):
            pretend.run(start)


def test_vllm_waits_on_the_stream_that_its_work_runs_on(pretend):
    """vllm/v1/worker/gpu/model_runner.py keeps the stream that is current as it warms up, and waits only for that."""

    def streams():
        before = torch.cuda.current_stream()
        with stand_in_for_vllm() as engines:
            started(VLLMEngine(), tiny.shallow())
        return [stream.stream_id for stream in (before, engines[0].awaited_stream, torch.cuda.current_stream())]

    assert pretend.run(streams) == [0, 0, 0]


def test_a_sleeping_engine_is_woken_before_it_is_ended(pretend):
    """`_python_free_callback` in vllm/device_allocator/cumem.py frees sleeping memory a second time, except on ROCm."""

    def calls():
        with stand_in_for_vllm() as engines:
            started(VLLMEngine(enable_sleep_mode=True), tiny.shallow())
            engines[0].llm_engine.model_executor.is_sleeping = True
            started(VLLMEngine(), tiny.shallow())
        return [call[0].rpartition(".")[2] for call in engines[0].method_calls]

    assert [name for name in pretend.run(calls) if name in ("wake_up", "shutdown")] == ["wake_up", "shutdown"]


@pytest.mark.parametrize(
    ("training", "visible", "expected", "warns"),
    [("auto", "", "3", True), (3, "", "3", False), ([1, 3], "", "2", False), ("0,1", "7,6,5,4", "4", False)],
)
def test_serve_takes_a_gpu_that_does_not_train(pretend, training, visible, expected, warns, model_folder, caplog):
    def choose():
        os.environ["CUDA_VISIBLE_DEVICES"] = visible
        _, environment = served(grpo(model_folder, engine=VLLMServerEngine()), devices=training)
        return environment["CUDA_VISIBLE_DEVICES"], "list the other GPUs in `trainer.devices`" in caplog.text

    assert pretend.run(choose, devices=4) == (expected, warns)


@contextmanager
def server_with(environment):
    """Answers as `/server_info` does. It has no other route, so a run that accepts its GPUs ends at the next one."""
    config = {"weight_transfer_config": {"backend": "nccl"}, "device_config": {"device": "cuda"}}
    config["parallel_config"] = {"world_size": 1}
    variables = "".join(f"{name}={value}\n" for name, value in environment.items() if name.startswith("CUDA"))
    answers = {
        "/v1/models": {"data": [{"id": "other", "root": "other"}]},
        "/server_info?config_format=json": {"vllm_config": config, "system_env": {"env_vars": variables}},
    }
    with fake_server(lambda route: (200, json.dumps(answers[route]))) as (url, _):
        yield url


@pytest.mark.parametrize(("gpus", "message"), [(2, "runs on GPU 1, on which rank 1 trains"), (3, "serves 'other'")])
def test_a_server_on_a_gpu_that_trains_is_refused_on_every_rank(pretend, gpus, message, model_folder):
    _, environment = pretend.run(lambda: served(grpo(model_folder, engine=VLLMServerEngine())), devices=gpus)

    def train():
        with pytest.raises(ServerError) as raised:
            fit(grpo(model_folder, engine=VLLMServerEngine(url)), accelerator="cuda", strategy="ddp", devices=2)
        return str(raised.value)

    with server_with(environment) as url, mock.patch("grpo_lightning.engines.server.session.find_spec"):
        errors = pretend.on_ranks(train, devices=gpus)
    assert [message in error for error in errors] == [True, True]


@pytest.mark.parametrize(("environment", "warns"), [({}, True), ({"CUDA_VISIBLE_DEVICES": "1"}, False)])
def test_a_server_that_was_started_by_hand_gets_only_a_warning(pretend, environment, warns, model_folder, caplog):
    def train():
        with pytest.raises(ServerError, match="serves 'other'"):
            fit(grpo(model_folder, engine=VLLMServerEngine(url)), accelerator="cuda", devices=1)
        return "seems to run on GPU 0" in caplog.text

    with server_with(environment) as url, mock.patch("grpo_lightning.engines.server.session.find_spec"):
        assert pretend.run(train, devices=2) == warns
