"""The strategy and the number of ranks only cut a step into pieces: every layout ends at the weights of one process."""

import gc
import math
import weakref
from functools import partial

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import strategies
from lightning.pytorch.callbacks import LambdaCallback

from grpo_lightning import Objective, RewardModel, Sampling
from grpo_lightning.distributed.weights import is_sharded
from grpo_lightning.engines import TorchEngine
from grpo_lightning.policy.paths import FAST
from grpo_lightning.policy.policy import Policy
from tests import tiny
from tests.ranks import LOOPBACK, SHARDED, STRATEGIES, RankFailure, on_ranks, spread, stored_share, whole_weights
from tests.runs import TOLERANCE, assert_identical, fit, grpo, hashed, is_timing, prompts, update_error, weights

OFF_POLICY = Objective(beta=0.1, num_iterations=2, epsilon=0.05)
SEVEN = Sampling(num_generations=7, max_completion_length=6)
SHORT = Sampling(num_generations=3, max_completion_length=5)  # Without a gather, each token costs one.
ONE_PROCESS = {}


def outcome(build, data, steps, **options):
    module = build()
    log = fit(module, data(), max_steps=steps, **options).logger
    facts = {"stored": stored_share(module), "is_fast": module._policy.path is FAST, "log": log}
    return facts | {"trained": whole_weights(module.model), "frozen": whole_weights(module.model, trainable=False)}


def check_same_as_one_process(strategy, build, data=prompts, steps=4, ranks=2, zero=None, case=None, **options):
    """`build` makes the module. Seven prompts at three a step divide by nothing, and leave one for the third step.

    Calls that name the same `case` are compared with the same run in one process.
    """
    if case is None or case not in ONE_PROCESS:
        ONE_PROCESS[case] = outcome(build, data, steps, **options | {"accumulate_grad_batches": 1})
    alone = ONE_PROCESS[case]
    first, *others = on_ranks(
        lambda: outcome(build, data, steps, **options | spread(strategy, ranks, **zero or {})), ranks
    )

    assert update_error(weights(build().model), first["trained"], alone["trained"]) < TOLERANCE
    for other in others:
        assert_identical(other["trained"], first["trained"])
    if alone["frozen"]:
        assert_identical(first["frozen"], alone["frozen"])
    assert first["stored"] == pytest.approx(1 / ranks if strategy in SHARDED else 1, abs=0.03)
    assert first["is_fast"] == alone["is_fast"]
    assert [row.keys() for row in first["log"].rows] == [row.keys() for row in alone["log"].rows]
    for name in {name for row in alone["log"].rows for name in row if not is_timing(name)}:
        assert first["log"][name] == pytest.approx(alone["log"][name], rel=1e-3, abs=1e-4), name
    return first


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(("lora", "checkpointing"), [(False, False), (False, True), (True, False), (True, True)])
def test_across_an_epochs_end(strategy, lora, checkpointing, model_folder):
    if lora and checkpointing:  # Under an adapter, only the input of a later layer needs a gradient.
        model_folder = tiny.saved(tiny.model(), "base")
    options = {"peft_config": tiny.narrow_lora() if lora else None, "gradient_checkpointing": checkpointing}

    def build():
        return grpo(model_folder, objective=OFF_POLICY, sampling=SEVEN, **options)

    data = partial(prompts, tiny.PROMPTS[:5], val=tiny.PROMPTS[:4])
    assert check_same_as_one_process(strategy, build, data, steps=5, case=("epochs", lora, checkpointing))["is_fast"]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_fewer_prompts_than_ranks_and_a_rank_with_nothing_unmasked(strategy):
    objective = Objective(beta=0.1, mask_truncated_completions=True)
    sampling = Sampling(num_generations=3, max_completion_length=3)
    log = check_same_as_one_process(
        strategy,
        lambda: grpo(objective=objective, sampling=sampling),
        lambda: prompts(tiny.PROMPTS[:4], prompts_per_step=1),
        steps=5,
        case="masked",
    )["log"]
    unmasked = {round(3 * (1 - share)) for share in log["completions/clipped_ratio"]}
    assert unmasked >= {0, 1}


@pytest.mark.parametrize("strategy", SHARDED)
@pytest.mark.parametrize("gathers", [True, False])
def test_more_ranks_than_completions(strategy, gathers, monkeypatch):
    def decode(policy, *arguments, decode=Policy.decode):
        assert is_sharded(policy.model) == (dist.is_initialized() and not gathers)
        decode(policy, *arguments)

    monkeypatch.setattr(Policy, "decode", decode)

    def build():
        pair = Sampling(num_generations=2, max_completion_length=5)
        return grpo(objective=Objective(beta=0.1), sampling=pair, engine=TorchEngine(gathers))

    check_same_as_one_process(strategy, build, lambda: prompts(prompts_per_step=1), steps=2, ranks=3)


@pytest.mark.parametrize("strategy", SHARDED)
@pytest.mark.parametrize("family", ["qwen2", "gpt2", "mixtral", "gemma2", "falcon"])
@pytest.mark.parametrize("gathers", [True, False])
def test_other_families_on_both_paths_gathered_or_not(strategy, family, gathers):
    def build():
        return grpo(tiny.model(family), objective=Objective(beta=0.1), sampling=SHORT, engine=TorchEngine(gathers))

    check_same_as_one_process(strategy, build, partial(prompts, tiny.PROMPTS[:4]), steps=2, case=family)


@pytest.mark.parametrize("strategy", SHARDED)
@pytest.mark.parametrize("options", [None, {"modules_to_save": ["lm_head"]}, {"use_dora": True}], ids=str)
def test_other_adapters_loaded_sharded(strategy, options, model_folder):
    if options is None:
        tiny.trained_adapter(grpo(model_folder).model).save_pretrained("adapter")

    def build():
        source = {"model": model_folder, "peft_config": tiny.lora(**options)} if options else {"model": "adapter"}
        return grpo(**source, objective=OFF_POLICY)

    log = check_same_as_one_process(strategy, build, steps=3, case=str(options))["log"]
    assert log["kl"][0] == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("strategy", SHARDED)
def test_ranks_whose_heads_need_unequally_many_chunks(strategy, monkeypatch):
    monkeypatch.setattr("grpo_lightning.policy.head.CPU_CHUNK_LOGITS", 3 * len(tiny.VOCABULARY))

    def build():
        return grpo(tiny.shallow(tie_word_embeddings=True), objective=OFF_POLICY)

    check_same_as_one_process(strategy, build, partial(prompts, tiny.PROMPTS[:4]))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_reward_models_clipping_and_a_schedule(strategy, model_folder, classifier_folder):
    def build():
        built = RewardModel(tiny.classifier(3, num_hidden_layers=1), tiny.tokenizer(), label=2, batch_size=4)
        rewards = [RewardModel(classifier_folder, batch_size=2), hashed, built]
        return grpo(model_folder, rewards, lr_scheduler_type="linear", weight_decay=0.1)

    log = check_same_as_one_process(strategy, build, steps=3, case="reward models", gradient_clip_val=0.3)["log"]
    assert min(log["grad_norm"]) > 0.3


@pytest.mark.parametrize(("strategy", "offloaded"), [("zero2", ["optimizer"]), ("zero3", ["optimizer", "param"])])
def test_offloading(strategy, offloaded, model_folder):
    def check(trainer, _):
        if trainer.world_size > 1:
            engine = trainer.strategy.model
            offloads = {"optimizer": engine.zero_offload_optimizer(), "param": engine.zero_offload_param()}
            assert [name for name, options in offloads.items() if options and options.device == "cpu"] == offloaded

    zero = {f"offload_{name}": {"device": "cpu", "pin_memory": False} for name in offloaded}
    build = partial(grpo, model_folder, objective=OFF_POLICY)
    check_same_as_one_process(strategy, build, steps=3, zero=zero, callbacks=[LambdaCallback(on_train_start=check)])


def test_zero3_with_its_small_parameters_kept_whole():
    zero = {"stage3_param_persistence_threshold": 200}
    check_same_as_one_process("zero3", lambda: grpo(tiny.trained_adapter(), objective=OFF_POLICY), steps=3, zero=zero)


def test_zero3_loads_every_model_sharded(model_folder, classifier_folder):
    def load():
        shares = []

        class Loading(type(grpo())):
            def configure_model(self):
                super().configure_model()
                shares.extend([stored_share(self.model), stored_share(self.reward_models)])

        module = Loading(model_folder, [RewardModel(classifier_folder)], objective=OFF_POLICY, sampling=SEVEN)
        fit(module, **spread("zero3"))
        snapshot = sum(part.numel() for part in module._reference._snapshot.values())
        return *shares, snapshot / tiny.shallow().num_parameters(), stored_share(grpo(model_folder).model)

    assert on_ranks(load)[0] == pytest.approx((0.5, 0.5, 0.5, 1))


@pytest.mark.parametrize("strategy", SHARDED)
def test_the_copy_for_generation_is_freed_at_once(strategy):
    def copy_survives():
        module = grpo()
        fit(module, **spread(strategy))
        gc.disable()
        weight = weakref.ref(next(module._policy.unsharded().model.parameters()))
        return weight() is not None

    assert on_ranks(copy_survives) == [False, False]


@pytest.mark.parametrize("strategy", ["zero2", "zero3", "fsdp2"])
@pytest.mark.parametrize("lora", [False, True])
def test_bf16_moves_every_trainable_weight_and_no_other(strategy, lora, model_folder):
    def build():
        base = {"peft_config": tiny.lora(), "model_init_kwargs": {"dtype": "bfloat16"}} if lora else {}
        return grpo(model_folder, objective=Objective(beta=0.1), optimizer=None, learning_rate=0.01, **base)

    def train():
        module = build()
        log = fit(module, precision="bf16-mixed", **spread(strategy)).logger
        frequencies = [buffer for name, buffer in module.named_buffers() if name.endswith(".inv_freq")]
        return whole_weights(module.model), whole_weights(module.model, False), frequencies, log["kl"][0]

    (trained, frozen, [frequencies], first_kl), (other_rank, *_) = on_ranks(train)
    start = build().model
    assert_identical(trained, other_rank)
    assert all(not torch.equal(weight.to(trained[name]), trained[name]) for name, weight in weights(start).items())
    assert all(torch.equal(weight, frozen[name]) for name, weight in weights(start, False).items())
    assert torch.equal(frequencies, tiny.shallow().model.rotary_emb.inv_freq)
    assert first_kl == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_gradient_that_is_not_finite_on_one_rank_is_skipped_on_all(strategy):
    class Poison(L.Callback):
        def on_before_backward(self, trainer, module, loss):
            if trainer.global_rank == 1 and trainer.global_step == 1:
                loss.register_hook(lambda gradient: gradient * torch.nan)

    def train():
        history = []
        remember = LambdaCallback(on_train_batch_end=lambda _, module, *__: history.append(whole_weights(module.model)))
        log = fit(grpo(), max_steps=3, callbacks=[Poison(), remember], **spread(strategy)).logger
        return history[1::2], log["grad_norm"]

    (before, after, later), norms = on_ranks(train)[0]
    assert not any(torch.equal(later[name], after[name]) for name in after)
    assert_identical(after, before)
    assert list(map(math.isfinite, norms)) == [True, False, True]


def test_the_notebook_launcher_brings_the_weights_back(model_folder, monkeypatch):
    for name, value in LOOPBACK.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("MASTER_PORT", "")
    monkeypatch.delenv("MASTER_PORT")
    alone, forked, start = (grpo(model_folder, peft_config=tiny.lora(), objective=OFF_POLICY) for _ in range(3))
    fit(alone, max_steps=4)
    fit(forked, max_steps=4, strategy="ddp_notebook", devices=2)
    assert update_error(weights(start.model), weights(forked.model), weights(alone.model)) < TOLERANCE


@pytest.mark.parametrize("strategy", ["ddp", *SHARDED])
def test_two_nodes(strategy, monkeypatch):
    def train():
        monkeypatch.setenv("NODE_RANK", str(dist.get_rank()))
        monkeypatch.setenv("LOCAL_RANK", "0")
        module = grpo(objective=OFF_POLICY)
        fit(module, num_nodes=2, **spread(strategy, devices=1))
        return whole_weights(module.model)

    alone = grpo(objective=OFF_POLICY)
    fit(alone)
    assert update_error(weights(tiny.shallow()), on_ranks(train)[1], weights(alone.model)) < TOLERANCE


def test_lightnings_own_deepspeed_strategy():
    def train():
        module = grpo(objective=OFF_POLICY)
        fit(module, strategy=strategies.DeepSpeedStrategy(stage=3, reduce_bucket_size=100_000), devices=2)
        return whole_weights(module.model)

    alone = grpo(objective=OFF_POLICY)
    fit(alone)
    assert update_error(weights(tiny.shallow()), on_ranks(train)[0], weights(alone.model)) < TOLERANCE


def test_a_sharded_module_is_refused_by_a_trainer_that_does_not_shard():
    def train_twice():
        module = grpo()
        fit(module, **spread("zero3"))
        fit(module, **spread("ddp"))

    with pytest.raises(RankFailure, match="An earlier Trainer has sharded"):
        on_ranks(train_twice)


@pytest.mark.parametrize(
    ("strategy", "message"),
    [
        (lambda: spread("zero0")["strategy"], "ZeRO `stage` 1, 2 or 3"),
        (lambda: strategies.ModelParallelStrategy(tensor_parallel_size=2), "Tensor parallelism"),
        (lambda: strategies.ModelParallelStrategy(save_distributed_checkpoint=False), "save_distributed_checkpoint"),
    ],
)
def test_strategies_that_would_train_wrongly_are_refused(strategy, message):
    with pytest.raises(ValueError, match=message):
        fit(grpo(), strategy=strategy(), devices=1)
