"""LongRoPE's frequencies depend on the run, and never on a completion's neighbours."""

import pytest

from grpo_lightning import Objective
from tests import tiny
from tests.runs import TOLERANCE, fit, grpo, prompts, update_error, weights


def model(short, long):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [short] * 4, "long_factor": [long] * 4}
    return tiny.shallow(rope_parameters=rope | {"original_max_position_embeddings": 24})


@pytest.mark.parametrize("fast_path", [True, False])
@pytest.mark.parametrize(("longest", "factor"), [(15, 1.0), (30, 3.0)])
def test_the_update_is_that_of_a_model_with_one_set(longest, factor, fast_path):
    def train(policy, accumulation):
        module = grpo(policy, objective=Objective(beta=0.1), fast_path=fast_path)
        fit(module, prompts(["1", "23", "4" * longest]), accumulate_grad_batches=accumulation)
        return weights(module.model)

    start, expected = weights(model(1.0, 3.0)), train(model(factor, factor), 1)
    for accumulation in (1, 9):
        assert update_error(start, train(model(1.0, 3.0), accumulation), expected) < TOLERANCE
