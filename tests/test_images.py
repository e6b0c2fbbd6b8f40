"""Prompts with images, against an oracle that feeds one sequence with its pixels at a time."""

import pytest
import torch

from grpo_lightning import Objective
from grpo_lightning.policy.paths import FAST
from tests import vision
from tests.oracle import Oracle
from tests.runs import LEARNING_RATE, TOLERANCE, fit, grpo, hashed, prompts, update_error, weights

OFF_POLICY = Objective(beta=0.1, num_iterations=2, epsilon=0.05, epsilon_high=0.1)


class Recorder:
    """A reward that keeps each rollout, with the prompts as the processor itself makes them."""

    def __init__(self, processor):
        self.processor, self.rollouts = processor, []

    def __call__(self, prompts, completion_ids, images):
        texts = self.processor.tokenizer.apply_chat_template(prompts, tokenize=False, add_generation_prompt=True)
        inputs = [
            self.processor(text=[text], images=[own] if own else None, add_special_tokens=False, return_tensors="pt")
            for text, own in zip(texts, images, strict=True)
        ]
        self.rollouts.append((inputs, completion_ids, hashed(completion_ids)))
        return self.rollouts[-1][2]


def seeing(family="idefics3", model=None, **options):
    processor = vision.processor(family)
    recorder = Recorder(processor)
    return grpo(model or vision.model(family), [recorder], tokenizer=processor, **options), recorder


def check_against_oracle(family="idefics3", **options):
    module, recorder = seeing(family, objective=OFF_POLICY, **options)
    oracle, start = Oracle(module.model, module.objective, module.sampling, LEARNING_RATE), weights(module.model)
    fit(module, prompts(vision.rows(), prompts_per_step=4))
    oracle.train(*recorder.rollouts[0])
    assert update_error(start, weights(module.model), weights(oracle.policy)) < TOLERANCE
    return module, start


@pytest.mark.parametrize("trains_tower", [False, True])
@pytest.mark.parametrize("family", vision.FAMILIES)
def test_every_family_equals_the_oracle_on_the_fast_path(family, trains_tower, caplog):
    module, start = check_against_oracle(family, train_vision_tower=trains_tower, gradient_checkpointing=trains_tower)
    assert module._policy.path is FAST
    assert [record for record in caplog.records if record.name.startswith("grpo_lightning")] == []
    moved = [name for name, weight in weights(module.model).items() if not torch.equal(weight, start[name])]
    assert any("vis" in name for name in moved) == trains_tower


@pytest.mark.parametrize("family", vision.FAMILIES)
def test_and_on_the_plain_path(family):
    check_against_oracle(family, fast_path=False)
