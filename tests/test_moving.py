"""A checkpoint continues under any other strategy and number of ranks, with its optimizer's state."""

from functools import cache, partial
from pathlib import Path

import pytest
import torch

from tests import tiny
from tests.ranks import RankFailure, on_ranks, spread, whole_weights
from tests.runs import TOLERANCE, fit, prompts, saving, trainer, update_error, weights
from tests.test_resume import build

# With so large an `eps`, Adam does not turn rounding errors in tiny gradients into whole steps.
ADAM = {"optimizer": partial(torch.optim.AdamW, lr=0.01, eps=1e-3), "learning_rate": None, "weight_decay": 0.1}


def launch(layout, work):
    strategy, devices = layout
    return on_ranks(partial(work, spread(strategy, devices)), devices)[0] if strategy else work({})


def train(kind, layout, **options):
    module, _ = build(kind, **ADAM)
    start = weights(module.model)
    fit(module, prompts(tiny.PROMPTS[:5]), max_steps=6, **layout, **options)
    return start, whole_weights(module.model)


@cache
def unbroken(layout, kind):
    """Its first and last weights, and a checkpoint from the middle of a reused rollout."""
    start, end = launch(layout, partial(train, kind, **saving(every_n_train_steps=3)))
    return start, end, Path("saved/3.ckpt").resolve()


ALONE, DDP, ZERO3, FSDP2 = (None, 1), ("ddp", 2), ("zero3", 2), ("fsdp2", 2)


@pytest.mark.parametrize(
    ("first", "second", "kind"),
    [
        (DDP, ZERO3, "full"),
        (DDP, FSDP2, "full"),
        (ZERO3, DDP, "full"),
        (ZERO3, ("fsdp2", 3), "full"),
        (ZERO3, ("zero3", 3), "full"),
        (FSDP2, ALONE, "full"),
        (FSDP2, ("zero3", 1), "full"),
        (ALONE, ZERO3, "trained"),
        (ZERO3, ALONE, "trained"),
        (ZERO3, FSDP2, "fresh"),
        (FSDP2, ZERO3, "fresh"),
    ],
    ids=str,
)
def test_the_run_ends_where_it_would_have(first, second, kind):
    start, expected, saved = unbroken(first, kind)
    _, trained = launch(second, partial(train, kind, ckpt_path=saved, accumulate_grad_batches=3))
    assert update_error(start, trained, expected) < TOLERANCE


def test_a_moved_run_saves_and_moves_back():
    start, expected, saved = unbroken(DDP, "full")
    launch(ZERO3, partial(train, "full", ckpt_path=saved, **saving(every_n_train_steps=4)))
    assert update_error(start, train("full", {}, ckpt_path="saved/4.ckpt")[1], expected) < TOLERANCE


@pytest.mark.parametrize(("first", "second"), [(ZERO3, ALONE), (FSDP2, ALONE), (DDP, FSDP2), (FSDP2, ZERO3)], ids=str)
def test_any_strategy_validates_any_checkpoint(first, second):
    _, expected, saved = unbroken(first, "full")

    def validate(layout):
        module, _ = build("full", **ADAM)
        trainer(**layout).validate(module, prompts(val=["1"]), saved.with_stem("6"), verbose=False)
        return whole_weights(module.model)

    torch.testing.assert_close(launch(second, validate), expected, rtol=0, atol=0)


def test_zero_2_says_that_it_continues_only_its_own():
    with pytest.raises(RankFailure, match="ZeRO-1 and ZeRO-2 continue only their own"):
        launch(("zero2", 2), partial(train, "full", ckpt_path=unbroken(DDP, "full")[2]))
