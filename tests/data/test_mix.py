"""Named sets in the shares that were asked for, and prompts that a curriculum chooses by step."""

import random
from collections import Counter

import datasets
import numpy as np
import pytest

from grpo_lightning import Objective
from grpo_lightning.data.schedule import Schedule
from tests.data.reading import admitted, held_out, read
from tests.runs import assert_identical, fit, grpo, hashed, prompts, saving, weights

SETS = {
    "sums": [{"prompt": f"{n}+1", "level": n} for n in range(6)],
    "words": [{"prompt": x, "level": 0} for x in "ab"],
}


class Seen(list):
    __name__ = "seen"

    def __call__(self, prompts, completion_ids):
        self.append(prompts[::3])
        return hashed(completion_ids)


def easy_first(step, columns):
    return columns["level"] <= step


@pytest.mark.parametrize("seed", range(20))
def test_shares_hold_at_every_step_and_a_set_repeats_only_after_all_of_it(seed):
    draw = random.Random(seed)
    sizes = [draw.randint(1, 9) for _ in range(draw.randint(1, 5))]
    shares = np.array([draw.choice([1, 1, 2, 0.3, 17]) for _ in sizes])
    shares, starts = shares / shares.sum(), np.cumsum([0, *sizes])
    schedule = Schedule(sum(sizes), draw.randint(1, 5), 1, True, seed, shares=list(zip(sizes, shares, strict=True)))
    chosen = []
    for step in range(60):
        chosen += schedule.prompt_indices(step)
        counts = np.histogram(chosen, starts)[0]
        assert np.abs(counts - shares * len(chosen)).max() <= (len(sizes) + 1) / 2
    for start, size in zip(starts, sizes, strict=False):
        own = [index for index in chosen if start <= index < start + size]
        assert all(len(set(own[at : at + size])) == len(own[at : at + size]) for at in range(0, len(own), size))


def test_a_weighted_mix_logs_each_set():
    seen = Seen()
    data = prompts(SETS, weights={"sums": 1, "words": 3}, prompts_per_step=4)
    log = fit(grpo(rewards=[seen]), data, max_steps=3).logger
    assert [sum("+" in prompt for prompt in step) for step in seen] == [1, 1, 1]
    assert log["train/words/share"] == [0.75] * 3
    by_set = 0.25 * np.array(log["train/sums/reward"]) + 0.75 * np.array(log["train/words/rewards/seen/mean"])
    assert by_set == pytest.approx(log["reward"])


def test_without_weights_an_epoch_has_each_prompt_once_and_all_columns():
    seen = Seen()
    fit(grpo(rewards=[seen]), prompts(SETS), max_epochs=1)
    assert Counter(prompt for step in seen for prompt in step) == Counter(row["prompt"] for row in read(SETS))
    assert read({"a": ["1"], "b": [{"prompt": "2", "x": 3}]}) == [{"prompt": "1", "x": None}, {"prompt": "2", "x": 3}]


def test_a_fraction_is_held_out_of_each_set():
    data = admitted(SETS, val_fraction=0.5)
    assert Counter(name for name, _ in held_out(data)) == {"sums": 3, "words": 1}
    assert not {prompt for _, prompt in held_out(data)} & {row["prompt"] for row in data.train_prompts}


@pytest.mark.parametrize("objective", [Objective(), Objective(dynamic_sampling_rounds=2)])
def test_a_curriculum_chooses_by_step(objective):
    seen = []

    def ties(level, trainer_state):
        seen.extend((trainer_state.global_step, own) for own in level)
        return [0.0] * len(level)

    fit(grpo(rewards=[ties], objective=objective), prompts(SETS["sums"], curriculum=easy_first), max_steps=5)
    assert all(level <= step for step, level in seen)
    assert {level for step, level in seen if step == 2} == {0, 1, 2}


@pytest.mark.parametrize("options", [{"weights": {"sums": 2, "words": 1}}, {"curriculum": easy_first}], ids=list)
def test_a_resumed_run_is_the_same(options):
    def run(**trainer):
        module = grpo(objective=Objective(num_iterations=2))
        fit(module, prompts(SETS, **options), max_steps=7, **trainer)
        return weights(module.model)

    assert_identical(run(**saving(every_n_train_steps=3)), run(ckpt_path="saved/3.ckpt"))


@pytest.mark.parametrize(
    ("train", "options", "message"),
    [
        (SETS, {"weights": {"sums": 1}}, "no weight for `words`. Give every set"),
        (["1"], {"weights": {"sums": 1}}, "`train` has no named sets.* just those names"),
        (SETS, {"weights": {"sums": 1, "words": 0}}, "above 0"),
        ({"a": ["1"], "b": [[{"role": "user", "content": "2"}]]}, {}, "mix chat and plain"),
        ({"prompt": ["1"], "answer": ["2"]}, {}, "names several sets"),
        ({"a": datasets.Dataset.from_dict({"prompt": ["1"]}).to_iterable_dataset()}, {}, "cannot be a stream"),
        (SETS, {"curriculum": lambda step, columns: [1]}, "each of the 8 training prompts"),
        (SETS, {"curriculum": lambda step, columns: columns["level"] < 0}, "at least one above"),
        (SETS, {"curriculum": lambda step, columns: columns["grade"]}, "no column 'grade'"),
        (SETS, {"curriculum": easy_first, "shuffle": False}, "needs `shuffle`"),
    ],
)
def test_what_is_refused(train, options, message):
    with pytest.raises((ValueError, TypeError, KeyError), match=message):
        read(train, **options)
