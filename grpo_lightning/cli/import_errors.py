"""Says why an import path in a config leads nowhere."""

import pkgutil
import sys
from importlib import import_module
from pathlib import Path

from grpo_lightning._common.arguments import did_you_mean, nearest
from grpo_lightning.cli.config_files import config_files
from grpo_lightning.cli.errors import describe, full_traceback, wants_traceback

PUBLIC_PACKAGES = tuple(f"grpo_lightning{name}" for name in ("", ".rewards", ".callbacks", ".engines", ".data"))


def why_not_importable(path: str) -> str:
    """Whole sentences, or no text if `path` can be imported."""
    module, _, name = path.rpartition(".")
    if not module:
        meant = _among_ours(name) or f" For a function in my_rewards.py, write `my_rewards.{name}`."
        return f"That must be an import path, which starts with a module.{meant}"
    try:
        import_module(path.partition(".")[0])
        owner = _import_longest(module)
    except ModuleNotFoundError as error:
        if not f"{path}.".startswith(f"{error.name}."):
            return _failed_with(error)
        return f"There is no module `{error.name}`.{_among_ours(name, path) or _among_files(str(error.name), name)}"
    except Exception as error:  # The user's module runs, and may raise anything.
        return _failed_with(error)
    if hasattr(owner, name):
        return ""
    if name == "py":
        return f"That is a file. Name a function in it, as in `{module}.my_function`."
    public = [one for one in dir(owner) if not one.startswith("_")]
    return f"`{module}` has no `{name}`.{_among_ours(name, path) or did_you_mean(name, public)}"


def _failed_with(error: Exception) -> str:
    if wants_traceback():
        print(full_traceback(error), file=sys.stderr)
    return f"Importing it failed with {describe(error)}"


def _import_longest(path: str) -> object:
    """The path may lead on from a module into a class."""
    try:
        return pkgutil.resolve_name(path)
    except AttributeError:
        return import_module(path)  # This raises the reason that `resolve_name` swallowed.


def _among_ours(name: str, path: str = "grpo") -> str:
    paths = {one: f"{package}.{one}" for package in PUBLIC_PACKAGES[::-1] for one in import_module(package).__all__}
    meant = name if name in paths else nearest(name, paths, similarity=0.8)
    return f" Did you mean `{paths[meant]}`?" if meant and path.startswith("grpo") else ""


def _among_files(module: str, name: str) -> str:
    folders = [Path.cwd(), *(file.path.parent for file in config_files(sys.argv[1:]))]
    meant = nearest(module, [file.stem for folder in folders for file in folder.glob("*.py")])
    hint = f" Did you mean `{meant}.{name}`?" if meant else ""
    return f"{hint} Put {module}.py beside the config or in the current folder, or install it."
