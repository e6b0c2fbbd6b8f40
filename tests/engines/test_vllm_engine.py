"""VLLMEngine on real vLLM. Each case has a process of its own, because vLLM leaves global state behind."""

import gc
import os
import weakref
from dataclasses import replace
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

from examples.sft_with_vllm import SFT
from grpo_lightning import Objective, Sampling
from grpo_lightning.callbacks import HFExport, VLLMWeightSync
from grpo_lightning.engines import Request, VLLMEngine
from grpo_lightning.weight_sync.adapter import Adapter
from tests import real_vllm, tiny
from tests.engines.test_ending import check_cuts
from tests.oracle import logprobs
from tests.ranks import RankFailure, on_ranks, spread
from tests.real_vllm import GAP, LONG_PROMPTS, SMALL, assert_agrees, needs_vllm, train
from tests.rollout import agents
from tests.rollout.talking import SAMPLING, chats, talker
from tests.runs import fit, grpo, prompts, saving, trainer

pytestmark = needs_vllm


@pytest.fixture(autouse=True, scope="module")
def _import_once():
    os.environ.update(real_vllm.ON_CPU)
    import vllm.model_executor.models.llama
    import vllm.v1.worker.cpu_worker  # noqa: F401
    from vllm import LLM  # noqa: F401


def alone(work):
    return on_ranks(work, 1)[0]


@pytest.mark.parametrize(
    ("tied", "lora", "takes_adapter"),
    [
        (False, None, False),
        (True, None, False),
        (True, {"rank_pattern": {"v_proj": 12}, "use_rslora": True}, True),
        (True, {"use_dora": True, "modules_to_save": ["lm_head"]}, False),
    ],
    ids=["full", "tied", "adapter", "merged"],
)
@pytest.mark.parametrize("strategy", [None, "zero3"])
def test_every_kind_of_push(tied, lora, takes_adapter, strategy):
    folder = tiny.saved(real_vllm.model(tie_word_embeddings=tied), "base")

    def run():
        engine, options = VLLMEngine(**SMALL), {"peft_config": lora and tiny.lora(**lora)}
        return (
            *train(folder, engine, options, **spread(strategy) if strategy else {}),
            engine.takes_adapter,
            engine._loader.copies,
        )

    for *outcome, adapter_only, copies in on_ranks(run, 2 if strategy else 1):
        assert copies != takes_adapter
        assert_agrees(*outcome)
        assert adapter_only == takes_adapter


@pytest.mark.parametrize("fault", ["derives a weight", "refuses"])
def test_a_vllm_that_keeps_weights_in_a_form_of_its_own_is_reloaded(fault):
    folder = tiny.saved(real_vllm.model(), "base")

    def run():
        from vllm import LLM

        def copy_badly(llm, load):
            copy(llm, load)
            copy(llm, lambda model: model.model.norm.weight.data.mul_(2 if fault == "derives a weight" else None))

        copy, LLM.apply_model = LLM.apply_model, copy_badly
        return *train(folder, engine := VLLMEngine(**SMALL), {}), engine._loader.copies

    *outcome, copies = alone(run)
    assert_agrees(*outcome)
    assert copies is False


def test_a_4_bit_base_gets_only_the_adapter():
    """vLLM's plugin multiplies in bf16, so the limit is far below the gap of an unquantized base, not at rounding."""
    folder = tiny.saved(real_vllm.model(intermediate_size=128), "base")
    options = {"peft_config": tiny.lora(), "quantization_config": tiny.FOUR_BITS, "max_logprob_gap": None}

    def run(**llm_options):
        engine = VLLMEngine(**SMALL, **llm_options)
        engine.load_weights = None
        log, pushes = train(folder, engine, options)
        return log["sampling/sampling_logp_difference/mean"], pushes

    (gaps, pushes), (unquantized_gaps, _) = alone(run), alone(lambda: run(quantization=None))
    assert pushes == 3
    assert max(gaps) < min(unquantized_gaps) / 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantization_config": {"load_in_4bit": True}}, "Give `quantization_config` the same"),
        ({"peft_config": tiny.lora(use_dora=True)}, "vLLM needs a plain LoRA"),
    ],
)
def test_a_4_bit_run_that_vllm_could_not_follow_is_refused(options, message):
    defaults = {"peft_config": tiny.lora(), "quantization_config": tiny.FOUR_BITS}
    with pytest.raises(ValueError, match=message):
        train(tiny.saved(real_vllm.model(intermediate_size=128), "base"), VLLMEngine(), defaults | options)


@pytest.mark.parametrize(("strategy", "group_size"), [("fsdp2", 1), ("ddp", 2)])
def test_other_layouts(strategy, group_size):
    def run():
        return train(real_vllm.model(), VLLMEngine(tensor_parallel_size=group_size, **SMALL), **spread(strategy))

    assert_agrees(*on_ranks(run)[0])


@pytest.mark.parametrize("options", [{}, {"enable_sleep_mode": True}], ids=str)
def test_a_new_engine_ends_an_old_one_in_the_same_process(options):
    """The old VLLMEngine is gone by then, as in a notebook whose cell runs again."""

    def as_in_a_notebook():
        engine = VLLMEngine(**SMALL, **options)
        train(real_vllm.model(), engine, {"peft_config": tiny.lora()}, max_steps=1)
        [old_weights] = engine.llm.apply_model(lambda model: list(map(weakref.ref, model.parameters())))
        del engine
        gc.collect()
        outcome = train(real_vllm.model(seed=1), VLLMEngine(**SMALL), callbacks=[Collect()])
        return [tuple(weight().shape) for weight in old_weights if weight() is not None], outcome

    class Collect(L.Callback):
        def on_train_batch_end(self, *_):
            gc.collect()

    survivors, outcome = alone(as_in_a_notebook)
    assert survivors == []
    assert_agrees(*outcome)


def test_a_resume_with_sleep_and_narrowed_sampling():
    """Sleep frees nothing on a CPU, so this shows only that the calls are right."""
    folder = tiny.saved(real_vllm.model(), "base")
    sampling = Sampling(num_generations=4, max_completion_length=6, temperature=0.7, top_p=0.9, top_k=12, min_p=0.02)

    def run(**options):
        engine = VLLMEngine(folder, enable_sleep_mode=True, **SMALL)
        return train(folder, engine, {"peft_config": tiny.lora(), "sampling": sampling}, **options)

    unbroken = alone(lambda: run(**saving(every_n_train_steps=2)))
    resumed = alone(lambda: run(ckpt_path="saved/2.ckpt"))
    assert_agrees(*unbroken)
    assert_agrees(*resumed, expected_pushes=1)
    assert resumed[0]["reward"] == unbroken[0]["reward"][2:]


@pytest.mark.parametrize("strategy", [None, "zero2"])
def test_one_push_before_each_generation_that_follows_a_change(strategy):
    """Rollouts at steps 0, 2 and 4. Validations of two batches at 0, 3 and 6. Step 2 is skipped."""

    class Poison(L.Callback):
        def on_before_backward(self, trainer, module, loss):
            if trainer.global_step == 2:
                loss.register_hook(lambda gradient: gradient * torch.nan)

    def run():
        module = {"objective": Objective(num_iterations=2), "val_every_n_steps": 3}
        data = prompts(LONG_PROMPTS, val=["1", "2", "3"], prompts_per_step=2)
        options = {"max_steps": 6, "num_sanity_val_steps": -1, "callbacks": [Poison()]}
        return train(
            real_vllm.model(), VLLMEngine(**SMALL), module, data, **options, **spread(strategy) if strategy else {}
        )

    assert_agrees(*on_ranks(run, 2 if strategy else 1)[0], expected_pushes=len([0, 2, 4, 6]))


@pytest.mark.parametrize("skipped", ["load_weights", "reset_prefix_cache"])
def test_the_checks_here_would_notice_a_push_that_was_left_out(skipped):
    def run():
        engine = VLLMEngine(tiny.saved(real_vllm.model(), "base"), **SMALL)
        setattr(engine, skipped, lambda *args, **kwargs: None)
        return train("base", engine, {"max_logprob_gap": 0.3 if skipped == "load_weights" else None})[0]

    if skipped == "load_weights":
        with pytest.raises(RankFailure, match="SamplerMismatchError"):
            alone(run)
    else:
        assert max(alone(run)[GAP]) > 0.05


def test_names_that_vllm_ignores_are_noticed(monkeypatch):
    model = real_vllm.model()
    model.model.norm.bias = torch.nn.Parameter(torch.zeros(64))
    with pytest.raises(RankFailure, match=r"ignored 1 of the policy's weights, such as `model\.norm\.bias`"):
        alone(lambda: train(model, VLLMEngine(**SMALL)))

    def renamed(self, folder, save=Adapter.save):
        save(Adapter(self.config, {name.replace("layers", "blocks"): w for name, w in self.weights.items()}), folder)

    monkeypatch.setattr(Adapter, "save", renamed)
    with pytest.raises(RankFailure, match="vLLM ignores this adapter"):
        alone(lambda: train(real_vllm.model(), VLLMEngine(**SMALL), {"peft_config": tiny.lora()}))


def test_so_is_one_kind_of_layer_that_vllm_does_not_adapt():
    def run():
        engine = VLLMEngine(lora_target_modules=["qkv_proj", "o_proj", "gate_up_proj"], **SMALL)
        train(real_vllm.model(), engine, {"peft_config": tiny.lora()})

    with pytest.raises(RankFailure, match=r"ignores the adapter on \['model.layers.\*.mlp.down_proj'\].* Leave these"):
        alone(run)


def test_seeds_stop_rules_and_a_foreign_modules_pushes():
    folder = tiny.saved(real_vllm.model(), "base")

    class Probing(SFT):
        def on_validation_end(self):
            sampling = Sampling(max_completion_length=9)
            requests = [Request([1, 7], list(range(20))), Request([1, 7], [3])]
            self.completions = self.engine.generate(requests, sampling, frozenset({8, 9}))

    def run():
        module = Probing(folder, VLLMEngine(max_model_len=64, **SMALL))
        fitted = trainer(max_steps=6, val_check_interval=3)
        fitted.fit(module)
        [sync] = [callback for callback in fitted.callbacks if isinstance(callback, VLLMWeightSync)]
        with pytest.raises(RuntimeError, match="would generate from stale weights"):
            module.on_validation_end()
        return module.completions, sync.pushes, fitted.logger["accuracy"]

    completions, pushes, accuracies = alone(run)
    assert (pushes, len(accuracies)) == (2, 2)
    assert completions[-1].token_ids == completions[3].token_ids
    assert len({tuple(completion.token_ids) for completion in completions}) > 15
    for completion in completions:
        assert not {8, 9} & set(completion.token_ids[:-1])
        assert completion.truncated == (completion.token_ids[-1] not in (8, 9))
        assert len(completion.token_ids) == 9 or not completion.truncated
    assert any(tiny.EOS in completion.token_ids[:-1] for completion in completions)


@pytest.mark.parametrize("merge", [False, True])
def test_vllm_loads_the_exports(merge):
    module = grpo(tiny.saved(real_vllm.model(), "base"), peft_config=tiny.lora())
    fit(module, callbacks=[HFExport("export", merge=merge)])

    def generate():
        from vllm import LLM, SamplingParams
        from vllm.lora.request import LoRARequest

        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        llm = LLM("export" if merge else "base", dtype="float32", enable_lora=not merge, **SMALL)
        adapter = None if merge else LoRARequest("trained", 1, str(Path("export").resolve()))
        [answer] = llm.generate("1+2", SamplingParams(max_tokens=4, logprobs=0, seed=0), lora_request=adapter)
        tokens, scores = list(answer.outputs[0].token_ids), answer.outputs[0].logprobs
        expected = logprobs(module.model.eval(), list(answer.prompt_token_ids), tokens).tolist()
        assert [scored[token].logprob for token, scored in zip(tokens, scores, strict=True)] == pytest.approx(
            expected, abs=1e-3
        )
        return llm  # Kept alive by the caller: its end would close the process group.

    assert alone(lambda: vars(module).setdefault("llm", generate()) is not None)


@pytest.mark.parametrize("strategy", [None, "zero3"])
def test_an_agents_rollout_wakes_vllm_once(strategy):
    def run():
        engine, sleeps = VLLMEngine(enable_sleep_mode=True, **SMALL), []
        watch = LambdaCallback(on_train_start=lambda *_: setattr(engine.llm, "sleep", lambda level: sleeps.append(1)))
        options = {"agent": agents.wanderer, "sampling": agents.SAMPLING}
        return *train(
            real_vllm.model(), engine, options, callbacks=[watch], **spread(strategy) if strategy else {}
        ), sleeps

    for log, pushes, sleeps in on_ranks(run, 2 if strategy else 1):
        assert_agrees(log, pushes)
        assert min(log["episodes/mean_turns"]) > 1
        assert len(sleeps) == 3


def test_tools_stop_strings_and_limits():
    def run():
        engine = VLLMEngine(**SMALL)
        module = talker(real_vllm.model(), engine=engine, sampling=replace(SAMPLING, stop_strings=["12", "3+"]))
        log = fit(module, chats()).logger
        plain = VLLMEngine(**SMALL)
        plain.tokenizer = tiny.tokenizer()
        checking = LambdaCallback(on_train_batch_end=lambda *_: check_cuts(plain))
        fit(grpo(real_vllm.model(), engine=plain), max_steps=1, accumulate_grad_batches=1, callbacks=[checking])
        return log

    log = alone(run)
    assert max(log[GAP]) < 1e-3 < min(log["tools/call_frequency"])
