"""setup.cfg names all that the package imports, and `make test-oldest` tests its floors."""

import ast
import sys
from configparser import ConfigParser
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).parents[1]
FOR_DEVELOPERS = ("test", "docs", "dev")
DISTRIBUTIONS = {"PIL": "pillow", "yaml": "pyyaml"}


def parsed(text):
    requirements = [Requirement(line) for line in text.splitlines() if line and not line.startswith("#")]
    return {canonicalize_name(requirement.name): requirement.specifier for requirement in requirements}


def declared():
    """What a user can install: the requirements and the extras."""
    setup = ConfigParser()
    setup.read(ROOT / "setup.cfg")
    extras = [text for name, text in setup["options.extras_require"].items() if name not in FOR_DEVELOPERS]
    return parsed("\n".join([setup["options"]["install_requires"], *extras]))


def versions(requirements, operator):
    return {
        name: next((Version(bound.version) for bound in bounds if bound.operator == operator), None)
        for name, bounds in requirements.items()
    }


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


def test_every_library_that_is_imported_is_declared():
    paths = [path for folder in ("grpo_lightning", "callbacks") for path in (ROOT / folder).rglob("*.py")]
    imported = {name for path in paths for name in imported_by(path)} - sys.stdlib_module_names - {"grpo_lightning"}
    assert {"torch", "datasets", "vllm"} <= imported
    assert {canonicalize_name(DISTRIBUTIONS.get(name, name)) for name in imported} - declared().keys() == set()


def test_the_oldest_constraints_are_the_floors():
    floors = versions(declared(), ">=")
    del floors["vllm"]  # It pins a torch of its own, so it cannot be installed beside the oldest.
    assert None not in floors.values()
    assert versions(parsed((ROOT / "constraints-oldest.txt").read_text()), "==") == floors


def test_the_tested_set_is_within_the_bounds():
    tested = versions(parsed((ROOT / "constraints.txt").read_text()), "==")
    assert [name for name, bounds in declared().items() if name in tested and tested[name] not in bounds] == []
