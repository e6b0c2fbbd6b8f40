"""Every subclass in docs/extending.md trains, and ends with other weights than GRPOModule does."""

import ast

import pytest

from grpo_lightning import Objective
from tests import tiny
from tests.manual.pages import ROOT, blocks
from tests.runs import fit, grpo, prompts, update_error, weights

CODE = "\n".join(block.code for block in blocks(ROOT / "docs/extending.md") if block.language == "python")
# The page's own training run is left out. tests/manual/test_examples.py runs that.
DEFINITIONS = [node for node in ast.parse(CODE).body if isinstance(node, ast.Import | ast.ImportFrom | ast.ClassDef)]


def trained(**options):
    module = grpo(objective=Objective(num_iterations=2), **options)
    fit(module, prompts([{"prompt": prompt, "hint": "1"} for prompt in tiny.PROMPTS]))
    return weights(module.model)


@pytest.mark.parametrize("name", [node.name for node in DEFINITIONS if isinstance(node, ast.ClassDef)])
def test_it_changes_the_update(name):
    exec(ast.unparse(ast.Module(DEFINITIONS, [])), names := {})
    assert update_error(weights(tiny.shallow()), trained(kind=names[name]), trained()) > 1e-3
