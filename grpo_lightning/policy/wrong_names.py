"""Explains why a model's or a tokenizer's name could not be loaded, and suggests the name that was probably meant."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import constants
from huggingface_hub.errors import GatedRepoError, HFValidationError, LocalEntryNotFoundError, RepositoryNotFoundError

from grpo_lightning._common.arguments import did_you_mean
from grpo_lightning._common.near_paths import respelled

# A folder must have at least one of these files.
MODEL_FILES = ("config.json", "adapter_config.json")
TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "config.json")
LOG_IN = "run `hf auth login` or set HF_TOKEN"


@contextmanager
def explaining_wrong_name(name: str, options: Mapping[str, Any], kind: str = "model") -> Iterator[None]:
    """Reword an error from loading `name`, if the name is its cause.

    `options` are the arguments of `from_pretrained`. `kind` is what the message calls the thing being loaded.
    """
    if Path(name).is_file() and kind != "tokenizer":
        export = " To make a folder from a checkpoint, run `grpo-lightning export`." if name.endswith(".ckpt") else ""
        raise FileNotFoundError(f"{name!r} is a file, but a model is given as a folder or a hub id.{export}")
    if name.startswith((".", "/")) and not Path(name).exists():
        raise _no_folder(name, kind)
    try:
        yield
    except (OSError, ValueError) as error:
        if name and Path(name).is_dir():
            explained = _incomplete_folder(Path(name, options.get("subfolder") or ""), kind)
        else:
            explained = _hub_error(name, kind, error, bool(options.get("local_files_only")))
        if explained is None:
            raise
        raise explained from error


def _no_folder(name: str, kind: str) -> OSError:
    where = "" if Path(name).is_absolute() else f" in {Path.cwd()}"
    fix = _suggest_folder(name) or " Give the path of an existing folder, or a hub id in the form `owner/name`."
    return FileNotFoundError(f"The {kind} cannot be loaded: there is no folder {name!r}{where}.{fix}")


def _incomplete_folder(folder: Path, kind: str) -> OSError | None:
    files = TOKENIZER_FILES if kind == "tokenizer" else MODEL_FILES
    # A GGUF file has its config inside.
    if any((folder / file).is_file() for file in files) or any(folder.glob("*.gguf")):
        return None
    inside = [found.parent for depth in ("*", "*/*") for file in files for found in folder.glob(f"{depth}/{file}")]
    fix = f"Did you mean `{min(inside)}`?" if inside else "Give a folder that `save_pretrained` has written."
    return FileNotFoundError(f"The folder {str(folder)!r} does not hold the {kind}: it has no {files[0]}. {fix}")


def _hub_error(name: str, kind: str, error: BaseException, local_files_only: bool) -> OSError | None:
    cause = error.__cause__ or error  # transformers wraps each of the Hub's errors in a plain OSError.
    if isinstance(cause, HFValidationError):
        return _no_folder(name, kind)
    if isinstance(cause, GatedRepoError):
        return PermissionError(
            f"The {kind} {name!r} is gated. Request access at {constants.ENDPOINT}/{name}. Then {LOG_IN}, with a token"
            " of the account that has access."
        )
    if isinstance(cause, RepositoryNotFoundError):
        hint = _suggest_folder(name) or did_you_mean(name, _downloaded_models()) or " Check the spelling."
        return FileNotFoundError(
            f"The {kind} {name!r} is neither a folder in {Path.cwd()} nor a repository on the Hugging Face Hub.{hint}"
            f" If the repository is private, {LOG_IN}."
        )
    if isinstance(cause, LocalEntryNotFoundError):
        if constants.HF_HUB_OFFLINE:
            reason, fix = "HF_HUB_OFFLINE is set", "unset HF_HUB_OFFLINE"
        elif local_files_only:
            reason, fix = "`local_files_only` is set", "leave out `local_files_only`"
        else:
            reason, fix = f"{constants.ENDPOINT} cannot be reached", "check the network"
        return ConnectionError(
            f"The {kind} {name!r} is neither a folder in {Path.cwd()} nor in the Hugging Face cache, and it cannot be"
            f" downloaded because {reason}.{_suggest_folder(name)} To download it, {fix}."
        )
    return None


def _suggest_folder(name: str) -> str:
    """A sentence with the existing folder whose path is nearest to `name`, part by part. Empty if none is near."""
    folder = respelled(Path(name), Path.is_dir) if name else None
    return f" Did you mean the folder `{folder}`?" if folder else ""


def _downloaded_models() -> list[str]:
    folders = Path(constants.HF_HUB_CACHE).glob("models--*")
    return [folder.name.removeprefix("models--").replace("--", "/") for folder in folders]
