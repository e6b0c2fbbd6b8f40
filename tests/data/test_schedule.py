import random

import pytest

from grpo_lightning.data.schedule import Schedule


def epoch(schedule, number):
    steps = range(number * schedule.steps_per_epoch, (number + 1) * schedule.steps_per_epoch)
    return [schedule.prompt_indices(step) for step in steps]


@pytest.mark.parametrize("seed", range(30))
def test_an_epoch_visits_every_prompt_once_for_all_of_its_iterations(seed):
    draw = random.Random(seed)
    count, size, iterations = draw.randint(1, 40), draw.randint(1, 9), draw.randint(1, 3)
    steps = epoch(Schedule(count, size, iterations, shuffle=bool(seed % 2), seed=seed), draw.randint(0, 3))
    rollouts = steps[::iterations]
    assert steps == [rollout for rollout in rollouts for _ in range(iterations)]
    assert sorted(index for rollout in rollouts for index in rollout) == list(range(count))
    assert all(len(rollout) == size for rollout in rollouts[:-1])


def test_the_order_follows_the_seed_and_the_epoch():
    def order(seed, number, shuffle=True):
        return tuple(epoch(Schedule(20, 20, 1, shuffle, seed), number)[0])

    assert len({order(0, 0), order(0, 1), order(1, 0), order(0, 0)}) == 3
    assert order(1, 1, shuffle=False) == tuple(range(20))


@pytest.mark.parametrize("seed", range(30))
def test_a_large_rollout_is_trained_part_by_part_and_its_spares_are_other_prompts(seed):
    draw = random.Random(seed)
    count, size, iterations, parts = draw.randint(1, 40), draw.randint(1, 9), draw.randint(1, 3), draw.randint(1, 4)
    schedule, trained = Schedule(count, size, iterations, True, seed, parts), []
    for step in range(schedule.steps_per_epoch, 2 * schedule.steps_per_epoch):
        place, indices, spares = schedule.place(step), schedule.prompt_indices(step), schedule.spare_indices(step, 2)
        assert place.is_first == (step == schedule.steps_per_epoch or set(indices).isdisjoint(trained))
        own = indices[place.part * size :][:size]
        assert own
        trained += own
        assert len(set(spares) - set(indices)) == len(spares) >= min(2 * len(indices), count - len(indices))
    assert sorted(trained) == sorted(list(range(count)) * iterations)
