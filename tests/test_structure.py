"""How the source is laid out. `make lint` checks the direction of its imports."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector

import grpo_lightning
from grpo_lightning import callbacks
from grpo_lightning._compat.library import IncompatibleVersionError, Library
from grpo_lightning.checkpoint_io import slurm
from tests.runs import trainer

ROOT = Path(__file__).parents[1]
TREES = {
    path: ast.parse(path.read_text())
    for name in ("grpo_lightning", "callbacks")
    for path in (ROOT / name).rglob("*.py")
}
NAMED_TUPLE_METHODS = {"_replace", "_asdict"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def test_only_compat_uses_another_librarys_private_names():
    nodes = [(path, node) for path, tree in TREES.items() if "_compat" not in path.parts for node in ast.walk(tree)]
    ours, used = set(NAMED_TUPLE_METHODS), set()
    for path, node in nodes:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            ours.add(node.name)
            if is_private(node.name) and "override" in map(ast.unparse, node.decorator_list):
                used.add((path.name, f"override of {node.name}"))
        elif isinstance(node, ast.Attribute):
            is_own = isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"
            ours.update([node.attr] * is_own)
            used.update([(path.name, node.attr)] * is_private(node.attr))
        elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
            ours.add(node.target.id)
        elif isinstance(node, ast.ImportFrom) and not node.module.startswith("grpo_lightning"):
            parts = [*node.module.split("."), *(alias.name for alias in node.names)]
            used.update((path.name, f"import of {part}") for part in parts if is_private(part))
    assert sorted(use for use in used if use[1] not in ours) == []


def test_a_missing_private_name_is_an_error_about_versions(monkeypatch):
    monkeypatch.delattr(_CheckpointConnector, "hpc_save_path")
    with pytest.raises(IncompatibleVersionError, match=r"hpc_save_path`, which the installed lightning 2\."):
        slurm.link_for_resume(trainer(), "last.ckpt")


@pytest.mark.parametrize(
    "use",
    [
        lambda torch: torch.set(object, _gone=1),
        lambda torch: torch.load("torch.nn._gone"),
        lambda torch: torch.overriding(own="_gone")(type("Own", (), {})),
    ],
)
def test_so_is_one_that_would_be_set_imported_or_overridden(use):
    with pytest.raises(IncompatibleVersionError, match="_gone`, which the installed torch"):
        use(Library("torch"))


def test_importing_one_callback_loads_few_of_our_modules():
    script = f"""
import sys
for name in {callbacks.__all__}:
    exec(f"from grpo_lightning.callbacks import {{name}}")
    ours = [module for module in sys.modules if module.startswith("grpo_lightning")]
    print(len(ours))
    for module in ours:
        del sys.modules[module]
"""
    counts = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert len(counts) == 6
    assert max(map(int, counts)) <= 30


@pytest.mark.parametrize("package", [grpo_lightning, callbacks])
def test_a_lazy_package_lists_and_has_its_names(package):
    assert set(package.__all__) <= set(dir(package))
    assert [getattr(package, name).__name__ for name in package.__all__] == package.__all__
    assert not hasattr(package, "GRPOTrainer")
