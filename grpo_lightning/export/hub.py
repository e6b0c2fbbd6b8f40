"""Pushes an export to the Hugging Face Hub."""

import shlex
import tempfile
import warnings
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import validate_repo_id

from grpo_lightning._common import secrets
from grpo_lightning.export import readme
from grpo_lightning.export.base import is_hub_id
from grpo_lightning.export.manifest import Manifest
from grpo_lightning.export.usage import with_hub_id

# A push deletes these files from the repository unless it replaces them. Loaders would mix old and new files.
MODEL_FILES = (
    *("model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json", "pytorch_model-*-of-*.bin"),
    *("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"),
    *("config.json", "generation_config.json"),
)
# The same goes for these files, but only if the new export brings a tokenizer.
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "merges.txt"),
    *("added_tokens.json", "special_tokens_map.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
)
LOG_IN = "run `hf auth login`, or set HF_TOKEN, with a token that has write access"


def check_options(hub_model_id: str | None, hub_private_repo: bool | None) -> None:
    """Check the two options without contacting the Hub."""
    if hub_private_repo is not None and not isinstance(hub_private_repo, bool):
        raise TypeError(f"`hub_private_repo` must be True, False or None, not {hub_private_repo!r}.")
    if hub_model_id is None and hub_private_repo is not None:
        raise ValueError(
            "`hub_private_repo` has no effect without `hub_model_id`. Set `hub_model_id` to push the model."
        )
    try:
        if hub_model_id is not None:
            validate_repo_id(hub_model_id)
    except HFValidationError:
        raise ValueError(
            f"`hub_model_id` must look like 'my-name/my-model', not {secrets.hidden(hub_model_id)!r}. Each part may"
            " have letters, digits, '-', '_' and '.', and must start and end with a letter or a digit."
        ) from None


def prepare_repository(
    hub_model_id: str, private: bool | None, adapter_base: str | None, is_adapter: bool, source_models: Sequence[str]
) -> str:
    """Create the repository if needed, and check that the user may write to it. Returns its id, with the owner."""
    if get_token() is None:
        raise PermissionError(f"Pushing to {hub_model_id} needs a Hugging Face login. To log in, {LOG_IN}.")
    api = HfApi()
    try:
        repo_id = api.create_repo(hub_model_id, private=private, exist_ok=True).repo_id
        api.auth_check(repo_id, write=True)
        is_public = private and not api.model_info(repo_id).private
    except Exception as error:  # The client raises the errors of its HTTP library too, and that library varies.
        if isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403, 404):
            raise PermissionError(
                f"Your Hugging Face token may not write to {hub_model_id} ({_reason(error)}). Check the owner's name in"
                f" `hub_model_id`. To use another token, {LOG_IN}."
            ) from error
        raise ConnectionError(
            f"{hub_model_id} could not be set up at {api.endpoint} ({_reason(error)}). Check the connection and"
            " HF_HUB_OFFLINE, or leave `hub_model_id` out and push later with `grpo-lightning export`."
        ) from error
    if is_public:
        raise ValueError(
            f"`hub_private_repo` is set, but {repo_id} exists and is public. Make it private in its settings on the"
            " Hub, or choose another `hub_model_id`."
        )
    if any(is_hub_id(name) and name.lower() == repo_id.lower() for name in (adapter_base or "", *source_models)):
        raise ValueError(
            f"{repo_id} holds a model that this run loads, and its checkpoints need that model unchanged. A push would"
            " replace it, so choose another `hub_model_id`."
        )
    if is_adapter and not is_hub_id(adapter_base or ""):
        place = f"is the local folder {adapter_base}. The pushed adapter_config.json will show that path"
        warnings.warn(
            f"Other people cannot load the adapter from {repo_id}, because its base model"
            f" {place if adapter_base else 'was built in memory'}. Set `merge` to push all weights, or train on a base"
            " model from the Hub.",
            stacklevel=1,
        )
    return repo_id


def push(folder: Path, repo_id: str, private: bool | None, card_only: bool = False) -> None:
    """Upload the export in `folder` in one commit, to a repository that `prepare_repository` has checked."""
    manifest, api = Manifest.read(folder), HfApi()
    files = [] if card_only else manifest.files
    if missing := [name for name in files if not (folder / name).is_file()]:
        raise FileNotFoundError(f"The export in {folder} has lost its {missing[0]}. Export the model again.")
    card = with_hub_id(manifest.card, repo_id)
    try:
        present = api.list_repo_files(repo_id)
        operations: list[CommitOperationAdd | CommitOperationDelete] = []
        operations += [CommitOperationDelete(name) for name in _stale(present, files)]
        operations += [CommitOperationAdd(name, folder / name) for name in files]
        if (content := _readme_to_push(api, repo_id, folder, card, readme.README in present)) is not None:
            operations.append(CommitOperationAdd(readme.README, content.encode()))
        if not operations:
            return
        message = "Update the model card" if card_only else "Upload the trained model"
        api.create_commit(repo_id, operations, commit_message=message)
    except Exception as error:
        raise ConnectionError(
            f"The push to {repo_id} failed ({_reason(error)}). The model is safe in {folder}. To try again, run:\n"
            f"{push_command(folder, repo_id, private)}"
        ) from error
    print(f"{'Updated the model card at' if card_only else 'Pushed the model to'} {api.endpoint}/{repo_id}")


def push_command(folder: Path, repo_id: str, private: bool | None) -> str:
    privacy = [] if private is None else ["--hub_private_repo", str(private).lower()]
    return shlex.join(["grpo-lightning", "export", "--dirpath", str(folder), "--hub_model_id", repo_id, *privacy])


def _stale(present: list[str], files: list[str]) -> list[str]:
    patterns = MODEL_FILES + TOKENIZER_FILES * ("tokenizer_config.json" in files) if files else ()
    return [
        name
        for name in present
        if name not in files and any(fnmatchcase(name, one) and name.count("/") == one.count("/") for one in patterns)
    ]


def _readme_to_push(api: HfApi, repo_id: str, folder: Path, card: str, repo_has_readme: bool) -> str | None:
    """The user's own card from the folder, or else the generated card. None if the card on the Hub is to stay."""
    own = readme.users_readme(folder)
    if own is not None and readme.FRONT_MATTER.match(own):
        return with_hub_id(own, repo_id)
    if own is not None:
        warnings.warn(
            f"{folder / readme.README} is not pushed, because it does not start with the YAML front matter of a model"
            " card. The generated card is pushed in its place.",
            stacklevel=1,
        )
    remote = ""
    if repo_has_readme:
        with tempfile.TemporaryDirectory() as cache:
            remote = readme.read_text(Path(api.hf_hub_download(repo_id, readme.README, cache_dir=cache)))
    remote_metadata, remote_body = readme.split(remote)
    if remote_body.strip() and not readme.is_generated(remote):
        warnings.warn(
            f"The README.md in {repo_id} was written or edited by hand, so it is kept and may describe an earlier"
            " model. To push the generated model card, delete that file on the Hub and push again.",
            stacklevel=1,
        )
        return None
    # A repository that was created on the website may have a README.md with nothing but a license. Keep that license.
    kept = {name: value for name, value in remote_metadata.items() if name not in readme.GENERATED_KEYS}
    metadata, body = readme.split(card)
    return readme.signed(readme.joined(metadata | kept, body))


def _reason(error: Exception) -> str:
    """The Hub's own message if there is one, on a single line."""
    text = getattr(error, "server_message", None) or str(error.__cause__ or error) or type(error).__name__
    return secrets.scrubbed(" ".join(text.split()))[:200].rstrip(".")
