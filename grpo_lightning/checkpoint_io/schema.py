"""The format of GRPOModule's part of a checkpoint, and the migrations from earlier formats.

These keys are written to disk, so they never follow a rename in the code. To change one, add a function to
`MIGRATIONS`, which raises the format's version.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypedDict

from torch import Tensor

KEY = "grpo_lightning"


class SavedSample(TypedDict):
    """`token_ids` follow the prompt numbered `group`.

    `given` are the places of those that the model did not write, and `sequence_starts` of those that follow nothing.
    """

    group: int
    token_ids: list[int]
    sampler_logprobs: list[float]
    truncated: bool
    given: list[int]
    sequence_starts: list[int]
    calls: list[str] | None
    recorded: dict[str, Tensor]
    prompt_text: str
    text: str


class SavedRollout(TypedDict):
    """`rows` have only the columns that are plain data. The others are read again, from `indices` in the data."""

    prompts: list[list[int]]
    rows: list[dict[str, Any]]
    indices: list[int] | None
    samples: list[SavedSample]
    scores: dict[str, Tensor]
    weights: dict[str, float]
    notes: dict[str, dict[str, list[Any]]]
    advantages: Tensor
    is_new: bool
    replaced: int


class SavedTally(TypedDict):
    num_tokens: int
    groups_replaced: int
    adaptive_entropy: dict[str, Any]


class TextSettings(TypedDict):
    """What an export needs to behave as in training.

    Attributes:
        chat_template: None if it was the tokenizer's own.
        long_rope: Whether every sequence had LongRoPE's long frequencies.
    """

    chat_template: str | None
    stop_token_ids: list[int]
    long_rope: bool


class Saved(TypedDict):
    """Only plain data and tensors, so that reading a checkpoint runs no code.

    Attributes:
        kind: How the weights are sharded.
        model: What changes the model's answers without changing the shape of any saved weight.
        model_class: The name of the transformers class, on which the weights' names depend.
        trains_tower: The `train_vision_tower` that the model was loaded with. None if it was left as it came.
        base_fingerprint: A sum over the base under an adapter, whose weights are not saved.
        frozen: The saved weights that are not trained.
        fixed_arguments: Those of GRPOModule that a subclass's constructor gave it, and so takes from nobody.
        optimizer_settings: What the optimizer and the scheduler were configured with.
        optimizer_order: The names of the parameters, as an unsharded optimizer numbers them.
        plateau_readings: The metrics that a plateau scheduler was about to get.
        settings: Everything else that an exact continuation depends on.
        data_fingerprint: A checksum of the training prompts.
        held_out_rule: How `val_fraction` chose its rows: see data/held_out.py.
        rollout: The rollout, if the next step trains on it again.
    """

    format_version: int
    kind: str
    model: dict[str, Any]
    model_class: str | None
    trains_tower: bool | None
    text: TextSettings | None
    base_fingerprint: int | None
    frozen: list[str]
    fixed_arguments: list[str]
    optimizer_settings: dict[str, Any] | None
    optimizer_order: list[str] | None
    plateau_readings: dict[str, float]
    settings: dict[str, Any]
    data_fingerprint: int | None
    held_out_rule: int
    rollout: SavedRollout | None
    tally: SavedTally


def _from_format_1(saved: dict[str, Any]) -> dict[str, Any]:
    """It had nothing of subclasses, the data's rows, the model's class or its template."""
    if rollout := saved["rollout"]:
        rollout = rollout | {"rows": [{} for _ in rollout["prompts"]], "indices": None}
    added: dict[str, Any] = dict.fromkeys(("model_class", "text", "optimizer_order", "data_fingerprint"))
    added |= {"plateau_readings": {}, "fixed_arguments": [], "held_out_rule": 1, "trains_tower": None}
    return added | saved | {"rollout": rollout}


def _from_format_2(saved: dict[str, Any]) -> dict[str, Any]:
    """Each of its samples was one sequence."""
    if rollout := saved["rollout"]:
        rollout = rollout | {"samples": [sample | {"sequence_starts": []} for sample in rollout["samples"]]}
    return saved | {"rollout": rollout}


# Each turns one format into the next, starting from format 1.
MIGRATIONS: list[Callable[[Any], Any]] = [_from_format_1, _from_format_2]
FORMAT_VERSION = 1 + len(MIGRATIONS)


def read(checkpoint: Mapping[str, Any]) -> Saved:
    """GRPOModule's part of `checkpoint`, in today's format."""
    if KEY not in checkpoint:
        raise ValueError("GRPOModule did not write this checkpoint. To start from other weights, pass them as `model`.")
    saved = checkpoint[KEY]
    if (version := saved["format_version"]) > FORMAT_VERSION:
        raise ValueError(
            f"The checkpoint has format {version}, and this release reads up to {FORMAT_VERSION}. Upgrade"
            " grpo-lightning."
        )
    for migrate in MIGRATIONS[version - 1 :]:
        saved = migrate(saved)
    return saved


def is_plain(value: object) -> bool:
    """Whether a checkpoint can hold it."""
    if isinstance(value, list | tuple | dict):
        members = [*value, *value.values()] if isinstance(value, dict) else value
        return type(value) in (list, tuple, dict) and all(map(is_plain, members))
    return value is None or type(value) in (bool, int, float, str)
