"""The logged metrics, under TRL's names. Each covers a whole step or validation, however that is split into batches."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from itertools import product
from typing import Any

import lightning as L
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat
from typing_extensions import override

from grpo_lightning._common.devices import to_device
from grpo_lightning._compat.lightning import forget_logged_values
from grpo_lightning.data.mix import Mix
from grpo_lightning.objective.advantages import nanstd, tied
from grpo_lightning.objective.correction import Correction
from grpo_lightning.rewards.notes import Notes
from grpo_lightning.rollout.types import Rollout, Sample
from grpo_lightning.training.micro_batches import MicroBatch
from grpo_lightning.training.progress_bar import SHOWN_METRICS

LOGPROB_GAP = "sampling/sampling_logp_difference"
TEACHER_GAP = "distillation/kl"
STATISTICS = ("mean", "min", "max")
TOOL_FAILURES = ("malformed", "unknown", "raised", "timeout")


def log_all(module: L.LightningModule, metrics: Mapping[str, float], sync_dist: bool = False) -> None:
    """Log values that are equal on all ranks. If Lightning reduces them, taking the maximum leaves them unchanged."""
    for name, value in metrics.items():
        module.log(name, float(value), name in SHOWN_METRICS, batch_size=1, sync_dist=sync_dist, reduce_fx="max")


def metrics_by_set(rollout: Rollout, mix: Mix) -> dict[str, float]:
    """For each data set in the mix: its share of the rollout's prompts, and those prompts' rewards and lengths."""
    values: dict[str, float] = {}
    for name in mix.sets:
        own = torch.tensor([mix.set_of(index) == name for index in rollout.indices])
        figures = {"share": own.double().mean()}
        if own.any():
            rewards = rollout.rewards[own]
            figures |= {"reward": rewards.nanmean(), "frac_reward_zero_std": tied(rewards).double().mean()}
            figures |= {f"rewards/{reward}/mean": scores[own].nanmean() for reward, scores in rollout.scores.items()}
            figures["completions/mean_length"] = rollout.lengths[own].double().mean()
        values |= {f"train/{name}/{figure}": float(value) for figure, value in figures.items()}
    return values


class StepMetrics(nn.Module):
    """Collects a step's metrics. It is an `nn.Module`, so that it moves to the LightningModule's device."""

    def __init__(self) -> None:
        super().__init__()
        self.rollouts, self.losses, self.corrections = RolloutMetrics(), LossMetrics(), CorrectionMetrics()
        self._logged: set[str] = set()

    def reset(self) -> None:
        self.losses.reset()
        self.corrections.reset()

    def drain(self, rollout: Rollout, skipped: list[Sample], across_ranks: bool) -> dict[str, float]:
        self.rollouts.update(rollout)
        self.losses.count_skipped(skipped)
        return self.rollouts.drain() | self.losses.drain(across_ranks) | self.corrections.drain(across_ranks)

    def log(self, module: L.LightningModule, metrics: Mapping[str, float]) -> None:
        self._logged |= metrics.keys()
        log_all(module, metrics)

    def forget_logged(self, trainer: L.Trainer) -> None:
        forget_logged_values(trainer, self._logged)


class _Table(Metric):
    """Collects rows in fp32. It keeps no running sums, because a cast to the run's precision would round them."""

    full_state_update = False
    rows: list[Tensor]

    def __init__(self) -> None:
        super().__init__(sync_on_compute=False)
        self.add_state("rows", default=[], dist_reduce_fx="cat")

    def _append(self, *columns: Tensor) -> None:
        self.rows.append(torch.stack([column.detach().float() for column in columns], dim=1))

    def _columns(self) -> Tensor:
        return dim_zero_cat(self.rows).cpu().double().transpose(0, 1)

    def drain(self, across_ranks: bool = False) -> dict[str, float]:
        """Compute the metrics of the rows that were added since the last call, and clear those rows."""
        with self.sync_context(should_sync=across_ranks):
            values: dict[str, Any] = self.compute() if self.update_called else {}
        self.reset()
        return {name: float(value) for name, value in values.items()}


class RolloutMetrics(_Table):
    """Rewards and lengths. A row is a group."""

    _noted: Notes
    _calls: list[list[str]]
    _scores: dict[str, list[Tensor]]

    @override
    def update(self, rollout: Rollout) -> None:
        if not self.rows:
            self._noted, self._calls, self._scores = Notes(), [], defaultdict(list)
        self._calls += [sample.calls for sample in rollout.samples if sample.calls is not None]
        self._noted.add(Notes(rollout.notes.metrics))
        for name, scores in rollout.scores.items():
            self._scores[name].append(scores.float().flatten())
        rewards, lengths = rollout.rewards, rollout.lengths
        truncated = torch.tensor([sample.truncated for sample in rollout.samples]).view_as(rewards)
        self._append(lengths, truncated, tied(rewards)[:, None].expand_as(lengths), rewards)

    @override
    def compute(self) -> dict[str, Any]:
        lengths, truncated, ties, rewards = self._columns().flatten(1)
        terminated = lengths[truncated == 0] if (truncated == 0).any() else lengths.new_zeros(1)
        values = {"reward": rewards.nanmean(), "reward_std": nanstd(rewards), "frac_reward_zero_std": ties.mean()}
        values = values if self._scores else {}  # A teacher alone gives no reward.
        for name, parts in self._scores.items():
            score = torch.cat(parts).double()
            values |= {f"rewards/{name}/mean": score.nanmean(), f"rewards/{name}/std": nanstd(score)}
        for statistic in STATISTICS:
            values[f"completions/{statistic}_length"] = getattr(lengths, statistic)()
            values[f"completions/{statistic}_terminated_length"] = getattr(terminated, statistic)()
        noted = {name: lengths.new_tensor(numbers).nanmean() for name, numbers in self._noted.metrics.items()}
        return noted | values | {"completions/clipped_ratio": truncated.mean()} | self._tool_metrics()

    def _tool_metrics(self) -> dict[str, float]:
        if not self._calls:
            return {}
        counts = Counter(outcome for calls in self._calls for outcome in calls)
        shares = {f"tools/{failure}_frequency": counts[failure] / max(counts.total(), 1) for failure in TOOL_FAILURES}
        return shares | {
            "tools/failure_frequency": sum(shares.values()),
            "tools/call_frequency": counts.total() / len(self._calls),
        }


class LossMetrics(_Table):
    """The loss and its parts, over the tokens that count in the loss. A row is a completion."""

    _names: list[str]

    @override
    def update(
        self, batch: MicroBatch, loss: Tensor, metrics: dict[str, Tensor], entropy: Tensor, sampler_gap: Tensor | None
    ) -> None:
        """`metrics` have a value per token. `sampler_gap` is None if the weights have changed since sampling."""
        lengths = to_device(batch.lengths, entropy.device)
        gap = torch.zeros_like(entropy) if sampler_gap is None else sampler_gap
        if self.rows and self._names != list(metrics):
            raise ValueError(f"The loss must log the same metric names each time, not {self._names} and {[*metrics]}.")
        self._names = list(metrics)
        summed = torch.stack([values.detach().float() for values in (entropy, gap, *metrics.values())])
        entropies, *sums = _by_completion(summed, batch.lengths).sum(-1)
        self._append(
            # A filler micro-batch adds a row of length 0, because syncing needs at least one row on every rank.
            lengths * (not batch.is_filler),
            entropies,
            torch.ones_like(lengths),
            torch.full_like(lengths, sampler_gap is not None),
            (loss / len(lengths)).expand(len(lengths)),
            _by_completion(gap, batch.lengths).amax(-1),
            *sums,
        )

    def count_skipped(self, samples: list[Sample]) -> None:
        """Call after the last `update`. Skipped samples have no loss. Their entropy is estimated as -log-prob."""
        if samples:
            table = self.rows[0].new_tensor([(sample.length, -sum(sample.sampler_logprobs)) for sample in samples])
            self.rows.append(F.pad(table, (0, self.rows[0].shape[1] - 2)))

    @override
    def compute(self) -> dict[str, Tensor]:
        columns = self._columns()
        lengths, entropy, had_pass, has_gap, loss, largest_gap, gap, *others = columns[:, columns[0] > 0]
        if not (tokens := lengths.sum()):
            return {}
        sums = dict(zip(self._names, others, strict=True))
        values = {name: column.sum() / tokens for name, column in sums.items()}
        values |= {"loss": loss.sum(), "entropy": entropy.sum() / tokens}
        if "clip_ratio/low_mean" in sums:
            values["clip_ratio/low_min"] = (sums["clip_ratio/low_mean"] / lengths).min()
            values["clip_ratio/high_max"] = (sums["clip_ratio/high_mean"] / lengths).max()
            values["clip_ratio/region_mean"] = values["clip_ratio/low_mean"] + values["clip_ratio/high_mean"]
        if "vespo/phi_seq_mean" in sums:
            values["vespo/phi_seq_mean"] = (sums["vespo/phi_seq_mean"] / lengths).sum() / had_pass.sum()
        if compared := (lengths * has_gap).sum():
            values |= {f"{LOGPROB_GAP}/mean": gap.sum() / compared, f"{LOGPROB_GAP}/max": largest_gap.max()}
        return values


class CorrectionMetrics(_Table):
    """The importance ratios, before and after they are truncated or masked. A row is a completion."""

    @override
    def update(self, batch: MicroBatch, correction: Correction, by_sequence: bool) -> None:
        lengths = to_device(batch.lengths, correction.raw.device)
        counts = (torch.ones_like(lengths) if by_sequence else lengths) * (not batch.is_filler)
        values = torch.stack([(correction.raw != correction.weights).float(), *correction])
        means = _by_completion(values, batch.lengths).sum(-1) / lengths
        lows = _by_completion(values, batch.lengths, torch.inf).amin(-1)
        highs = _by_completion(values, batch.lengths).amax(-1)
        self._append(counts, means[0], *(statistic[kind] for kind in (1, 2) for statistic in (means, lows, highs)))

    @override
    def compute(self) -> dict[str, Tensor]:
        columns = self._columns()
        counts, changed, *ratios = columns[:, columns[0] > 0]
        if not len(counts):
            return {}
        values = {"sampling/frac_modified_importance_sampling_ratio": (changed * counts).sum() / counts.sum()}
        for (kind, name), column in zip(product(("raw_", ""), STATISTICS), ratios, strict=True):
            value = (column * counts).sum() / counts.sum() if name == "mean" else getattr(column, name)()
            values[f"sampling/{kind}importance_sampling_ratio/{name}"] = value
        return values


def _by_completion(values: Tensor, lengths: list[int], padding: float = 0.0) -> Tensor:
    """Pad [..., tokens] to [..., completions, longest length], so that one kernel can reduce all completions."""
    sizes, places = torch.tensor(lengths)[:, None], torch.arange(max(lengths))
    index = torch.where(places < sizes, sizes.cumsum(0) - sizes + places, sum(lengths))
    return F.pad(values, (0, 1), value=padding)[..., to_device(index, values.device)]
