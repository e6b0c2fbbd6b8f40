"""The counters that a run carries from step to step."""

import copy
from dataclasses import dataclass, field

from grpo_lightning.objective.entropy import AdaptiveEntropy


@dataclass
class Tally:
    num_tokens: int = 0
    groups_replaced: int = 0
    adaptive_entropy: AdaptiveEntropy = field(default_factory=AdaptiveEntropy)


class RunningTally:
    """A `Tally` that can be rolled back.

    A step updates `current` before its last backward pass. If that pass fails, the step must not be counted.
    """

    def __init__(self, start: Tally | None = None) -> None:
        self.current = start or Tally()
        self._before: dict[int, Tally] = {}

    def before(self, step: int) -> Tally:
        """The tally as it was before `step`, which must be the latest step that began or the step after it."""
        return self._before.get(step, self.current)

    def begin(self, step: int) -> None:
        self._before = {step: self.before(step)}
        self.current = copy.deepcopy(self._before[step])
