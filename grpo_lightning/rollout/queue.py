"""Decides which prompts and which rollout each step uses."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from grpo_lightning._common.seeds import Stream, derive_seed
from grpo_lightning.data.pictures import opened
from grpo_lightning.objective.advantages import tied_groups
from grpo_lightning.rewards.notes import Notes
from grpo_lightning.rollout.run import Run, total_steps
from grpo_lightning.rollout.tally import RunningTally
from grpo_lightning.rollout.types import PromptBatch, Rollout


class RolloutQueue:
    """Holds the current rollout, which `num_iterations` and `steps_per_rollout` can reuse for several steps.

    Attributes:
        current: The rollout that the latest step trained on.
        tally: The run's counters.
    """

    def __init__(self) -> None:
        self.reset(is_new_run=True)

    def reset(self, is_new_run: bool) -> None:
        self._started: dict[int, PromptBatch] = {}
        if is_new_run:
            self.current: Rollout | None = None
            self.tally = RunningTally()

    def needs_rollout(self, run: Run) -> bool:
        return self.current is None or self.current.is_new or run.data.schedule.place(run.step).is_first

    def prompts(self, run: Run) -> PromptBatch:
        """The prompts for this step's rollout."""
        return self._started.pop(run.step, None) or _training_batch(run, run.step, self.prompt_indices(run, run.step))

    def prompts_to_start(self, run: Run) -> Iterator[PromptBatch]:
        """With `overlap`, the prompts to start generating now: the next step's, and this step's if not yet started."""
        follows = run.data.schedule.place(run.step + 1).is_first and run.step + 1 != total_steps(run.trainer)
        for step, is_due in {run.step: self.needs_rollout(run), run.step + 1: follows}.items():
            if is_due and step not in self._started:
                self._started[step] = _training_batch(run, step, self.prompt_indices(run, step))
                yield self._started[step]

    def prompt_indices(self, run: Run, step: int) -> list[int]:
        """The row indices for `step`. In a stream, each replaced group uses up a row, which shifts all later rows."""
        shift = self.tally.current.groups_replaced if run.data.is_streaming else 0
        return [index + shift for index in run.data.schedule.prompt_indices(step)]

    def replace_tied_groups(self, rollout: Rollout, run: Run, collect: Callable[[PromptBatch], Rollout]) -> None:
        """DAPO's dynamic sampling: replace each group whose rewards are all equal with a group for a new prompt.

        Such a group has no learning signal. Groups that are still tied after the last round stay, so the rollout's size
        never changes. Every rank has all rewards, so the ranks replace the same groups.
        """
        own, rounds = self.prompt_indices(run, run.step), run.objective.dynamic_sampling_rounds
        spares: Sequence[int] = range(own[-1] + 1, own[-1] + 1 + rounds * len(own))
        if not run.data.is_streaming:
            spares = run.data.schedule.spare_indices(run.step, rounds)
        rollout.notes.log_metric("dynamic_sampling/first_reward", rollout.rewards.nanmean())
        for _ in range(rounds):
            tied = tied_groups(rollout.outcome, run.objective).nonzero().flatten().tolist()
            if not (fresh := spares[rollout.replaced :][: len(tied)]):
                break
            prompts = _training_batch(run, run.step, fresh, first_place=len(own) + rollout.replaced)
            _replace_groups(rollout, tied[: len(fresh)], collect(prompts))
        rollout.notes.log_metric("dynamic_sampling/replaced_groups", rollout.replaced)

    def finish_step(self, run: Run) -> None:
        """Count a new rollout. This waits for the step's end, because a run resumed mid-step generates it again."""
        if (rollout := self.current) is None or not rollout.is_new:
            return
        if not run.data.schedule.place(run.step + 1).is_first:
            # The ranks exchange their recorded log-probs, so that a checkpoint can resume on any number of ranks.
            own = [{name: x.to("cpu", copy=True) for name, x in sample.recorded.items()} for sample in rollout.samples]
            for index, recorded in run.ranks.join(list(enumerate(own))):
                rollout.samples[index].recorded |= recorded
        rollout.is_new = False
        self.tally.current.num_tokens += sum(len(one.prompt_ids) + len(one.token_ids) for one in rollout.samples)
        self.tally.current.groups_replaced += rollout.replaced


def held_out_prompts(run: Run, split: str, batch_idx: int) -> PromptBatch:
    """One validation or test batch. Its seeds never change, so two validations differ only by the weights."""
    _, prompts, indices = run.data.held_out[split][batch_idx]
    return _batch(run, split, prompts, indices, [(Stream.VALIDATION, index) for index in indices])


def _training_batch(run: Run, step: int, indices: Sequence[int], first_place: int = 0) -> PromptBatch:
    positions = [(Stream.TRAINING, step, first_place + place) for place in range(len(indices))]
    return _batch(run, "train", run.data.train_prompts, indices, positions)


def _batch(run: Run, split: Any, prompts: Any, indices: Sequence[int], positions: Sequence[Any]) -> PromptBatch:
    seed, members = run.seed, range(run.sampling_for(split).num_generations)
    # The prompt is copied, because a subclass may edit it.
    rows = [opened(row) | {"prompt": copy.deepcopy(row["prompt"])} for row in map(prompts.__getitem__, indices)]
    seeds = [[derive_seed(seed, *position, member) for member in members] for position in positions]
    return PromptBatch(rows, seeds, split, list(indices))


def _replace_groups(rollout: Rollout, groups: Sequence[int], fresh: Rollout) -> None:
    size, notes = len(rollout.samples) // len(rollout.rows), fresh.notes
    places = [group * size + member for group in groups for member in range(size)]
    for group, row, index in zip(groups, fresh.rows, fresh.indices, strict=True):
        rollout.rows[group], rollout.indices[group] = row, index
    for place, sample in zip(places, fresh.samples, strict=True):
        rollout.samples[place] = sample
    rollout.weights |= fresh.weights
    for name in rollout.weights:  # Either rollout may lack the agent's reward, if no episode returned a number.
        scores = rollout.scores.setdefault(name, torch.full(rollout.lengths.shape, torch.nan, dtype=torch.float64))
        scores[list(groups)] = fresh.scores.get(name, torch.nan)
    for name in rollout.notes.columns | notes.columns:
        cells = rollout.notes.columns.setdefault(name, [None] * len(rollout.samples))
        for place, cell in zip(places, notes.columns.get(name, [None] * len(places)), strict=True):
            cells[place] = cell
    rollout.notes.add(Notes(notes.metrics))
    rollout.replaced += len(groups)
