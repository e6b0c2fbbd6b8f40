"""LongRoPE's frequencies depend on the run, and never on a completion's neighbours."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from grpo_lightning import Objective
from grpo_lightning.callbacks import HFExport
from grpo_lightning.data import lengths
from tests import tiny
from tests.runs import TOLERANCE, fit, grpo, prompts, trainer, update_error, weights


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


def test_later_stages_and_the_export_keep_the_long_set():
    module = grpo(model(1.0, 3.0))
    fit(module, prompts(["4" * 30]), callbacks=[HFExport("out")])
    trainer().validate(module, datamodule=prompts(val=["1"]))
    assert module._policy.is_long
    expected, tokens = model(3.0, 3.0), torch.tensor([[1, 7, 8, 9]])
    expected.load_state_dict(module.model.state_dict())
    assert AutoModelForCausalLM.from_pretrained("out")(tokens).logits.allclose(
        expected.eval()(tokens).logits, atol=1e-5
    )


def test_the_choice_goes_by_tokens_however_many_rows_there_are(monkeypatch):
    monkeypatch.setattr(lengths, "MOST_PROMPTS_ALL_MEASURED", 0)
    fit(module := grpo(model(1.0, 3.0)), prompts(["1" * 15]), max_steps=1)
    assert not module._policy.is_long
