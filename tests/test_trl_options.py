"""Each of TRL's options either works under its own name, or is answered with ours."""

import dataclasses
import inspect
from pathlib import Path

import pytest

from grpo_lightning import GRPOModule, Objective, PromptDataModule, Sampling
from grpo_lightning._common.trl_options import COUNTERPARTS
from grpo_lightning._common.unknown_options import SECTIONS, advice, options_of
from grpo_lightning.callbacks import AlignedCheckpoint
from tests.runs import fit, grpo


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: GRPOModule("m", reward_funcs=[len]), r"TRL's name. Use `GRPOModule\(rewards=...\)`"),
        (lambda: GRPOModule("m", [len], beta=0.1), r"belongs in `Objective\(beta=...\)`"),
        (lambda: GRPOModule("m", [len], max_steps=3), r"belongs in `Trainer\(max_steps=...\)`"),
        (lambda: GRPOModule("m", [len], learning_rat=3), "Did you mean `learning_rate`"),
        (lambda: GRPOModule("m", [len], num_generation=3), r"Did you mean `Sampling\(num_generations=...\)`"),
        (lambda: Sampling(repetition_penalty=1.1), "not supported"),
        (lambda: GRPOModule("m", [len], ddp_timeout=3), "has no counterpart here"),
        (lambda: Objective(steps_per_generation=2), r"Objective\(steps_per_rollout=...\)"),
        (lambda: PromptDataModule(train_dataset=[], eval_dataset=[]), r"(?s)\(train=...\).*\(val=...\)"),
    ],
)
def test_an_unknown_keyword_is_answered(build, message):
    with pytest.raises(TypeError, match=message):
        build()


def test_a_keyword_that_a_subclass_passes_on_is_answered():
    class Own(GRPOModule):
        def __init__(self, scale=1, **options):
            super().__init__(**options)

    with pytest.raises(TypeError, match=r"Trainer\(default_root_dir=...\)"):
        Own(scale=2, model="m", rewards=[len], output_dir="x")


def test_every_counterpart_exists_and_none_hides_an_option_of_ours():
    keys = {f"{section}.{option}" for section in SECTIONS for option in options_of(section)}
    assert {counterpart.key for counterpart in COUNTERPARTS.values()} <= {*keys, "", "ckpt_path"}
    assert not COUNTERPARTS.keys() & {key.rpartition(".")[2] for key in keys}


def test_every_option_that_trl_adds_to_transformers_has_an_answer():
    trl, transformers = pytest.importorskip("trl"), pytest.importorskip("transformers")
    names = [
        {field.name for field in dataclasses.fields(kind)} for kind in (trl.GRPOConfig, transformers.TrainingArguments)
    ]
    answers = {name: advice(name, [], in_python=True) for name in names[0] - names[1]}
    assert [name for name, answer in answers.items() if "TRL's" not in answer and "belongs" not in answer] == []


def test_the_answer_for_save_total_limit_keeps_the_newest_checkpoints():
    saver = AlignedCheckpoint("kept", "{step}", every_n_train_steps=1, save_top_k=2, monitor="step", mode="max")
    fit(grpo(), max_steps=4, callbacks=[saver], enable_checkpointing=True)
    assert sorted(path.name for path in Path("kept").iterdir()) == ["step=3.ckpt", "step=4.ckpt"]


def test_lightning_still_sees_which_arguments_a_class_takes():
    arguments = inspect.getfullargspec(PromptDataModule.__init__)
    assert arguments.varkw is None
    assert "train" in arguments.args
