"""An extra loss that trains a value head. At each token, the head predicts the completion's advantage.

grpo-lightning fit --config quickstart --model examples.value_head.WithValueHead --model.value_coef 0.05
"""

from typing import Any

from torch import Tensor, nn

from grpo_lightning import GRPOModule, LossInputs


class WithValueHead(GRPOModule):
    """GRPO plus a regression of the advantage on the policy's hidden states.

    Args:
        value_coef: The weight of the head's squared error in the loss.
    """

    def __init__(self, *args: Any, value_coef: float = 0.1, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.save_hyperparameters("value_coef")
        self.value_coef = value_coef

    def configure_model(self) -> None:
        """Load the policy and add the head. Lightning may call this hook several times, so the head is made once."""
        super().configure_model()
        if not hasattr(self, "value_head"):
            config: Any = self.model.config
            self.value_head = nn.Linear(config.hidden_size, 1)

    def compute_loss(self, inputs: LossInputs) -> Tensor:
        error = (self.value_head(inputs.hidden_states)[:, 0] - inputs.advantages).square()
        inputs.metrics["value_loss"] = error
        return super().compute_loss(inputs) + self.value_coef * error
