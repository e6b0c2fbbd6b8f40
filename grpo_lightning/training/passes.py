"""Repeats a step with smaller micro-batches when memory runs out."""

import logging
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from grpo_lightning._common.memory import retrying
from grpo_lightning._compat.lightning import BatchRunner, around_batches
from grpo_lightning.distributed import zero
from grpo_lightning.distributed.weights import is_sharded
from grpo_lightning.training.step import Step

log = logging.getLogger(__name__)

LESS_MEMORY = "Raise `accumulate_grad_batches`, which does not change the update, or set `gradient_checkpointing`."


class Passes:
    """Runs each Lightning batch as `pieces` calls of `training_step`, each with its backward pass.

    Attributes:
        pieces: Starts at 1, and doubles each time memory runs out.
        step: The current step, once it is planned.
        is_updating: True while the optimizer may have changed some weights but not others.
        may_repeat: False if a subclass overrides `training_step`, which may not be safe to run twice.
    """

    def __init__(self) -> None:
        self.pieces, self._number = 1, 0
        self.step: Step | None = None
        self.is_updating, self.may_repeat = False, True

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the step. It refers to the Trainer, which must not be copied with the module."""
        return vars(self) | {"step": None}

    def running(self, trainer: Any) -> AbstractContextManager[None]:
        self.pieces, self.step = 1, None
        return around_batches(trainer, partial(self._run_batch, trainer))

    def place(self, batch_in_step: int) -> int:
        """The index of the current pass among all passes of the step."""
        return batch_in_step if self.pieces == 1 else self._number

    def begins_step(self, place: int) -> bool:
        return place == 0 and (self.pieces == 1 or self.step is None)

    def _run_batch(self, trainer: Any, batch: BatchRunner) -> Any:
        place = batch.index % trainer.accumulate_grad_batches
        if place == 0:
            self._number, self.step = 0, None

        def run() -> Any:
            while self._number + 1 < (place + 1) * self.pieces:
                batch.accumulate(zeroes_gradients=self._number == 0)
                self._number += 1
            outputs = batch.finish(zeroes_gradients=self._number == 0)
            self._number += 1
            return outputs

        def shrink(error: BaseException) -> bool:
            if self.step is None or self.is_updating:
                return False
            if obstacle := self._obstacle(trainer):
                error.add_note(f"A training pass ran out of memory, and {obstacle}")
                return False
            self.pieces, self._number = 2 * self.pieces, 0
            self.step.start_again(self.pieces)
            trainer.lightning_module.zero_grad()
            if isinstance(ddp := trainer.strategy.model, DistributedDataParallel):
                ddp.require_forward_param_sync = False  # The other ranks have already sent the buffers for this step.
            log.warning(
                "A training pass ran out of memory, so step %d is done again. From here on, each micro-batch is split"
                " into %d passes, which does not change the update. To avoid the retry, raise"
                " `accumulate_grad_batches`.",
                trainer.global_step,
                self.pieces,
            )
            return True

        return retrying(run, shrink)

    def _obstacle(self, trainer: Any) -> str | None:
        assert self.step is not None
        if not self.step.can_be_cut:
            return (
                "it has only one completion. Lower `max_completion_length` or `max_prompt_length`, set"
                " `gradient_checkpointing`, or shard the model."
            )
        if zero.is_deepspeed(trainer) or is_sharded(trainer.lightning_module):
            return f"one rank of a sharded model cannot repeat the pass without the others. {LESS_MEMORY}"
        if trainer.world_size > 1 and self.step.completions is not None:
            return f"it cannot be repeated, because the ranks had begun to exchange gradients. {LESS_MEMORY}"
        return None if self.may_repeat else f"your own `training_step` may not be safe to repeat. {LESS_MEMORY}"
