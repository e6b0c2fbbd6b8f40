"""Converts a run's state to and from the checkpoint format in checkpoint_io/schema.py."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from lightning.pytorch.utilities import rank_zero_warn
from peft import PeftModel
from torch import nn

from grpo_lightning import strategies
from grpo_lightning._common.images import IMAGE_COLUMNS, images_of
from grpo_lightning._common.messages import readable
from grpo_lightning._common.models import class_name, quantization_of
from grpo_lightning._compat.lightning import rewind_to_step
from grpo_lightning.checkpoint_io import schema, weights
from grpo_lightning.data.pictures import opened
from grpo_lightning.data.sources import name_of
from grpo_lightning.objective.entropy import AdaptiveEntropy
from grpo_lightning.rewards.notes import Notes
from grpo_lightning.rollout.queue import RolloutQueue
from grpo_lightning.rollout.run import Run, steps_per_epoch
from grpo_lightning.rollout.tally import RunningTally, Tally
from grpo_lightning.rollout.types import Rollout, Sample, token_group
from grpo_lightning.training.optimization import Optimization
from grpo_lightning.training.parts import Parts


class RunState:
    """Saves and restores the state that Lightning does not know of: settings, counters and a reused rollout."""

    def __init__(self, parts: Parts, queue: RolloutQueue, optimization: Optimization) -> None:
        self._parts, self._queue, self._optimization = parts, queue, optimization

    def save(self, checkpoint: dict[str, Any], run: Run, model: nn.Module, fixed_arguments: list[str]) -> None:
        rollout, tally = self._queue.current, self._queue.tally.before(run.step)
        is_reused = not run.data.schedule.place(run.step).is_first
        optimizer_settings, plateau_readings = self._optimization.save(checkpoint, run.trainer)
        adaptive = tally.adaptive_entropy
        checkpoint[schema.KEY] = schema.Saved(
            format_version=schema.FORMAT_VERSION,
            kind=strategies.checkpoint_kind(run.trainer),
            model=_model_settings(run, model),
            model_class=class_name(model),
            trains_tower=run.source.trains_tower,
            text=run.text_settings(model),
            base_fingerprint=weights.base_fingerprint(model),
            frozen=sorted(weights.frozen_weights(model) - weights.base_weights(model)),
            fixed_arguments=fixed_arguments,
            optimizer_settings=optimizer_settings,
            optimizer_order=self._optimization.order(run.trainer),
            plateau_readings=plateau_readings,
            settings=self._settings(run),
            data_fingerprint=run.data.fingerprint,
            held_out_rule=run.data.held_out_rule,
            rollout=_saved_rollout(rollout) if rollout and is_reused else None,
            tally=schema.SavedTally(
                num_tokens=tally.num_tokens,
                groups_replaced=tally.groups_replaced,
                adaptive_entropy={"coefficient": adaptive.coefficient, "last_entropy": adaptive.last_entropy},
            ),
        )

    def restore(self, checkpoint: dict[str, Any], run: Run, model: nn.Module) -> None:
        saved, trainer, queue = schema.read(checkpoint), run.trainer, self._queue
        _warn_of_changes(saved["model"], _model_settings(run, model), "the model that was saved")
        if weights.is_other_base(saved["base_fingerprint"], model):
            rank_zero_warn(weights.OTHER_BASE)
        if trainer.state.fn != "fit":
            return
        self._optimization.restore(checkpoint, saved)
        tally, adaptive = saved["tally"], saved["tally"]["adaptive_entropy"]
        entropy = AdaptiveEntropy(adaptive["coefficient"], adaptive["last_entropy"])
        queue.tally, queue.current = RunningTally(Tally(tally["num_tokens"], tally["groups_replaced"], entropy)), None
        has_changed = _warn_of_changes(saved["settings"], self._settings(run), "an exact continuation")
        if saved["data_fingerprint"] not in (None, run.data.fingerprint):
            has_changed = True
            rank_zero_warn(
                f"The prompts of {name_of(run.data.train, 'train')} differ from those that the checkpoint was trained"
                " on, so this is not an exact continuation. If you did not mean to change the data, restore it."
            )
        if (rollout := saved["rollout"]) and not has_changed:
            scheduled = None if rollout["replaced"] else queue.prompt_indices(run, checkpoint["global_step"])
            queue.current = _restored_rollout(rollout, run, rollout["indices"] or scheduled)
        rewind_to_step(checkpoint, steps_per_epoch(trainer), trainer.accumulate_grad_batches)

    def _settings(self, run: Run) -> dict[str, Any]:
        """The settings to compare on resume. The keys are public option names. A function is stored as its name."""
        options, schedule = vars(run.objective) | asdict(run.sampling), run.data.schedule
        return {
            **self._parts.names(),
            **{name: getattr(x, "__name__", type(x).__name__) if callable(x) else x for name, x in options.items()},
            "processor_kwargs": run.source.processor_kwargs,
            "num_prompts": schedule.num_prompts,
            "prompts_per_step": schedule.prompts_per_step,
            "shuffle": schedule.shuffle,
            "seed": schedule.seed,
            "weights": [share for _, share in schedule.shares],
            "curriculum": schedule.curriculum and schedule.curriculum.name,
        }


def _model_settings(run: Run, model: nn.Module) -> dict[str, Any]:
    if not isinstance(model, PeftModel):
        return {}
    adapter = {name: getattr(model.active_peft_config, name, None) for name in ("lora_alpha", "use_rslora")}
    base = {"model": run.source.location, "revision": run.source.init_kwargs.get("revision")}
    return base | adapter | {"quantization": quantization_of(model).get("bnb_4bit_quant_type")}


def _warn_of_changes(saved: Mapping[str, Any], current: Mapping[str, Any], lost: str) -> bool:
    """Warn about the settings that differ from the checkpoint's, and return whether any does."""
    changes = [
        f"{name} {saved[name]!r} -> {value!r}" for name, value in current.items() if saved.get(name, value) != value
    ]
    if changes:
        rank_zero_warn(f"Settings differ from the checkpoint's, so this is not {lost}: {'; '.join(changes)}.")
    return bool(changes)


def _saved_rollout(rollout: Rollout) -> schema.SavedRollout:
    groups = list(map(token_group, rollout.groups))
    samples = [
        schema.SavedSample(
            group=number,
            token_ids=token_ids,
            sampler_logprobs=sample.sampler_logprobs,
            truncated=sample.truncated,
            given=list(observations),
            sequence_starts=[start + len(token_ids) - len(sample.token_ids) for start in sample.sequence_starts],
            calls=sample.calls,
            recorded=dict(sample.recorded),
            prompt_text=readable(sample.prompt),
            text=sample.text,
        )
        for number, (group, members) in enumerate(zip(groups, rollout.groups, strict=True))
        for sample, token_ids, observations in zip(members, group.completions, group.observations, strict=True)
    ]
    return schema.SavedRollout(
        prompts=[group.prompt for group in groups],
        rows=[{name: value for name, value in row.items() if schema.is_plain(value)} for row in rollout.rows],
        indices=rollout.indices,
        samples=samples,
        scores=rollout.scores,
        weights=rollout.weights,
        notes={"metrics": rollout.notes.metrics, "columns": rollout.notes.columns},
        advantages=rollout.advantages,
        is_new=rollout.is_new,
        replaced=rollout.replaced,
    )


def _image_cells(row: Mapping[str, Any]) -> dict[str, Any]:
    """The row's image columns. A checkpoint holds no images, so the data's values override the saved ones."""
    return {name: row[name] for name in IMAGE_COLUMNS if images_of({name: row.get(name)})}


def _restored_rollout(saved: schema.SavedRollout, run: Run, indices: list[int] | None) -> Rollout:
    samples = [
        Sample(
            prompt=sample["prompt_text"],
            prompt_ids=saved["prompts"][sample["group"]],
            completion=sample["text"],
            token_ids=sample["token_ids"],
            sampler_logprobs=sample["sampler_logprobs"],
            truncated=sample["truncated"],
            observations=sample["given"],
            sequence_starts=sample["sequence_starts"],
            calls=sample["calls"],
            recorded=dict(sample["recorded"]),
        )
        for sample in saved["samples"]
    ]
    # Read in ascending order, because a stream can only move forward.
    from_data = {index: opened(run.data.train_prompts[index]) for index in sorted(indices or ())}
    texts = [{"prompt": sample.prompt} for sample in samples[:: len(samples) // len(saved["rows"])]]
    rows = [from_data[index] for index in indices] if indices else texts
    return Rollout(
        rows=[row | own | _image_cells(row) for row, own in zip(rows, saved["rows"], strict=True)],
        samples=samples,
        scores=saved["scores"],
        weights=saved["weights"],
        advantages=saved["advantages"],
        notes=Notes(saved["notes"]["metrics"], saved["notes"]["columns"]),
        indices=indices or [],
        is_new=saved["is_new"],
        replaced=saved["replaced"],
    )
