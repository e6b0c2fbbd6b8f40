"""The metrics of a validation or a test, over all held-out prompts and for each named set."""

from collections import defaultdict
from dataclasses import replace

import lightning as L
import torch
from torch import Tensor
from torchmetrics import Metric
from typing_extensions import override

from grpo_lightning._common.arguments import require_integer
from grpo_lightning._common.images import images_of
from grpo_lightning._common.modes import without_gradients
from grpo_lightning.distributed.ranks import Ranks
from grpo_lightning.objective.advantages import advantages
from grpo_lightning.policy.policy import Policy
from grpo_lightning.rollout.run import Run
from grpo_lightning.rollout.types import Rollout, Row, columns_of, sequences_of
from grpo_lightning.teachers import Teacher, VLLMTeacher
from grpo_lightning.training.metrics import TEACHER_GAP, RolloutMetrics, log_all
from grpo_lightning.training.micro_batches import ONE_TOKEN


class PassAtK(Metric):
    """pass@k as a torchmetrics metric: the probability that at least one of `k` completions of a prompt is correct.

    With c correct completions out of n, a prompt's estimate is 1 - C(n - c, k) / C(n, k), which is unbiased. The metric
    is the mean over prompts. `GRPOModule` logs it in validation by itself, so you need this class only in your own
    modules.

    Args:
        k: The number of attempts. Each prompt needs at least `k` completions.
        sync_on_compute: Whether `compute` combines the results of all ranks.

    Example:
        ```python
        metric = PassAtK(2)
        metric.update(torch.tensor([[True, False, False, False]]))
        metric.compute()  # 0.5
        ```
    """

    full_state_update = False
    higher_is_better = True
    total: Tensor
    prompts: Tensor

    def __init__(self, k: int, sync_on_compute: bool = True) -> None:
        require_integer("k", k, minimum=1)
        super().__init__(sync_on_compute=sync_on_compute)
        self.k = k
        self.add_state("total", torch.zeros((), dtype=torch.float64), dist_reduce_fx="sum")
        self.add_state("prompts", torch.zeros((), dtype=torch.long), dist_reduce_fx="sum")

    @override
    def update(self, is_right: Tensor) -> None:
        """Add a batch of prompts. `is_right` is a boolean tensor of shape [prompts, completions]."""
        if is_right.ndim != 2 or is_right.shape[1] < self.k:
            raise ValueError(
                f"pass@{self.k} needs a tensor of shape [prompts, at least {self.k} completions], not"
                f" {list(is_right.shape)}."
            )
        chosen = torch.arange(self.k, device=is_right.device, dtype=torch.float64)
        wrong = is_right.logical_not().sum(1, keepdim=True)
        self.total += (1 - ((wrong - chosen).clamp(min=0) / (is_right.shape[1] - chosen)).prod(1)).sum()
        self.prompts += len(is_right)

    @override
    def compute(self) -> Tensor:
        return self.total / self.prompts


class Evaluation(L.Callback):
    """Collects and logs the metrics of a validation or a test.

    It is a callback so that it logs before the module's own hooks run, which can then read the metrics. Every rank
    holds every rollout.
    """

    @override
    def on_validation_epoch_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._tables: dict[str, RolloutMetrics] = defaultdict(RolloutMetrics)
        self._scores: dict[str, list[Tensor]] = defaultdict(list)

    def update(self, rollout: Rollout, run: Run, split: str, batch_idx: int) -> list[Row]:
        """Add one batch's rollout to the metrics, and return its completions as table rows."""
        name = run.data.held_out[split][batch_idx].name
        for prefix in [split, f"{split}/{name}"] if name else [split]:
            self._tables[prefix].update(rollout)
            for reward, scores in rollout.scores.items():
                self._scores[f"{prefix}/rewards/{reward}"].append(scores)
        # These advantages are only displayed. A user's `advantage_fn` may not handle validation's group size.
        rollout.advantages = advantages(rollout.outcome, replace(run.objective, advantage_fn=None))
        return [row | ({"set": name} if name else {}) for row in rollout.table()]

    @override
    def on_validation_epoch_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        tables = self._tables.items()
        values = {f"{prefix}/{name}": value for prefix, table in tables for name, value in table.drain().items()}
        for prefix, scores in self._scores.items():
            values |= {f"{prefix}/pass@{k}": value for k, value in _passes(torch.cat(scores)).items()}
        log_all(pl_module, values, sync_dist=True)

    on_test_epoch_start, on_test_epoch_end = on_validation_epoch_start, on_validation_epoch_end


def note_teacher_gap(rollout: Rollout, run: Run, policy: Policy, teacher: Teacher | VLLMTeacher) -> None:
    """Record the policy's log-prob minus the teacher's for each token of a held-out rollout.

    The work is split into as many forward passes as a training step has, to need no more memory than training.
    """
    ranks, samples, gaps = run.ranks, [sample for sample in rollout.samples if sample.length], []
    parts = ranks.size * run.trainer.accumulate_grad_batches
    for part in range(ranks.rank, parts, ranks.size):
        own = [samples[index] for index in Ranks(part, parts).share(len(samples))]
        groups = [sequence for sample in own or [ONE_TOKEN] for sequence in sequences_of(sample)]
        with without_gradients():
            logprobs = policy.logprobs(groups, run.sampling.temperature).logprobs.cpu()
        gap = logprobs - teacher.logprobs(groups, run.sampling.temperature).cpu()
        gaps += gap.tolist() if own else []
    rollout.notes.metrics[TEACHER_GAP] = ranks.join(gaps)


def predictions(rollout: Rollout, run: Run, batch_idx: int) -> list[Row]:
    """The rollout's table rows, with the data's columns added. A column whose name is taken becomes "data/<name>"."""
    name, size = run.data.held_out["test"][batch_idx].name, len(rollout.groups[0])
    table = [row | ({"set": name} if name else {}) for row in rollout.table()]
    for column, values in columns_of(rollout.rows).items():
        if column == "images" and any(map(images_of, rollout.rows)):
            continue  # The table has them already.
        for place, row in enumerate(table):
            row[f"data/{column}" if column in row else column] = values[place // size]
    return table


def _passes(scores: Tensor) -> dict[int, float]:
    """pass@k for k = each power of 2 and k = the group size. Empty unless every score is 0 or 1."""
    scores, size = scores[~scores.isnan().all(1)].nan_to_num(0.0), scores.shape[1]
    if not len(scores) or not ((scores == 0) | (scores == 1)).all():
        return {}
    sizes = sorted({size, *(2**power for power in range(size.bit_length()))})
    return {k: float(PassAtK(k, sync_on_compute=False)(scores == 1)) for k in sizes}
