"""The callbacks are for other people's modules too, so they know nothing of ours."""

import ast
from importlib.util import find_spec
from pathlib import Path

FORBIDDEN = {"module", "policy_module", "data", "rewards", "objective", "rollout", "cli"}


def imported_by(name):
    """The package's own modules that `name` imports, anywhere in its source."""
    for node in ast.walk(ast.parse(Path(find_spec(name).origin).read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name.startswith("grpo_lightning"))
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{name} has a relative import, which this test cannot follow."
            if node.module.startswith("grpo_lightning"):
                is_package = find_spec(node.module).submodule_search_locations is not None
                for alias in node.names:
                    submodule = f"{node.module}.{alias.name}"
                    yield submodule if is_package and find_spec(submodule) else node.module


def test_nothing_that_the_callbacks_import_leads_to_the_module():
    reached, waiting = set(), ["grpo_lightning.callbacks"]
    while waiting:
        if (name := waiting.pop()) not in reached:
            reached.add(name)
            waiting.extend(imported_by(name))
    assert "grpo_lightning.distributed.weights" in reached
    assert [name for name in reached if name == "grpo_lightning" or name.split(".")[1] in FORBIDDEN] == []
