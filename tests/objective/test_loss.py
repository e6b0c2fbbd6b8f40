import ast
import itertools
from pathlib import Path

import pytest
import torch

import grpo_lightning.objective
from grpo_lightning import LossInputs, Objective
from grpo_lightning.objective.loss import token_losses


def gradient(objective, now, old, reference, advantage):
    logprobs = torch.tensor([now], requires_grad=True)
    old, reference, advantage, one = (torch.tensor([float(value)]) for value in (old, reference, advantage, 1))
    others = {"entropy": one, "corrections": one, "advantages": advantage, "lengths": [1]}
    inputs = LossInputs(
        logprobs=logprobs, old_logprobs=old, sampler_logprobs=old, reference_logprobs=reference, **others
    )
    loss = token_losses(inputs, objective)
    loss.backward()
    return loss.item(), logprobs.grad.item()


@pytest.mark.parametrize("corrected", [True, False])
@pytest.mark.parametrize("loss_type", ["dapo", "cispo", "sapo", "vespo"])
def test_extreme_logprobs_keep_the_loss_and_its_gradient_finite(corrected, loss_type):
    objective = Objective(loss_type=loss_type, beta=0.1, use_bias_correction_kl=corrected)
    for *logprobs, advantage in itertools.product(*[[0.0, -1.0, -200.0]] * 3, [-3, 0, 3]):
        assert torch.tensor(gradient(objective, *logprobs, advantage)).square().isfinite().all()


@pytest.mark.parametrize("corrected", [True, False])
def test_far_from_the_reference_the_penalty_still_pulls_back(corrected):
    objective = Objective(beta=0.1, use_bias_correction_kl=corrected)
    assert gradient(objective, -200.0, -200.0, 0, 0)[1] < 0
    assert gradient(objective, 0.0, 0.0, -200, 0)[1] > 0


@pytest.mark.parametrize(
    ("ratio", "advantage", "has_gradient"),
    [(1.25, 1, True), (1.35, 1, False), (1.35, -1, True), (0.85, -1, True), (0.75, -1, False), (0.75, 1, True)],
)
def test_each_side_clips_only_the_move_that_it_guards(ratio, advantage, has_gradient):
    now = torch.tensor(ratio).log().item() - 1
    _, actual = gradient(Objective(epsilon=0.2, epsilon_high=0.3), now, -1, -1, advantage)
    assert actual == pytest.approx(-ratio * advantage * has_gradient)


def test_the_objective_imports_no_framework():
    for path in Path(grpo_lightning.objective.__file__).parent.glob("*.py"):
        imports = [
            node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Import | ast.ImportFrom)
        ]
        roots = {(getattr(node, "module", None) or node.names[0].name).split(".")[0] for node in imports}
        assert not roots & {"lightning", "transformers", "peft"}
