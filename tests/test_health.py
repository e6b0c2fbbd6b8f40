import warnings

import pytest

from grpo_lightning.training.health import Health

HEALTHY = {"frac_reward_zero_std": 0.3, "completions/clipped_ratio": 0.1, "entropy": 1.0}
HEALTHY |= {"tools/raised_frequency": 0.1, "tools/timeout_frequency": 0.0}


def warnings_over(steps):
    health = Health()
    health._has_varied["reward"] = True
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in steps:
            health.observe_step(step)
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"frac_reward_zero_std": 0.9}, "all completions get the same reward"),
        ({"completions/clipped_ratio": 0.9}, "Most completions are cut off"),
        ({"tools/raised_frequency": 0.5, "tools/timeout_frequency": 0.4}, "Most tool calls raise"),
        ({"entropy": 0.05}, "Entropy has fallen"),
    ],
)
def test_a_trend_is_reported_once_and_a_blip_never(change, words):
    [message] = warnings_over([HEALTHY] * 5 + [HEALTHY | change] * 40)
    assert words in message
    assert warnings_over([HEALTHY, HEALTHY, HEALTHY | change] * 10) == []
