"""The Lightning side of rollouts: which one a step trains on, and their validation and checkpoints."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import lightning as L
from typing_extensions import override

from grpo_lightning import preflight, strategies, wiring
from grpo_lightning.callbacks import ReferencePolicy
from grpo_lightning.checkpoints import arguments, state
from grpo_lightning.checkpoints.reading import read_checkpoint
from grpo_lightning.collector import ENVIRONMENT_INPUTS, Collector
from grpo_lightning.data import PromptDataModule
from grpo_lightning.data.lengths import PromptEncoder
from grpo_lightning.distributed.ranks import Ranks
from grpo_lightning.dynamic_sampling import replace_tied_groups
from grpo_lightning.engines import Sampling
from grpo_lightning.engines.protocol import Engine
from grpo_lightning.health import Health
from grpo_lightning.objective import Objective
from grpo_lightning.policy.loading import context_length
from grpo_lightning.policy_module import PolicyModule
from grpo_lightning.rewards.reward_set import RewardSet
from grpo_lightning.rollout import Rollout
from grpo_lightning.seeds import Stream, derive_seed
from grpo_lightning.stopwatch import Stopwatch
from grpo_lightning.tally import RunningTally, Tally
from grpo_lightning.turns.chat_format import made_up_chat
from grpo_lightning.turns.toolbox import Toolbox
from grpo_lightning.validation import Validation


class RolloutModule(PolicyModule):
    """What `GRPOModule` stands on. The public attributes are its arguments."""

    objective: Objective
    sampling: Sampling
    val_sampling: Sampling | None
    engine: Engine
    val_every_n_steps: int | None
    seed: int

    def __init__(self, rewards: RewardSet, toolbox: Toolbox, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._rewards, self._toolbox, self._reference = rewards, toolbox, ReferencePolicy()
        self._health, self._stopwatch, self._validation = Health(), Stopwatch(), Validation()
        self._rollout: Rollout | None = None
        self._next_rollout: Callable[[], Rollout] | None = None
        self._tally = RunningTally()

    # Rollouts.

    def _rollout_of_this_step(self) -> Rollout:
        """A new one, or the one that is still in use."""
        step, schedule = self.global_step, self._data.schedule
        finish, self._next_rollout = self._next_rollout, None
        if finish is None and (self._rollout is None or schedule.place(step).is_first):
            finish = self._submit(step, self._prompt_indices(step))
        draws_next = schedule.place(step + 1).is_first and step + 1 != preflight.total_steps(self.trainer)
        if self.engine.overlap and draws_next:
            self._next_rollout = self._submit(step + 1, self._prompt_indices(step + 1))
        if finish is not None:
            rollout = finish()
            if self.objective.dynamic_sampling_rounds:
                self._replace_tied_groups(rollout, step)
            self._rollout = rollout.estimate_advantages(self.objective)
            self._health.observe(rollout, self.objective.mask_truncated_completions)
        assert self._rollout is not None
        return self._rollout

    def _after_first_step_on(self, rollout: Rollout) -> None:
        """Not earlier: a checkpoint from inside that step draws the rollout again."""
        if not self._data.schedule.place(self.global_step + 1).is_first:
            rollout.share_records(self._ranks)
        rollout.is_new = False
        self._tally.current.num_tokens += rollout.num_tokens
        self._tally.current.groups_replaced += rollout.replaced

    def _prompt_indices(self, step: int) -> list[int]:
        """A stream can only be read on, so every replacement moves its later prompts back by one."""
        shift = self._tally.current.groups_replaced if self._data.is_streaming else 0
        return [index + shift for index in self._data.schedule.prompt_indices(step)]

    def _replace_tied_groups(self, rollout: Rollout, step: int) -> None:
        own, rounds = self._prompt_indices(step), self.objective.dynamic_sampling_rounds
        spares: Sequence[int] = range(own[-1] + 1, own[-1] + 1 + rounds * len(own))
        if not self._data.is_streaming:
            spares = self._data.schedule.spare_indices(step, rounds)

        def draw(numbers: range) -> Rollout:
            return self._submit(step, [spares[number] for number in numbers], len(own) + numbers.start)()

        replace_tied_groups(rollout, self.objective, len(spares), draw)

    def _submit(self, step: int, indices: Sequence[int], first_place: int = 0) -> Callable[[], Rollout]:
        rows = [self._data.train_prompts[index] for index in indices]
        seeds = [self._seeds(self.sampling, Stream.TRAINING, step, first_place + place) for place in range(len(rows))]
        return self._collector(self.sampling, step).submit(rows, seeds)

    def _seeds(self, sampling: Sampling, stream: Stream, *position: int) -> list[int]:
        return [derive_seed(self.seed, stream, *position, index) for index in range(sampling.num_generations)]

    def _collector(self, sampling: Sampling, step: int) -> Collector:
        parts = self._policy, self._encoder(sampling), self.engine, sampling, self._toolbox, self._rewards
        return Collector(*parts, self._stopwatch, self._ranks, preflight.trainer_state(self.trainer, step))

    @override
    def on_train_end(self) -> None:
        self._health.warn_of_constant_rewards()

    # Validation.

    @override
    def validation_step(self, ticket: int, batch_idx: int) -> dict[str, Any]:
        name, prompts, indices = self._data.val_batches[batch_idx]
        # The same seeds every time, so that two validations differ by the weights alone.
        seeds = [self._seeds(self._val_sampling, Stream.VALIDATION, index) for index in indices]
        rollout = self._collector(self._val_sampling, self.global_step).submit([prompts[at] for at in indices], seeds)()
        self._validation.update(name, rollout)
        # Only for show, and a user's estimator need not expect validation's group size.
        rows = rollout.estimate_advantages(replace(self.objective, advantage_fn=None)).table()
        return {"completions": [row | ({"set": name} if name else {}) for row in rows]}

    @override
    def on_validation_epoch_end(self) -> None:
        self._log(self._validation.drain(), sync_dist=True)
        super().on_validation_epoch_end()

    # Setting up.

    @property
    def _data(self) -> PromptDataModule:
        return preflight.prompt_data(self.trainer)

    @property
    def _ranks(self) -> Ranks:
        return Ranks.of(self.trainer)

    @property
    def _val_sampling(self) -> Sampling:
        return self.val_sampling or self.sampling

    def _encoder(self, sampling: Sampling) -> PromptEncoder:
        return self._data.encoder(self.tokenizer, context_length(self._source.config), sampling.max_completion_length)

    @override
    def configure_callbacks(self) -> list[L.Callback]:
        """The earliest hook, and so the place for what the strategy and the callbacks read as they set up."""
        strategies.prepare_strategy(self.trainer)
        preflight.set_validation_interval(self.trainer, self.val_every_n_steps)
        needs_reference = self.objective.beta > 0 and self._is_fitting
        self._reference = wiring.add_callbacks(self.trainer, self._reference, needs_reference, self.engine)
        return []

    @override
    def setup(self, stage: str) -> None:
        data, longest = self._data, 0
        if stage == "validate" and not data.has_val:
            raise ValueError("There is nothing to validate on. Give PromptDataModule held-out prompts as `val`.")
        if stage == "fit":
            longest = self._admit(partial(data.admit_train, seed=self.seed), self.sampling)
            self._check_prompts(data.train_prompts, is_endless=data.is_streaming)
        if data.has_val:
            longest = max(longest, self._admit(data.admit_val, self._val_sampling))
            for prompts in {batch.prompts for batch in data.val_batches}:
                self._check_prompts(prompts)
        if self.sampling.stop_strings or self._val_sampling.stop_strings:
            self.engine.tokenizer = self.tokenizer
        self.engine.expect(self.sampling, longest)
        self.engine.locate_base(self._source.base_options)
        if stage == "fit":
            preflight.align_trainer(self.trainer, data, self.val_every_n_steps)
            if self.objective.dynamic_sampling_rounds and not data.is_streaming:
                preflight.warn_of_no_spares(data.schedule)
        if stage == "fit" and self.global_step == 0:  # Otherwise the same Trainer is going on.
            self._tally = RunningTally()
        super().setup(stage)
        # An interrupted run can have left these behind.
        self._next_rollout, self._validation = None, Validation()

    def _admit(self, admit: Callable[[PromptEncoder], int], sampling: Sampling) -> int:
        """The most tokens in a prompt and its completion. An environment may add to a prompt, up to the limit."""
        encoder = self._encoder(sampling).with_tools(self._toolbox.all_schemas)
        longest = max(admit(encoder), (encoder.limit or 0) if self._toolbox.has_environments else 0)
        return longest + sampling.max_completion_length

    def _check_prompts(self, prompts: Any, is_endless: bool = False) -> None:
        self._rewards.check_columns([*prompts.columns, *(ENVIRONMENT_INPUTS if self._toolbox.has_environments else ())])
        if self._toolbox:
            self._toolbox.check_rows([prompts[0]] if is_endless else prompts)
            chat = made_up_chat([{"role": "tool", "name": "tool", "content": "result"}])
            for model in self._rewards.models:
                model.check_can_read([*chat, {"role": "assistant", "content": "answer"}])

    @override
    def configure_model(self) -> None:
        super().configure_model()
        self.engine.connect(self._policy)

    # Checkpoints.

    def _run_settings(self) -> dict[str, Any]:
        tools = [schema["function"]["name"] for schema in self._toolbox.all_schemas]
        own = {"rewards": dict(self._rewards.weights), "tools": tools} | arguments.settings(self.objective)
        return own | asdict(self.sampling) | asdict(self._data.schedule)

    @override
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        is_reused = not self._data.schedule.place(self.global_step).is_first
        checkpoint[state.KEY] |= {
            "settings": self._run_settings(),
            "rollout": self._rollout.state_dict() if self._rollout and is_reused else None,
            "tally": asdict(self._tally.before(self.global_step)),
        }

    @override
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        if not self._is_fitting:
            return
        saved = checkpoint[state.KEY]
        has_changed = state.warn_of_changes(saved["settings"], self._run_settings(), "an exact continuation")
        self._rollout = Rollout.from_state_dict(saved["rollout"]) if saved["rollout"] and not has_changed else None
        self._tally = RunningTally(Tally.from_state_dict(saved["tally"]))
        state.rewind_to_step(checkpoint, preflight.steps_per_epoch(self.trainer), self.trainer.accumulate_grad_batches)

    @classmethod
    @override
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: str | Path, map_location: Any = None, strict: bool = True, **kwargs: Any
    ) -> Self:
        """The trained module, unsharded, from any checkpoint. It is on the CPU unless `map_location` names a device.

        `kwargs` override the saved arguments. A checkpoint holds no code, so give `rewards` again, and any `optimizer`,
        `lr_scheduler`, `engine`, `tools`, `environment_factory`, `trust_remote_code`, or `objective` with a function.
        """
        if "rewards" not in kwargs:
            raise TypeError("A checkpoint holds no code. Pass `rewards=[...]` to `load_from_checkpoint` again.")
        kwargs.pop("weights_only", None)  # Lightning's flag. An unsharded checkpoint is always read that way.
        checkpoint = read_checkpoint(checkpoint_path)
        saved = state.own_state(checkpoint)
        module = cls(**arguments.restore(checkpoint[cls.CHECKPOINT_HYPER_PARAMS_KEY], kwargs))
        module._restore_weights(checkpoint["state_dict"], saved, strict is not False)
        return module if map_location is None else module.to(map_location)
