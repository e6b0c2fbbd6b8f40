import random
from itertools import combinations
from statistics import fmean

import pytest
import torch
import torch.distributed as dist

from grpo_lightning import GRPOModule, PassAtK, Sampling
from tests import tiny
from tests.ranks import on_ranks, spread
from tests.runs import Recorder, fit, grpo, hashed, prompts, trainer


def by_enumeration(outcomes, k):
    return fmean(fmean(map(any, combinations(row, k))) for row in outcomes)


def even(completion_ids):
    return [len(token_ids) % 2 == 0 for token_ids in completion_ids]


@pytest.mark.parametrize("seed", range(10))
def test_pass_at_k_is_the_share_of_all_choices_that_pass(seed):
    draw = random.Random(seed)
    size = draw.randint(1, 8)
    k, outcomes = draw.randint(1, size), [[draw.random() < 0.3 for _ in range(size)] for _ in range(7)]
    metric = PassAtK(k)
    for part in torch.tensor(outcomes).split(3):
        metric.update(part)
    assert metric.compute().item() == pytest.approx(by_enumeration(outcomes, k))
    with pytest.raises(ValueError, match=f"at least {size + 1} completions"):
        PassAtK(size + 1).update(torch.tensor(outcomes))


def test_pass_at_k_over_ranks_with_unequal_shares():
    outcomes = [[1, 0, 0], [0, 0, 0], [1, 1, 0], [0, 0, 0]]

    def run():
        fit(grpo(), max_steps=1, **spread("ddp"))  # For its process group.
        metric = PassAtK(2)
        metric.update(torch.tensor(outcomes[1:] if dist.get_rank() else outcomes[:1]))
        return metric.compute().item()

    assert on_ranks(run) == pytest.approx([by_enumeration(outcomes, 2)] * 2)


def validate(**options):
    recorder, sets = Recorder(even), {"short": tiny.PROMPTS[:2], "long": tiny.PROMPTS[2:]}
    module = grpo(rewards=[recorder, hashed], val_sampling=Sampling(num_generations=5, max_completion_length=5))
    [metrics] = trainer(**options).validate(module, datamodule=prompts(val=sets), verbose=False)
    return metrics, [score for _, _, scores in recorder.rollouts for score in scores]


def test_named_sets_with_their_own_sampling():
    metrics, scores = validate()
    outcomes = [scores[at : at + 5] for at in range(0, 35, 5)]
    assert metrics["val/completions/max_length"] == 5
    for prefix, own in {"val": outcomes, "val/short": outcomes[:2], "val/long": outcomes[2:]}.items():
        assert metrics[f"{prefix}/rewards/Recorder/mean"] == pytest.approx(by_enumeration(own, 1))
        for k in (1, 2, 4, 5):
            assert metrics[f"{prefix}/rewards/Recorder/pass@{k}"] == pytest.approx(by_enumeration(own, k))
    assert "val/rewards/hashed/pass@1" not in metrics
    assert on_ranks(lambda: validate(**spread("ddp"))[0]) == [pytest.approx(metrics)] * 2


def test_one_greedy_completion_and_its_settings_survive_a_checkpoint(model_folder):
    greedy = Sampling(num_generations=1, top_k=1, max_completion_length=4)
    fitted = fit(grpo(model_folder, val_sampling=greedy), prompts(val_fraction=0.3), max_epochs=1)
    assert len(fitted.logger["val/reward"]) == 1
    fitted.save_checkpoint("run.ckpt")
    assert GRPOModule.load_from_checkpoint("run.ckpt", rewards=[hashed]).val_sampling == greedy


def test_a_checkpoint_can_follow_a_validation_alone():
    validator = trainer()
    validator.validate(grpo(), datamodule=prompts(val=["1"]), verbose=False)
    validator.save_checkpoint("run.ckpt")
    assert torch.load("run.ckpt")["grpo_lightning"]["settings"]["num_prompts"] == 7
