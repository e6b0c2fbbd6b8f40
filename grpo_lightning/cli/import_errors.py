"""Explains why an import path in a config cannot be imported."""

import pkgutil
import sys
from collections.abc import Iterable
from importlib import import_module
from pathlib import Path

from grpo_lightning._common.arguments import did_you_mean, nearest
from grpo_lightning.cli.config_files import config_files
from grpo_lightning.cli.errors import describe, full_traceback, wants_traceback
from grpo_lightning.training.schedules import BUILDERS

OUR_PACKAGES = tuple(f"grpo_lightning{name}" for name in ("", ".rewards", ".callbacks", ".engines", ".data"))
# The options that take a class, and the packages in which the usual classes are.
CLASSES = {
    "model.engine": ["grpo_lightning.engines"],
    "model.optimizer": ["torch.optim"],
    "model.lr_scheduler": ["torch.optim.lr_scheduler"],
    "trainer.logger": ["lightning.pytorch.loggers"],
    "trainer.callbacks": ["grpo_lightning.callbacks", "lightning.pytorch.callbacks"],
}


def why_not_importable(path: str, key: str) -> str:
    """Explain why `path`, the value of the option `key`, cannot be imported. The result is empty if it can be."""
    if not all(part.isidentifier() for part in path.split(".")):
        return _not_an_import_path(path, key)
    module, _, name = path.rpartition(".")
    if not module:
        return _without_a_module(name, key.replace(".init_args", ""))
    try:
        import_module(path.partition(".")[0])
        owner = _import_longest(module)
    except ModuleNotFoundError as error:
        if not f"{path}.".startswith(f"{error.name}."):
            return _failed_with(error)
        return f"There is no module `{error.name}`.{_among_ours(path) or _among_files(str(error.name), name)}"
    except Exception as error:  # The user's module runs, and may raise anything.
        return _failed_with(error)
    if hasattr(owner, name):
        return ""
    if name == "py":
        return f"That is a file. Name a function in it, as in `{module}.my_function`."
    public = [one for one in dir(owner) if not one.startswith("_")]
    return f"`{module}` has no `{name}`.{_among_ours(path) or did_you_mean(name, public)}"


def _not_an_import_path(text: str, key: str) -> str:
    file, colon, name = text.partition(":")
    if "://" in text:
        return "Give an address as an argument of a class, as in `{class_path: ..., init_args: {...}}`."
    if colon or file.endswith(".py"):
        example = f"{Path(file).name.removesuffix('.py')}.{name or 'my_function'}"
        return f"Write it as `{example}`, with the module's file beside the config or in the current folder."
    if key.endswith("rewards"):
        model = f"{{class_path: grpo_lightning.RewardModel, init_args: {{model: {text}}}}}"
        return f"Give a function as `my_module.my_function`, without `-` or `/`. Give a reward model as `{model}`."
    return "Give an import path, such as `my_module.MyClass`."


def _without_a_module(name: str, key: str) -> str:
    if key == "model.lr_scheduler" and name in BUILDERS:
        return f"Give a schedule's name as `model.lr_scheduler_type: {name}`."
    if key in CLASSES:
        spelled = f"{name}Engine" if key == "model.engine" else name
        example = _nearest_export(spelled, CLASSES[key], similarity=0.6) or "my_module.MyClass"
        return f"Give a class, as in `{{class_path: {example}, init_args: {{...}}}}`."
    meant = _nearest_export(name, OUR_PACKAGES, similarity=0.8)
    hint = f"Did you mean `{meant}`?" if meant else f"If it is in my_code.py, write `my_code.{name}`."
    return f"Give the full import path, starting with the module. {hint}"


def _failed_with(error: Exception) -> str:
    if wants_traceback():
        print(full_traceback(error), file=sys.stderr)
    return f"Importing it failed with {describe(error)}"


def _import_longest(path: str) -> object:
    """Import a module, or a class inside a module."""
    try:
        return pkgutil.resolve_name(path)
    except AttributeError:
        return import_module(path)  # This raises the reason that `resolve_name` swallowed.


def _nearest_export(name: str, packages: Iterable[str], similarity: float) -> str | None:
    paths = {one: f"{package}.{one}" for package in list(packages)[::-1] for one in import_module(package).__all__}
    return paths.get(name if name in paths else nearest(name, paths, similarity))


def _among_ours(path: str) -> str:
    meant = path.startswith("grpo") and _nearest_export(path.rpartition(".")[2], OUR_PACKAGES, similarity=0.8)
    return f" Did you mean `{meant}`?" if meant else ""


def _among_files(module: str, name: str) -> str:
    folders = [Path.cwd(), *(file.path.parent for file in config_files(sys.argv[1:]))]
    meant = nearest(module, [file.stem for folder in folders for file in folder.glob("*.py")])
    hint = f" Did you mean `{meant}.{name}`?" if meant else ""
    return f"{hint} Put {module}.py beside the config or in the current folder, or install it."
