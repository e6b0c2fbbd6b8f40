"""What a run carries from step to step, beside its weights and its rollout."""

import copy
from dataclasses import dataclass, field

from grpo_lightning.objective.entropy import AdaptiveEntropy


@dataclass
class Tally:
    num_tokens: int = 0
    groups_replaced: int = 0
    adaptive_entropy: AdaptiveEntropy = field(default_factory=AdaptiveEntropy)


class RunningTally:
    """A step adds to `current` before its last backward pass. If that fails, the step must not have counted."""

    def __init__(self, start: Tally | None = None) -> None:
        self.current = start or Tally()
        self._before: dict[int, Tally] = {}

    def before(self, step: int) -> Tally:
        """`step` is the one that was last begun, or the next."""
        return self._before.get(step, self.current)

    def begin(self, step: int) -> None:
        self._before = {step: self.before(step)}
        self.current = copy.deepcopy(self._before[step])
