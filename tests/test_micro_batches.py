import random

import pytest

from grpo_lightning.training.micro_batches import cut


@pytest.mark.parametrize("seed", range(100))
def test_every_trained_completion_lands_in_one_part_and_no_part_idles(seed):
    draw = random.Random(seed)
    prompt_lengths = [draw.randint(1, 300) for _ in range(draw.randint(1, 6))]
    size, parts = draw.randint(2, 9), draw.randint(1, 20)
    groups = [group for group in range(len(prompt_lengths)) for _ in range(size)]
    lengths = [draw.choice([0, draw.randint(1, 100), 100]) for _ in groups]
    trained = [index for index, length in enumerate(lengths) if length]

    shares = cut(prompt_lengths, groups, lengths, parts)
    assert len(shares) == parts
    assert sorted(index for share in shares for index in share) == trained
    assert all(share == sorted(share) for share in shares)
    assert sum(map(bool, shares)) == min(parts, len(trained))


def test_groups_stay_whole_when_that_is_balanced():
    assert cut([500, 480], [0] * 4 + [1] * 4, [60] * 8, 2) == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_a_heavy_group_is_split():
    lengths = [100] * 4 + [1] * 4
    shares = cut([5, 5], [0] * 4 + [1] * 4, lengths, 2)
    assert sorted(sum(lengths[index] for index in share) for share in shares) == [200, 204]
