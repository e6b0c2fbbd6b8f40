"""The context that helper objects get in place of a reference to the module."""

from dataclasses import dataclass, replace

import lightning as L
from torch import nn
from transformers import TrainerState

from grpo_lightning.checkpoint_io.schema import TextSettings
from grpo_lightning.data import PromptDataModule
from grpo_lightning.data.lengths import PromptEncoder
from grpo_lightning.distributed.ranks import Ranks
from grpo_lightning.engines import Engine, Sampling
from grpo_lightning.objective import Objective
from grpo_lightning.policy.loading import ModelSource, context_length
from grpo_lightning.policy.longrope import short_limit
from grpo_lightning.policy.routing import balance_coefficient
from grpo_lightning.policy.tokens import stop_token_ids
from grpo_lightning.policy.vision import Vision


@dataclass(frozen=True)
class Run:
    """A snapshot of the module's current options, together with its Trainer."""

    trainer: L.Trainer
    source: ModelSource
    objective: Objective
    sampling: Sampling
    val_sampling: Sampling | None
    engine: Engine
    seed: int

    @property
    def step(self) -> int:
        return self.trainer.global_step

    @property
    def data(self) -> PromptDataModule:
        return prompt_data(self.trainer)

    @property
    def ranks(self) -> Ranks:
        return Ranks.of(self.trainer)

    @property
    def balance_coefficient(self) -> float:
        return balance_coefficient(self.source.config, self.objective.router_aux_loss_coef)

    def sampling_for(self, split: str) -> Sampling:
        sampling = self.sampling if split == "train" else self.val_sampling or self.sampling
        if (vision := self.source.vision) is None:
            return sampling
        return replace(sampling, suppress_tokens=sorted({*(sampling.suppress_tokens or ()), *vision.reserved_tokens}))

    def encoder(self, split: str) -> PromptEncoder:
        positions, longest = context_length(self.source.config), self.sampling_for(split).max_completion_length
        encoder = self.data.encoder(self.source.tokenizer, positions, longest, self.source.vocabulary_size)
        encoder = replace(encoder, use_vision=self._use_vision, has_images=self.source.vision is not None)
        return replace(encoder, exact_beyond=short - longest) if (short := short_limit(self.source.config)) else encoder

    def _use_vision(self) -> Vision:
        """Load the processor and give it to the engine. The error text continues a sentence about one prompt."""
        vision = self.engine.vision = self.source.use_vision()
        if not self.engine.takes_images:
            raise ValueError(
                f"it has images, which {type(self.engine).__name__} does not take. Use TorchEngine, or make your"
                " engine read each request's `images` and set `takes_images = True`"
            )
        return vision

    def text_settings(self, model: nn.Module) -> TextSettings:
        template, chat = self.encoder("train").template, self.data.has_chats
        stop_ids = sorted(stop_token_ids(model, template, chat))
        source = template.with_options() if chat else None
        return TextSettings(chat_template=source, stop_token_ids=stop_ids, long_rope=self.source.has_long_rope)

    def trainer_state(self) -> TrainerState:
        """The `trainer_state` that TRL's reward functions expect. Outside `fit`, `max_steps` and `epoch` are 0."""
        is_fitting = self.trainer.state.fn == "fit"
        return TrainerState(
            global_step=self.step,
            max_steps=(total_steps(self.trainer) or 0) if is_fitting else 0,
            epoch=self.step / steps_per_epoch(self.trainer) if is_fitting else 0.0,
            is_world_process_zero=self.trainer.is_global_zero,
            is_local_process_zero=self.trainer.local_rank == 0,
        )


def prompt_data(trainer: L.Trainer) -> PromptDataModule:
    data = getattr(trainer, "datamodule", None)
    if not isinstance(data, PromptDataModule):
        raise TypeError(
            "GRPOModule needs a PromptDataModule, and cannot use a DataLoader, because it selects each step's prompts"
            " itself. Pass `datamodule=PromptDataModule(train=your_prompts, prompts_per_step=4)` to `Trainer.fit`."
        )
    return data


def batches_per_epoch(trainer: L.Trainer, data: PromptDataModule) -> int:
    batches, limit = len(data.train_dataloader()), trainer.limit_train_batches
    return min(batches, limit) if isinstance(limit, int) else int(batches * limit)


def steps_per_epoch(trainer: L.Trainer) -> int:
    return batches_per_epoch(trainer, prompt_data(trainer)) // trainer.accumulate_grad_batches


def total_steps(trainer: L.Trainer) -> int | None:
    """The number of optimizer steps in the whole run, or None if the run has no end.

    Lightning's `estimated_stepping_batches` is not used, because it sets up the data loader as a side effect, before a
    resume has restored the loader's position.
    """
    limits = [trainer.max_steps] if trainer.max_steps != -1 else []
    if trainer.max_epochs is not None and trainer.max_epochs != -1:
        limits.append(trainer.max_epochs * steps_per_epoch(trainer))
    return min(limits, default=None)
