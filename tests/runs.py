"""Short training runs, and ways to compare them."""

import zlib
from functools import partial

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import Logger

from grpo_lightning import GRPOModule, PromptDataModule, Sampling
from tests import tiny

LEARNING_RATE = 0.2
SAMPLING = Sampling(num_generations=3, max_completion_length=8)
# Relative to the size of the update. fp32 rounding gives about 1e-6, and the smallest real fault about 1e-2.
TOLERANCE = 1e-4


def hashed(completion_ids):
    """A reward under which hardly any group ties."""
    return [zlib.crc32(bytes(token_ids)) / 2**32 for token_ids in completion_ids]


class Recorder:
    """A reward that keeps each rollout as (prompt ids, completion ids, scores)."""

    def __init__(self, score=hashed):
        self.score, self.rollouts = score, []

    def __call__(self, prompts, completion_ids):
        scores = self.score(completion_ids)
        prompt_ids = [[tiny.BOS, *map(tiny.VOCABULARY.index, prompt)] for prompt in prompts]
        self.rollouts.append((prompt_ids, completion_ids, scores))
        return scores


class Log(Logger):
    name = version = "log"

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append({"step": step, **metrics})

    def log_hyperparams(self, params):
        pass

    def __getitem__(self, name):
        return [row[name] for row in self.rows if name in row]


def grpo(model=None, rewards=(hashed,), kind=GRPOModule, **options):
    """SGD by default, because Adam hides errors of scale."""
    model = tiny.shallow() if model is None else model
    defaults = {"sampling": SAMPLING, "optimizer": partial(torch.optim.SGD, lr=LEARNING_RATE)}
    if isinstance(model, torch.nn.Module):
        defaults["tokenizer"] = tiny.tokenizer()
    return kind(model, list(rewards), **defaults | options)


def prompts(train=tiny.PROMPTS, **options):
    """Seven prompts, three a step: an epoch's third step is short."""
    return PromptDataModule(train, **{"prompts_per_step": 3} | options)


def trainer(**options):
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    defaults = {"accelerator": "cpu", "logger": Log(), "log_every_n_steps": 1, "num_sanity_val_steps": 0}
    return L.Trainer(**quiet | defaults | options)


def fit(module, data=None, ckpt_path=None, **options):
    """Two steps of two micro-batches, unless told otherwise."""
    length = {} if "max_epochs" in options else {"max_steps": 2}
    fitted = trainer(**length | {"accumulate_grad_batches": 2} | options)
    fitted.fit(module, datamodule=data or prompts(), ckpt_path=ckpt_path)
    return fitted


def saving(**options):
    """The Trainer's options that keep a checkpoint of each step as saved/N.ckpt."""
    saver = ModelCheckpoint("saved", "{step}", save_top_k=-1, auto_insert_metric_name=False, **options)
    return {"callbacks": [saver], "enable_checkpointing": True}


def is_timing(name):
    return name in ("step_time", "tokens_per_second") or name.startswith("time/")


def weights(model, trainable=True):
    named = model.named_parameters()
    return {name: parameter.detach().clone() for name, parameter in named if parameter.requires_grad == trainable}


def update_error(start, actual, expected):
    """The distance between two sets of weights, as a share of how far the expected ones moved."""

    def distance(first, second):
        assert first.keys() == second.keys()
        return torch.cat([(first[name].double() - second[name].double()).flatten() for name in first]).norm().item()

    moved = distance(start, expected)
    assert moved > 1e-3, "The weights hardly moved, so agreeing would prove nothing."
    return distance(actual, expected) / moved


def assert_identical(first, second):
    assert first
    assert first.keys() == second.keys()
    assert [name for name in first if not torch.equal(first[name], second[name])] == []
