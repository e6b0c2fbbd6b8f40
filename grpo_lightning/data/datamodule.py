"""The prompts of a run, and how many of them make a step."""

import math
import warnings
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import datasets
import lightning as L
from typing_extensions import override

from grpo_lightning.arguments import require_instance, require_integer
from grpo_lightning.data.prompts import Prompts
from grpo_lightning.data.schedule import Schedule, Tickets
from grpo_lightning.data.tasks import Task

# The command line reads this type. With os.PathLike it would turn anything into a string, and with Any "42" into 42.
Source: TypeAlias = Task | str | Path | list[str | dict | list] | datasets.Dataset


class PromptDataModule(L.LightningDataModule):
    """Prompts for `GRPOModule`.

    Args:
        train: The training prompts: a JSONL file, a hub id, a list, a `datasets.Dataset` or a built-in task. Each row
            has a `prompt`, which is a string or a list of chat messages. Other columns go to the rewards.
        val: Held-out prompts, in the same forms. A hub id means its validation split, or else its test split.
        prompts_per_step: Prompts in one optimizer step, over all ranks and whatever the gradient accumulation.
        shuffle: Visit the prompts in a new order each epoch, drawn from the module's seed.
    """

    def __init__(
        self, train: Source, val: Source | None = None, prompts_per_step: int = 4, shuffle: bool = True
    ) -> None:
        super().__init__()
        require_integer("prompts_per_step", prompts_per_step, minimum=1)
        require_instance("shuffle", shuffle, bool)
        self._train, self._val = train, val
        self.prompts_per_step = prompts_per_step
        self.shuffle = shuffle

    @cached_property
    def train_prompts(self) -> Prompts:
        return Prompts(self._train, "train")

    @cached_property
    def val_prompts(self) -> Prompts | None:
        return None if self._val is None else Prompts(self._val, "val")

    @property
    def schedule(self) -> Schedule:
        """The schedule under the module that the Trainer is running."""
        module: Any = self._attached_trainer.lightning_module
        iterations = module.objective.num_iterations
        return Schedule(len(self.train_prompts), self.prompts_per_step, iterations, self.shuffle, module.seed)

    def val_indices(self, batch_index: int) -> range:
        start = batch_index * self.prompts_per_step
        return range(len(self.val_prompts or ()))[start : start + self.prompts_per_step]

    @override
    def train_dataloader(self) -> Tickets:
        return Tickets(self.schedule.steps_per_epoch * self._attached_trainer.accumulate_grad_batches)

    @override
    def val_dataloader(self) -> list[Tickets]:
        if self.val_prompts is None:
            warnings.filterwarnings("ignore", message="Total length of `list` across ranks is zero")
            return []
        return [Tickets(math.ceil(len(self.val_prompts) / self.prompts_per_step))]

    @property
    def _attached_trainer(self) -> L.Trainer:
        if self.trainer is None:
            raise RuntimeError("Give the Trainer the data module itself: `trainer.fit(module, datamodule=data)`.")
        return self.trainer
