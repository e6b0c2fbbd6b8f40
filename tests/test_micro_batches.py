import random
from itertools import chain

import pytest

from grpo_lightning.policy.types import Group
from grpo_lightning.training.balancing import Completions


def cut(prompts, lengths, parts):
    """`lengths` has a list for each prompt, with 0 for a completion that is not trained."""
    groups = [Group(prompt, [[0] * length for length in own]) for prompt, own in zip(prompts, lengths, strict=True)]
    return Completions(groups, [length > 0 for own in lengths for length in own]).cut(parts)


@pytest.mark.parametrize("seed", range(100))
def test_every_trained_completion_lands_in_one_part_and_no_part_idles(seed):
    draw = random.Random(seed)
    prompts = [[draw.randrange(3)] * draw.randint(1, 300) for _ in range(draw.randint(1, 6))]
    size, parts = draw.randint(2, 9), draw.randint(1, 20)
    lengths = [[draw.choice([0, draw.randint(1, 100), 100]) for _ in range(size)] for _ in prompts]
    trained = [index for index, length in enumerate(chain(*lengths)) if length]

    shares = cut(prompts, lengths, parts)
    assert len(shares) == parts
    assert sorted(index for share in shares for index in share) == trained
    assert all(share == sorted(share) for share in shares)
    assert sum(map(bool, shares)) == min(parts, len(trained))


def test_groups_stay_whole_when_that_is_balanced():
    assert cut([[1] * 500, [2] * 480], [[60] * 4] * 2, 2) == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_a_heavy_group_is_split():
    lengths = [100] * 4 + [1] * 4
    shares = cut([[1] * 5, [2] * 5], [lengths[:4], lengths[4:]], 2)
    assert sorted(sum(lengths[index] for index in share) for share in shares) == [200, 204]


@pytest.mark.parametrize("seed", range(10))
def test_prompts_with_one_preamble_stay_together(seed):
    draw = random.Random(seed)
    preambles = draw.sample([1, 2, 3] * 3, 9)
    prompts = [[preamble] * 300 + draw.choices(range(9), k=20) for preamble in preambles]
    shares = cut(prompts, [[draw.randint(10, 20) for _ in range(4)] for _ in prompts], 3)
    assert [{preambles[index // 4] for index in share} for share in shares] == [{1}, {2}, {3}]
