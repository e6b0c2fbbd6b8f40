"""The weight of the entropy bonus, which may adapt from step to step."""

import math
from dataclasses import dataclass

from grpo_lightning.objective.options import Objective


@dataclass
class AdaptiveEntropy:
    """The state of `use_adaptive_entropy`. `coefficient` is None until the first call of `adapt`."""

    coefficient: float | None = None
    last_entropy: float = math.inf

    def applied(self, objective: Objective) -> float:
        if not objective.use_adaptive_entropy:
            return objective.entropy_coef
        return self._current(objective) if self.last_entropy <= objective.entropy_target else 0.0

    def adapt(self, objective: Objective, entropy: float) -> float:
        direction = 1 if entropy <= objective.entropy_target else -1
        moved = self._current(objective) + direction * objective.entropy_coef_delta
        self.coefficient = min(max(moved, objective.entropy_coef_min), objective.entropy_coef_max)
        self.last_entropy = entropy
        return self.coefficient

    def _current(self, objective: Objective) -> float:
        return objective.entropy_coef if self.coefficient is None else self.coefficient
