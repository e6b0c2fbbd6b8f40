"""When memory runs out, the step is done again in smaller pieces, to the same update."""

from functools import cache

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import LambdaCallback

from grpo_lightning import GRPOModule, Objective
from grpo_lightning.callbacks import AlignedCheckpoint
from grpo_lightning.checkpoint_io.reading import read_checkpoint
from grpo_lightning.distributed import meetings
from grpo_lightning.engines import TorchEngine
from tests import tiny
from tests.ranks import on_ranks, spread, whole_weights
from tests.runs import TOLERANCE, Recorder, fit, grpo, update_error, weights
from tests.test_endings import failure, logged
from tests.test_resume import without_time

OBJECTIVES = {
    "plain": Objective(),
    "reused, with a reference": Objective(beta=0.1, num_iterations=2),
    "entropy": Objective(entropy_coef=0.05, top_entropy_quantile=0.5, importance_sampling_level="sequence"),
}


def run_out(*_):
    raise torch.OutOfMemoryError("CUDA out of memory.")


def limit(module, is_too_much, in_backward=False, ranks=(0, 1)):
    """From the second step on, memory runs out whenever `is_too_much` for the token ids that are embedded."""

    def hook(_, arguments, output):
        rank = dist.get_rank() if dist.is_initialized() else 0
        if module.global_step and rank in ranks and is_too_much(arguments[0]):
            output.register_hook(run_out) if in_backward else run_out()

    return LambdaCallback(on_train_start=lambda *_: module.model.get_input_embeddings().register_forward_hook(hook))


def training_on_more_than(tokens):
    return lambda ids: torch.is_grad_enabled() and ids.numel() > tokens


def train(strategy=None, trouble=None, kind=GRPOModule, steps=3, **options):
    module = grpo(rewards=[recorder := Recorder()], kind=kind, **options)
    run = {"callbacks": [AlignedCheckpoint("saved"), *([trouble(module)] if trouble else [])]}
    log = fit(module, max_steps=steps, enable_checkpointing=True, **run, **spread(strategy) if strategy else {}).logger
    return whole_weights(module.model), without_time(log.rows), recorder.rollouts


@cache
def with_enough_memory(objective="plain"):
    return train(objective=OBJECTIVES[objective])


def check_same(result, objective="plain"):
    (trained, rows, _), (expected, expected_rows, _) = result, with_enough_memory(objective)
    assert update_error(weights(tiny.shallow()), trained, expected) < TOLERANCE
    assert rows == [pytest.approx(row, abs=1e-4) for row in expected_rows]


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("in_backward", [False, True], ids=["forward", "backward"])
def test_a_training_pass(objective, in_backward, caplog):
    result = train(
        None, lambda one: limit(one, training_on_more_than(25), in_backward), objective=OBJECTIVES[objective]
    )
    assert "A training pass ran out of memory, so step 1 is done again" in caplog.text
    check_same(result, objective)


@pytest.mark.parametrize("call", range(2))
def test_the_gradients_of_earlier_micro_batches_do_not_count_twice(call, caplog):
    calls = iter(range(99))
    check_same(train(None, lambda one: limit(one, lambda _: torch.is_grad_enabled() and next(calls) == call, True)))
    assert caplog.text.count("is done again") == 1


def test_one_rank_of_ddp_does_its_part_again_alone():
    result, _ = on_ranks(lambda: train("ddp", lambda one: limit(one, training_on_more_than(22), ranks=[1])))
    check_same(result)


def test_generation(caplog):
    result = train(None, lambda one: limit(one, lambda ids: not torch.is_grad_enabled() and len(ids) > 2))
    assert "Generation ran out of memory, so it is done again with 2 completions at once" in caplog.text
    assert result[2] == with_enough_memory()[2]
    check_same(result)


def test_the_references_pass():
    def trouble(module):
        def is_too_much(ids):
            return module.is_scoring and ids.numel() > 18

        return limit(module, is_too_much)

    class Marked(GRPOModule):
        is_scoring = False

        def compute_reference_logprobs(self, rollout):
            self.is_scoring = True
            super().compute_reference_logprobs(rollout)
            self.is_scoring = False

    options = {"objective": Objective(beta=0.1), "peft_config": tiny.narrow_lora(), "kind": Marked}
    with pytest.warns(UserWarning, match="is done in two halves"):
        trained = train(None, trouble, **options)[0]
    assert update_error(train(**options, steps=1)[0], trained, train(**options)[0]) < TOLERANCE


@pytest.mark.parametrize(
    ("is_too_much", "advice"),
    [
        (lambda _: torch.is_grad_enabled(), "it has only one completion. Lower `max_completion_length`"),
        (lambda _: not torch.is_grad_enabled(), "Even one completion does not fit in memory."),
    ],
    ids=["training", "generation"],
)
def test_what_cannot_be_made_smaller_is_saved(is_too_much, advice):
    _, note, last_line = failure(lambda: train(None, lambda one: limit(one, is_too_much)))
    assert advice in note
    assert "Running out of memory stopped the run after step 1. Step 1 is safe" in last_line
    assert "with that change and `--ckpt_path last`" in last_line
    check_saved_the_first_step()


def check_saved_the_first_step():
    saved = read_checkpoint("saved/last.ckpt")
    trained = {name.removeprefix("model."): weight for name, weight in saved["state_dict"].items()}
    fit(expected := grpo(), max_steps=1)
    assert update_error(weights(tiny.shallow()), trained, weights(expected.model)) < TOLERANCE
    assert saved["global_step"] == 1


def test_a_training_step_of_your_own_is_not_repeated():
    class Own(GRPOModule):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx)

    _, note, _ = failure(lambda: train(None, lambda one: limit(one, training_on_more_than(25)), Own))
    assert "your own `training_step` may not be safe to repeat. Raise `accumulate_grad_batches`" in note


def test_one_rank_of_zero3_generates_again_from_its_gathered_copy():
    def trouble(module):
        def small_embedding(ids, *arguments):
            is_too_much = module.global_step and dist.get_rank() and not torch.is_grad_enabled() and len(ids) > 2
            return run_out() if is_too_much else embedding(ids, *arguments)

        embedding, torch.nn.functional.embedding = torch.nn.functional.embedding, small_embedding
        return LambdaCallback()

    def run():
        results = []
        return logged(lambda: results.append(train("zero3", trouble))), results[0]

    (_, result), (lines, _) = on_ranks(run)
    assert lines[0].startswith("Generation ran out of memory")
    check_same(result)


@pytest.mark.parametrize("strategy", ["zero3", "fsdp2"])
@pytest.mark.parametrize(
    ("phase", "setting"),
    [
        ("forward", "accumulate_grad_batches"),
        ("backward", "accumulate_grad_batches"),
        ("sampling", "decoding_gigabytes"),
    ],
)
def test_a_sharded_model_names_the_setting_and_is_saved(strategy, phase, setting):
    def trouble(module):
        return limit(module, lambda _: torch.is_grad_enabled() != (phase == "sampling"), phase == "backward")

    engine = TorchEngine(ds3_gather_for_generation=phase != "sampling")
    for _, note, last_line in on_ranks(lambda: failure(lambda: train(strategy, trouble, engine=engine))):
        assert "sharded model cannot repeat" in note
        assert f"`{setting}`" in note
        assert "Step 1 is safe" in last_line
    check_saved_the_first_step()


def test_a_rank_that_runs_out_alone_inside_a_sharded_pass_leaves_and_says_what_is_safe(monkeypatch):
    monkeypatch.setattr(meetings, "AGREEMENT_SECONDS", 1)

    def run():
        return failure(lambda: train("zero3", lambda one: limit(one, training_on_more_than(0), ranks=[1])))

    *_, last_line = on_ranks(lambda: leaving(run()))[1]
    assert "That step could not be saved, because the other ranks did not answer. No step is saved yet." in last_line


def leaving(result):
    """The harness would otherwise wait for the other rank, which waits for this one."""
    dist.barrier = lambda: None
    return result
