"""VLLMServerEngine against real servers: one from `grpo-lightning serve`, and a stock one with no weight transfer."""

import json
import logging
import os
import signal
import sys
import time
from pathlib import Path

import datasets
import lightning as L
import pytest
import yaml

from grpo_lightning import Objective, Sampling, VLLMTeacher
from grpo_lightning.cli import main
from grpo_lightning.engines import VLLMServerEngine
from grpo_lightning.engines.server.channels import BroadcastChannel
from grpo_lightning.engines.server.client import ServerError, ServerUnavailable
from grpo_lightning.engines.server.groups import GlooGroup
from grpo_lightning.engines.server.session import Session
from tests import real_vllm, tiny
from tests.engines.test_ending import check_cuts
from tests.gpu.devices import Pretend
from tests.oracle import logprobs
from tests.ranks import Job, on_ranks, spread, whole_weights
from tests.real_vllm import GAP, SMALL, SMALL_FLAGS, Server, assert_agrees, free_port, needs_vllm, train
from tests.rollout import agents
from tests.runs import TOLERANCE, Recorder, fit, grpo, prompts, saving, update_error, weights

pytestmark = needs_vllm

KEY = "key-that-must-not-leak"
# The plugin for 4 bits multiplies in bf16.
BF16_ROUNDING = 0.05
TRAIN = Path(__file__).parents[2] / "train.py"
KINDS = {"tied": None, "adapter": {}, "merged": {"use_dora": True}}


def serve(folder, port, model, **options):
    """What `grpo-lightning serve` starts for a LoRA run."""
    engine = {"url": f"http://127.0.0.1:{port}", "api_key": KEY, "max_model_len": 200, "serve_args": SMALL_FLAGS}
    options |= {
        "model": model,
        "rewards": ["grpo_lightning.rewards.last_number"],
        "peft_config": {"target_modules": "all-linear"},
        "engine": {"class_path": "grpo_lightning.engines.VLLMServerEngine", "init_args": engine},
    }
    (folder / "run.yaml").write_text(yaml.safe_dump({"model": options, "data": {"train": "elsewhere.jsonl"}}))
    return Server([TRAIN, "serve", "--config", folder / "run.yaml"], port, folder / "ours.log")


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    folder, ports = tmp_path_factory.mktemp("servers"), (free_port(), free_port())
    tied = tiny.saved(real_vllm.model(tie_word_embeddings=True), folder / "tied")
    untied = tiny.saved(real_vllm.model(), folder / "untied")

    ours = serve(folder, ports[0], tied)
    command = ["-m", "vllm.entrypoints.cli.main", "serve", untied, "--host", "127.0.0.1", "--port", ports[1]]
    stock = Server(
        [*command, "--dtype", "float32", *SMALL_FLAGS], ports[1], folder / "stock.log", VLLM_SERVER_DEV_MODE="1"
    )
    ours.model, stock.model = tied, untied
    try:
        yield ours.wait(), stock.wait()
    finally:
        ours.kill()
        stock.kill()


@pytest.fixture
def server(servers, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    return servers[0]


def connect(server, **options):
    return VLLMServerEngine(server.url, **{"api_key": KEY, "timeout": 200} | options)


def adapter(kind):
    return {"peft_config": None if KINDS[kind] is None else tiny.lora(**KINDS[kind])}


@pytest.mark.parametrize("strategy", [None, "zero3"])
@pytest.mark.parametrize("kind", ["adapter", "tied", "merged"])
def test_every_kind_of_push(server, kind, strategy):
    """In this order, an adapter also meets a server whose base the run before has overwritten."""

    def run():
        engine = connect(server)
        return *train(server.model, engine, adapter(kind), **spread(strategy) if strategy else {}), engine.takes_adapter

    for *outcome, adapter_only in on_ranks(run) if strategy else [run()]:
        assert_agrees(*outcome)
        assert adapter_only == (kind == "adapter")


@pytest.mark.parametrize(("kind", "strategy"), [("adapter", "ddp"), ("tied", "zero3"), ("merged", "fsdp2")])
def test_a_trainer_on_pretend_gpus(server, kind, strategy):
    def run():
        return train(server.model, connect(server), adapter(kind), accelerator="cuda", **spread(strategy))

    assert_agrees(*Pretend().on_ranks(run)[0])


@pytest.mark.parametrize("kind", ["adapter", "tied"])
def test_a_resume_with_narrowed_sampling(server, kind):
    options = adapter(kind) | {"sampling": Sampling(max_completion_length=6, temperature=1.4, top_p=0.8, top_k=15)}
    unbroken = train(server.model, connect(server), options, **saving(every_n_train_steps=2))
    resumed = train(server.model, connect(server), options, ckpt_path="saved/2.ckpt")
    assert_agrees(*unbroken)
    assert_agrees(*resumed, expected_pushes=1)
    assert resumed[0]["reward"] == unbroken[0]["reward"][2:]
    assert KEY.encode() not in Path("saved/2.ckpt").read_bytes()


def test_a_4_bit_base_needs_a_4_bit_server_and_gets_only_the_adapter(server, tmp_path):
    base = tiny.saved(real_vllm.model(intermediate_size=128), "base")
    options = {"peft_config": tiny.lora(), "quantization_config": tiny.FOUR_BITS}
    with pytest.raises(ServerError, match="--quantization bitsandbytes"):
        train(server.model, connect(server), options)

    quantized = serve(tmp_path, free_port(), base, quantization_config=tiny.FOUR_BITS)
    try:
        engine = connect(quantized.wait())
        engine.load_weights = None
        log, pushes = train(base, engine, options)
    finally:
        quantized.kill()
    assert pushes == 3
    assert max(log["sampling/sampling_logp_difference/mean"]) < BF16_ROUNDING


class TestTeacher:
    """Before any test has pushed other weights to the stock server."""

    @pytest.mark.parametrize("strategy", [None, "zero3"])
    def test_it_teaches_what_the_model_itself_does(self, servers, strategy):
        def distil(teacher, **layout):
            module = agents.playing(agents.wanderer, teacher=teacher, objective=Objective(distillation_coef=0.5))
            log = fit(module, prompts(val=["1"], max_prompt_length=50), max_steps=3, **layout).logger
            return whole_weights(module.model), log["distillation/kl"] + log["val/distillation/kl"]

        stock = servers[1]
        expected, gaps = distil(stock.model)
        trained, served_gaps = (
            on_ranks(lambda: distil(stock.url, **spread(strategy)))[0] if strategy else distil(stock.url)
        )
        assert update_error(weights(tiny.shallow()), trained, expected) < TOLERANCE
        assert served_gaps == pytest.approx(gaps, abs=1e-4)

    def test_what_could_not_work_is_refused(self, servers):
        ours, stock = servers
        swapped = tiny.tokenizer([*tiny.VOCABULARY[:-3], " ", "+", "?"])
        longer = tiny.tokenizer([*tiny.VOCABULARY, "x"])
        for teacher, options, message in [
            (stock.url, {"tokenizer": swapped}, r"the id 21 is ' ' for the policy and '\+' for the teacher"),
            (stock.url, {"tokenizer": longer, "model": tiny.shallow(vocab_size=25)}, "the id 24 is 'x'"),
            (VLLMTeacher(stock.url, model="other"), {}, "one of the models that"),
            (ours.url, {}, "refused the API key"),
            (VLLMTeacher(f"http://127.0.0.1:{free_port()}", timeout=0), {}, "No vLLM server answered"),
        ]:
            with pytest.raises((ValueError, ServerError), match=message):
                fit(grpo(teacher=teacher, objective=Objective(distillation_coef=1.0), **options))


def test_an_agent(server):
    engine = VLLMServerEngine(server.url, api_key=KEY)
    options = {"agent": agents.wanderer, "sampling": agents.SAMPLING}
    data = prompts(prompts_per_step=2, max_prompt_length=100)
    assert_agrees(*on_ranks(lambda: train(server.model, engine, options, data, **spread("ddp")))[0])


@pytest.mark.parametrize("lora", [False, True])
def test_a_stock_server_gets_weights_through_a_folder(servers, lora, caplog):
    stock = servers[1]
    engine = VLLMServerEngine(stock.url, shared_folder="shared")
    with caplog.at_level(logging.WARNING):
        assert_agrees(*train(stock.model, engine, {"peft_config": tiny.lora() if lora else None}))
    assert "through files" in caplog.text
    assert ("gets merged weights" in caplog.text) == lora
    assert list(Path("shared").iterdir()) == []


def test_with_the_push_disabled_the_guard_stops_the_run(server):
    engine = connect(server)

    class Disable(L.Callback):
        def on_train_batch_end(self, *_):
            engine.load_weights = lambda buckets: None

    with pytest.raises(RuntimeError, match="stale or other weights"):
        train(server.model, engine, callbacks=[Disable()])


class TestOverlap:
    def run(self, server, iterations=1, overlap=True, **options):
        recorder = Recorder()
        module = {"objective": Objective(num_iterations=iterations), "rewards": [recorder], "max_logprob_gap": None}
        log, pushes = train(
            server.model, connect(server, overlap=overlap), module, prompts(), **{"max_steps": 6} | options
        )
        return log, pushes, recorder.rollouts

    def test_each_rollout_comes_from_the_weights_of_one_step_before(self, server):
        class Remember(L.Callback):
            def on_train_batch_start(self, trainer, module, *_):
                history[trainer.global_step] = {name: w.clone() for name, w in module.model.state_dict().items()}

            def on_train_batch_end(self, trainer, module, outputs, batch, index):
                if index % 2 == 0:
                    rollouts[trainer.global_step] = module._queue.current

        history, rollouts, model = {}, {}, real_vllm.model(tie_word_embeddings=True).eval()
        log, pushes, _ = self.run(server, callbacks=[Remember()])
        assert pushes == 5  # None after the step that needs no successor.
        assert min(log[GAP][1:]) > 0.01
        for step, rollout in rollouts.items():
            model.load_state_dict(history[max(0, step - 1)])
            for sample in rollout.samples:
                expected = logprobs(model, sample.prompt_ids, sample.token_ids)
                assert sample.sampler_logprobs == pytest.approx(expected.tolist(), abs=1e-3)

    @pytest.mark.parametrize("iterations", [1, 2])
    def test_a_checkpoint_loses_and_repeats_no_prompt(self, server, iterations):
        def prompts_of(**options):
            return [rollout[0] for rollout in self.run(server, iterations, **options)[2]]

        expected = prompts_of(overlap=False)
        assert prompts_of(**saving(every_n_train_steps=3)) == expected
        assert prompts_of(ckpt_path="saved/3.ckpt") == expected[-(3 // iterations) :]

    def test_one_failure_causes_one_reconnection(self, server, monkeypatch):
        calls, complete = [], Session.complete

        def slow_and_once_broken(session, *arguments):
            calls.append(session)
            time.sleep(0.3)
            if len(calls) == 2:
                raise ServerUnavailable("A hiccup.")
            return complete(session, *arguments)

        monkeypatch.setattr(Session, "complete", slow_and_once_broken)
        assert len(self.run(server)[2]) == 6
        assert len(set(calls)) == 2

    def test_with_validation_on_two_ranks(self, server):
        def run():
            module = {"val_every_n_steps": 2, "max_logprob_gap": None}
            engine, data = connect(server, overlap=True), prompts(val=["1"])
            return train(server.model, engine, module, data, max_steps=4, **spread("zero3"))

        log, pushes = on_ranks(run)[0]
        assert (len(log["reward"]), len(log["val/reward"]), pushes) == (4, 2, len([0, 1, 2, 4]))


class TestFaults:
    def test_a_trainer_that_was_killed_in_mid_push_can_reconnect(self, server):
        def die_between_buckets():
            def send_and_die(self, bucket, send=BroadcastChannel._send_bucket):
                send(self, bucket)
                os.kill(os.getpid(), signal.SIGKILL)

            BroadcastChannel._send_bucket = send_and_die
            train(server.model, connect(server))

        def die_inside_a_bucket():
            GlooGroup.broadcast = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
            train(server.model, connect(server))

        for crash in (die_between_buckets, die_inside_a_bucket):
            assert Job(crash, 1).results() == [None]
            assert_agrees(*train(server.model, connect(server), adapter("adapter")))

    def test_after_a_restart_the_weights_are_pushed_before_any_generation(self, server):
        """It comes between two batches of a validation, where nothing else would cause a push."""

        class Restart(L.Callback):
            def on_validation_batch_end(self, trainer, module, outputs, batch, index):
                if index == 0 and trainer.is_global_zero:
                    Path("restart").touch()
                    while Path("restart").exists():
                        time.sleep(0.1)

        def run():
            options = adapter("adapter") | {"val_every_n_steps": 2}
            data = prompts(real_vllm.LONG_PROMPTS, val=["1", "2", "3"], prompts_per_step=2)
            return train(server.model, connect(server), options, data, callbacks=[Restart()], **spread("zero3"))

        job = Job(run)
        while job.is_running and not Path("restart").exists():
            job.processes[0].join(0.1)
        if not job.is_running:
            job.results()
        server.kill()
        Path("restart").unlink()
        server.start()
        assert_agrees(*job.results(timeout=250)[0], expected_pushes=4)

    def test_a_server_that_does_not_suit_the_run_is_refused_with_the_right_command(self, servers, server):
        stock, wider = servers[1], tiny.saved(real_vllm.model(hidden_size=128, num_attention_heads=4), "tied")
        cooler = {"sampling": Sampling(max_completion_length=6, temperature=0.5)}
        cases = [
            (stock.model, connect(server), {}, r"serves '.*tied', not '.*untied'"),
            (wider, connect(server), {}, "64 wide, not 128"),
            (server.model, connect(server, api_key="wrong"), {}, "refused the API key"),
            (
                server.model,
                connect(server),
                {"peft_config": tiny.lora(modules_to_save=["lm_head"])},
                "(?s)ties its head.*--hf-overrides",
            ),
            (stock.model, VLLMServerEngine(stock.url), cooler, "(?s)ignore the temperature.*processed_logprobs"),
        ]
        for source, engine, options, message in cases:
            with pytest.raises(ServerError, match=message) as raised:
                train(source, engine, options)
            assert f"vllm serve {source} --host 127.0.0.1" in str(raised.value)
        with pytest.raises(ValueError, match="`max_model_len` is 200"):
            train(server.model, connect(server), {"sampling": Sampling(max_completion_length=90)})


class TestShippedConfigs:
    """With a tiny model, CPU devices, fp32 and a stand-in for the hub's data set."""

    @pytest.fixture(autouse=True)
    def _offline(self, monkeypatch):
        rows = datasets.Dataset.from_list([{"question": f"{n}+1?", "answer": f"{n}+1\n#### {n + 1}"} for n in range(4)])
        monkeypatch.setattr(datasets, "load_dataset", lambda *args, **kwargs: rows)
        for name, value in real_vllm.ON_CPU.items():
            monkeypatch.setenv(name, value)

    def run(self, config, model, *arguments):
        small = ["--model.model", model, "--model.sampling.max_completion_length", "4", "--trainer.accelerator", "cpu"]
        small += ["--trainer.precision", "32", "--model.model_init_kwargs", "{}", "--model.val_every_n_steps", "null"]
        sys.argv = ["grpo-lightning", "fit", "--config", config, *small, *arguments]
        main()

    def test_zero3_with_a_server(self, server):
        engine = ["--model.engine.url", server.url, "--model.engine.api_key", KEY, "--trainer.devices", "2"]
        on_ranks(
            lambda: self.run(
                "gsm8k_7b_server", server.model, *engine, "--trainer.strategy.reduce_bucket_size", "100000"
            )
        )
        assert Path("runs/gsm8k_7b_server/model/model.safetensors").exists()
        assert "api_key: null" in Path("runs/gsm8k_7b_server/config.yaml").read_text()
        written = [path for path in Path("runs").rglob("*") if path.is_file()]
        assert [path for path in [*written, server.log] if KEY.encode() in path.read_bytes()] == []

    def test_lora_colocated(self, server):
        engine = ["--model.engine.dict_kwargs", json.dumps(SMALL), "--model.model_init_kwargs.dtype", "float32"]
        on_ranks(lambda: self.run("gsm8k_7b_lora", server.model, *engine), 1)
        assert Path("runs/gsm8k_7b_lora/model/adapter_model.safetensors").exists()

    def test_qlora_colocated(self):
        model = tiny.saved(real_vllm.model(intermediate_size=128), "base")
        on_ranks(lambda: self.run("gsm8k_7b_qlora", model, "--model.engine.dict_kwargs", json.dumps(SMALL)), 1)
        assert Path("runs/gsm8k_7b_qlora/model/adapter_model.safetensors").exists()
        assert "bnb_4bit_quant_type: nf4" in Path("runs/gsm8k_7b_qlora/config.yaml").read_text()


def test_stop_strings_and_limits(server):
    engine = connect(server)
    engine.tokenizer = tiny.tokenizer()

    class Check(L.Callback):
        def on_train_end(self, *_):
            check_cuts(engine)

    assert_agrees(*train(server.model, engine, adapter("adapter"), callbacks=[Check()]), expected_pushes=4)
