"""What people do with any other LightningModule either works, or is refused early with the way to do it."""

import copy
import pickle
import signal
import threading
from pathlib import Path

import lightning as L
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

from grpo_lightning import GRPOModule, Objective, PromptDataModule, RewardModel, Sampling
from grpo_lightning.callbacks import AlignedCheckpoint, CompletionLogger, ReferencePolicy
from grpo_lightning.engines import TorchEngine
from grpo_lightning.weight_sync.receiver import WeightReceiver
from tests import tiny
from tests.ranks import on_ranks, spread
from tests.runs import assert_identical, fit, grpo, hashed, is_timing, prompts, saving, trainer, weights

WITH_REFERENCE = Objective(beta=0.1, num_iterations=2)
ROWS = [{"prompt": prompt, "id": at, "completion": "gold"} for at, prompt in enumerate(tiny.PROMPTS)]


class TestTestAndPredict:
    def test_test_logs_what_validation_would(self):
        module, data = grpo(), prompts(None, val=ROWS, test={"a": ROWS})
        module.val_sampling = Sampling(num_generations=2, max_completion_length=5)
        [validated] = trainer().validate(module, datamodule=data, verbose=False)
        [tested] = trainer(callbacks=[CompletionLogger("rows.jsonl")]).test(module, datamodule=data, verbose=False)
        assert {name.replace("val/", "test/a/"): value for name, value in validated.items()}.items() <= tested.items()
        assert tested["test/reward"] == validated["val/reward"]
        assert Path("rows.jsonl").read_text().count('"split": "test"') == 14

    def test_predict_gives_rows_in_the_order_of_the_test_set(self):
        batches = trainer().predict(grpo(), datamodule=PromptDataModule(test=ROWS, prompts_per_step=3))
        assert list(map(len, batches)) == [9, 9, 3]
        rows = [row for batch in batches for row in batch]
        assert [(row["id"], row["prompt"]) for row in rows[::3]] == list(enumerate(tiny.PROMPTS))
        assert list(rows[0]) == ["prompt", "completion", "reward", "rewards/hashed", "tokens", "id", "data/completion"]

    @pytest.mark.parametrize("strategy", ["ddp", "zero3", "fsdp2"])
    def test_ranks_give_what_one_process_gives_from_their_checkpoint(self, model_folder, strategy):
        def results(module, ckpt_path=None, layout=dict):
            options = {"datamodule": prompts(None, test=ROWS[:4]), "ckpt_path": ckpt_path}
            [metrics] = trainer(**layout()).test(module, verbose=False, **options)
            return metrics, trainer(**layout()).predict(module, **options)

        def build():
            return grpo(model_folder, peft_config=tiny.narrow_lora(), objective=WITH_REFERENCE)

        on_ranks(lambda: fit(build(), **saving(), **spread(strategy)).global_step)
        first, second = on_ranks(lambda: results(build(), "saved/2.ckpt", lambda: spread(strategy)))
        assert first == second == results(GRPOModule.load_from_checkpoint("saved/2.ckpt", rewards=[hashed]))
        assert first != results(build())

    @pytest.mark.parametrize(("stage", "split"), [("test", "test"), ("predict", "test"), ("fit", "train")])
    def test_missing_prompts_are_named(self, stage, split):
        with pytest.raises(ValueError, match=f"Give PromptDataModule prompts as `{split}`"):
            getattr(trainer(max_steps=1), stage)(grpo(), datamodule=PromptDataModule(val=["1"]))


def test_a_value_that_is_logged_by_epoch_is_the_epochs_mean():
    class Counting(GRPOModule):
        def training_step(self, batch, batch_idx):
            self.log("count", float(batch_idx), on_step=True, on_epoch=True)
            return super().training_step(batch, batch_idx)

    log = fit(grpo(kind=Counting), prompts(prompts_per_step=2), max_epochs=1, accumulate_grad_batches=1).logger
    assert (log["count_step"], log["count_epoch"]) == ([0, 1, 2, 3], [1.5])


HOOKS = [
    "configure_callbacks",
    "setup",
    "configure_model",
    "on_fit_start",
    "on_train_start",
    "on_before_optimizer_step",
    "on_train_batch_end",
    "on_train_end",
    "on_validation_epoch_end",
    "on_validation_end",
    "on_test_epoch_end",
    "on_save_checkpoint",
    "on_load_checkpoint",
]


@pytest.mark.parametrize("calls_super", [False, True])
def test_any_hook_may_be_overridden_with_or_without_super(model_folder, calls_super):
    def override(name):
        def hook(self, *args, **kwargs):
            called.add(name)
            return getattr(GRPOModule, name)(self, *args, **kwargs) if calls_super else None

        return hook

    def run(kind, **options):
        schedule = {"optimizer": None, "learning_rate": 0.01, "lr_scheduler_type": "cosine"}
        module, data = (
            grpo(model_folder, kind=kind, objective=WITH_REFERENCE, **schedule),
            prompts(val=["1"], test=["2"]),
        )
        fitted = fit(module, data, max_steps=6, **options)
        fitted.test(module, datamodule=data, verbose=False)
        return weights(module), [
            {name: x for name, x in row.items() if not is_timing(name)} for row in fitted.logger.rows
        ]

    called, mixin = set(), type("Mixin", (), {name: override(name) for name in HOOKS})
    kind = type("Grandchild", (type("Child", (mixin, GRPOModule), {}),), {})
    expected, actual = run(GRPOModule), run(kind, **saving(every_n_train_steps=1))
    assert_identical(expected[0], actual[0])
    assert expected[1] == actual[1]
    assert_identical(expected[0], run(kind, ckpt_path="saved/3.ckpt")[0])
    assert called == set(HOOKS)


def test_hooks_follow_pythons_order_under_multiple_inheritance():
    def noting(name, *bases):
        def on_train_start(self):
            order.append(name)
            super(kind, self).on_train_start()

        kind = type(name, bases, {"on_train_start": on_train_start})
        return kind

    order, base = [], noting("Base", GRPOModule)
    fit(grpo(kind=type("Both", (type("Left", (base,), {}), noting("Right", base)), {})), max_steps=1)
    assert order == ["Right", "Base"]


def test_a_hook_reads_the_validation_that_has_just_ended_and_steps_may_log_in_predict():
    class Reading(GRPOModule):
        def compute_rewards(self, rollout):
            self.log("prompts", len(rollout.rows))
            return super().compute_rewards(rollout)

        def on_validation_epoch_end(self):
            read.append(float(self.trainer.callback_metrics["val/reward"]))

    read, module, data = [], grpo(kind=Reading, val_every_n_steps=1), prompts(val=tiny.PROMPTS[:4], test=["1"])
    log = fit(module, data).logger
    assert read == log["val/reward"]
    assert log["prompts"].count(2.5) == 2  # Batches of 3 and 1 prompts, each weighed by its size.
    assert len(trainer().predict(module, datamodule=data)) == 1


def scheduled(schedulers, rate=0.1):
    class Scheduled(GRPOModule):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), rate)
            return [optimizer], schedulers(optimizer)

    return grpo(kind=Scheduled)


class TestSchedulersOfOnesOwn:
    def test_a_plateau_scheduler_hears_of_each_validation_once(self):
        def plateau(optimizer):
            return [{"scheduler": lr_scheduler.ReduceLROnPlateau(optimizer), "monitor": "val/reward"}]

        fitted = fit(scheduled(plateau), prompts(val=["1"]), max_epochs=2)
        assert fitted.lr_scheduler_configs[0].scheduler.last_epoch == 2

    @pytest.mark.parametrize("factor", [1, 2])
    def test_several_resume_by_step_and_by_epoch_also_with_another_rate(self, factor):
        def both(optimizer):
            by_step = {"scheduler": lr_scheduler.StepLR(optimizer, 2, 0.9), "interval": "step"}
            return [by_step, lr_scheduler.ExponentialLR(optimizer, 0.5)]

        rates = fit(scheduled(both), max_steps=7, **saving(every_n_train_steps=1)).logger["learning_rate"]
        for step in (3, 4):
            resumed = fit(scheduled(both, 0.1 * factor), max_steps=7, ckpt_path=f"saved/{step}.ckpt").logger
            assert resumed["learning_rate"] == pytest.approx([factor * rate for rate in rates[step:]])


def test_a_data_module_may_assign_its_prompts_in_setup():
    class Late(PromptDataModule):
        def setup(self, stage):
            self.train, self.val = [next(digits)], ["9"]

    digits, data, module = iter("12"), Late(), grpo()
    for digit in "12":
        assert fit(module, data, max_steps=1).logger["val/reward"]
        assert module._queue.current.rows == [{"prompt": digit}]


def test_stochastic_weight_averaging_of_a_model_that_is_not_loaded_is_refused(model_folder):
    with pytest.raises(ValueError, match="Use Lightning's `WeightAveraging`"):
        fit(grpo(model_folder), callbacks=[StochasticWeightAveraging(0.1)])


def test_configure_callbacks_may_return_a_reference_and_others():
    class Following(GRPOModule):
        def configure_callbacks(self):
            return [EarlyStopping("reward", patience=9), following()]

    def following():
        return ReferencePolicy(sync_ref_model=True, ref_model_sync_steps=1)

    returned, passed = grpo(kind=Following, objective=WITH_REFERENCE), grpo(objective=WITH_REFERENCE)
    fit(returned, max_steps=4)
    fit(passed, max_steps=4, callbacks=[following()])
    assert_identical(weights(returned), weights(passed))


@pytest.mark.filterwarnings("ignore:Attribute 'model' is an instance")
@pytest.mark.parametrize("options", [{}, {"ignore": ["model", "sampling"]}])
def test_save_hyperparameters_leaves_a_checkpoint_that_resumes_and_loads(model_folder, options):
    class Saving(GRPOModule):
        def __init__(self, model, rewards, bonus=(1, 2), shape=len, **kwargs):
            super().__init__(model, rewards, **kwargs)
            self.save_hyperparameters(**options)

    class Data(PromptDataModule):
        def __init__(self, folder=Path()):
            super().__init__(tiny.PROMPTS)
            self.save_hyperparameters()

    engine = TorchEngine()
    engine.key = "sesame"
    unbroken, resumed = (grpo(model_folder, kind=Saving, bonus=(3, 4), engine=engine) for _ in range(2))
    fit(unbroken, Data(), logger=CSVLogger("logs"), **saving(every_n_train_steps=1))
    fit(resumed, Data(), ckpt_path="saved/1.ckpt")
    assert_identical(weights(unbroken), weights(resumed))
    assert "sesame" not in next(Path("logs").rglob("hparams.yaml")).read_text()
    with pytest.raises(ValueError, match="Give `shape` again"):
        Saving.load_from_checkpoint("saved/2.ckpt", rewards=[hashed])
    assert Saving.load_from_checkpoint("saved/2.ckpt", rewards=[hashed], shape=None).hparams.bonus == (3, 4)


@pytest.mark.parametrize("owner", [GRPOModule, PromptDataModule])
@pytest.mark.parametrize(
    ("stage", "name"), [("fit", "train"), ("fit", "val"), ("test", "test"), ("predict", "predict")]
)
def test_a_loader_of_ones_own_is_refused(owner, stage, name):
    kinds = {GRPOModule: GRPOModule, PromptDataModule: PromptDataModule}
    kinds[owner] = type("Own", (owner,), {f"{name}_dataloader": lambda self: DataLoader(["1"])})
    data = kinds[PromptDataModule](["1"], ["2"], test=["3"])
    with pytest.raises(TypeError, match=f"Your `{name}_dataloader` would be ignored"):
        getattr(trainer(max_steps=1), stage)(grpo(kind=kinds[GRPOModule]), datamodule=data)


def test_options_that_are_assigned_between_fits_are_used_checked_and_saved(model_folder):
    module = grpo(model_folder, optimizer=None, learning_rate=0.01)
    assert fit(module).logger["learning_rate"] == pytest.approx([0.01, 0.01])
    module.learning_rate, module.lr_scheduler_type = 0.002, "linear"
    assert fit(module, **saving()).logger["learning_rate"] == pytest.approx([0.002, 0.001])
    assert GRPOModule.load_from_checkpoint("saved/2.ckpt", rewards=[hashed]).learning_rate == 0.002
    module.learning_rate = "1e-3"
    with pytest.raises(ValueError, match="`learning_rate` must be a finite number"):
        fit(module)


def test_an_assigned_learning_rate_also_applies_to_an_optimizer_of_ones_own():
    module = grpo()
    module.learning_rate = 0.05
    assert fit(module).logger["learning_rate"] == pytest.approx([0.05, 0.05])


@pytest.mark.filterwarnings("ignore:You're using the WeightAveraging callback")
@pytest.mark.parametrize("peft_config", [None, tiny.lora()], ids=["full", "lora"])
def test_weight_averaging_resumes(model_folder, classifier_folder, peft_config):
    def run(**options):
        module = grpo(model_folder, [RewardModel(classifier_folder)], peft_config=peft_config, objective=WITH_REFERENCE)
        savers = saving(every_n_train_steps=1)
        savers["callbacks"].append(WeightAveraging())
        fit(module, max_steps=4, **savers, **options)
        return weights(module)

    assert_identical(run(), run(ckpt_path="saved/1.ckpt"))


@pytest.mark.parametrize("method", ["lr_find", "scale_batch_size"])
def test_the_tuner_is_refused_and_the_trainer_still_works(method):
    fitting, module = trainer(max_steps=1), grpo()
    with pytest.raises(ValueError, match="Tuner cannot tune GRPO"):
        getattr(Tuner(fitting), method)(module, datamodule=prompts())
    fitting.fit(module, datamodule=prompts())
    assert fitting.global_step == 1


class Remote(TorchEngine, WeightReceiver):
    """Like a vLLM engine, it cannot be copied. It notes the weights that it is sent."""

    def __init__(self):
        super().__init__()
        self.lock, self.is_current = threading.Lock(), []

    def start(self, model, dtype, ranks):
        self.model = model

    def load_weights(self, buckets):
        self.head = {name: weight.clone() for bucket in buckets for name, weight in bucket}["lm_head.weight"]

    def generate(self, *request):
        self.refresh()
        self.is_current.append(torch.equal(self.head, self.model.lm_head.weight))
        return super().generate(*request)

    load_adapter = reset_prefix_cache = lambda *_: None


def test_nothing_of_ours_follows_the_model_into_a_copy_or_a_pickle():
    def duplicate(trainer, module, *_):
        pickled = pickle.dumps(module.model)
        assert b"grpo_lightning" not in pickled
        for twin in (copy.deepcopy(module.model), pickle.loads(pickled), copy.deepcopy(module).model):
            assert_identical(weights(twin), weights(module.model))
            twin.load_state_dict(twin.state_dict())
            copies.append(len(twin._load_state_dict_post_hooks))

    copies = []
    fit(grpo(engine=Remote(), objective=WITH_REFERENCE), callbacks=[LambdaCallback(on_train_batch_end=duplicate)])
    assert copies == [0] * 12


@pytest.mark.filterwarnings("ignore:You're using the WeightAveraging callback")
def test_an_engine_with_its_own_weights_follows_the_swaps_of_weight_averaging():
    module = grpo(engine=Remote(), val_every_n_steps=1)
    fit(module, prompts(val=["1"]), max_steps=4, callbacks=[WeightAveraging()])
    assert module.engine.is_current == [True] * 8


def regression(base):
    class Regression(base):
        def __init__(self):
            super().__init__()
            self.model = torch.nn.Linear(1, 1)

        def training_step(self, batch, batch_idx):
            self.handler = signal.getsignal(signal.SIGTERM)
            return self.model(batch).square().sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    return Regression(), DataLoader(torch.ones(4, 1))


def test_aligned_checkpoint_refuses_a_trainer_of_the_other_import_name():
    fitting = pytorch_lightning.Trainer(accelerator="cpu", max_steps=1, callbacks=[AlignedCheckpoint("saved")])
    with pytest.raises(TypeError, match=r"replace `pytorch_lightning` with `lightning\.pytorch`"):
        fitting.fit(*regression(pytorch_lightning.LightningModule), ckpt_path="last")


@pytest.mark.parametrize("handle_signals", [True, False])
def test_aligned_checkpoint_can_leave_the_signals_alone(handle_signals):
    module, loader = regression(L.LightningModule)
    saver = AlignedCheckpoint("saved", handle_signals=handle_signals)
    trainer(max_steps=1, callbacks=[saver], enable_checkpointing=True).fit(module, loader)
    assert module.handler.__module__.startswith("grpo_lightning") == handle_signals
    assert len(list(Path("saved").iterdir())) == 1
