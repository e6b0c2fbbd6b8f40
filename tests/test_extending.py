"""Every subclass in docs/extending.md trains, and ends somewhere else than GRPOModule does."""

import re
from pathlib import Path

import pytest

from grpo_lightning import Objective
from tests import tiny
from tests.runs import fit, grpo, prompts, update_error, weights

PAGE = (Path(__file__).parents[1] / "docs/extending.md").read_text()
CODE = "\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL))


def trained(**options):
    module = grpo(objective=Objective(num_iterations=2), **options)
    fit(module, prompts([{"prompt": prompt, "hint": "1"} for prompt in tiny.PROMPTS]))
    return weights(module.model)


@pytest.mark.parametrize("name", re.findall(r"class (\w+)", CODE))
def test_it_changes_the_update(name):
    exec(CODE, names := {})
    assert update_error(weights(tiny.shallow()), trained(kind=names[name]), trained()) > 1e-3
