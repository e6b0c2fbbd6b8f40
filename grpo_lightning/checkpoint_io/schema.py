"""The format of GRPOModule's part of a checkpoint, and the migrations from earlier formats.

These keys are written to disk, so do not rename them along with the code. To change a key, add a function to
`MIGRATIONS`. Doing so increases the format's version.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypedDict

from torch import Tensor

KEY = "grpo_lightning"


class SavedSample(TypedDict):
    """One completion of a saved rollout.

    Attributes:
        group: The index of its prompt.
        token_ids: The tokens that follow the prompt.
        given: The positions of the tokens that the model did not write, such as a tool's output.
        sequence_starts: The positions at which a new sequence starts, without the earlier tokens as context.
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
    """A rollout that later steps reuse.

    `rows` hold only the columns that are plain data. On resume, the other columns are read from the data set again, at
    `indices`.
    """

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
    """The settings that an exported model needs in order to behave as it did in training.

    Attributes:
        chat_template: The template used in training, or None if it was the tokenizer's own.
        long_rope: Whether every sequence used LongRoPE's long-context frequencies.
    """

    chat_template: str | None
    stop_token_ids: list[int]
    long_rope: bool


class Saved(TypedDict):
    """GRPOModule's part of a checkpoint. It holds only plain data and tensors, so loading it runs no code.

    Attributes:
        kind: How the weights are sharded.
        model: Settings that change the model's output but not the shape of any saved weight, such as `lora_alpha`.
        model_class: The name of the transformers class. The names of the weights depend on it.
        trains_tower: The `train_vision_tower` that the model was loaded with. None if the tower was left unchanged.
        base_fingerprint: A checksum of an adapter's base weights, which are not saved.
        frozen: The names of the saved weights that are not trained.
        fixed_arguments: The arguments of GRPOModule that a subclass's constructor sets itself and does not accept.
        optimizer_settings: What the optimizer and the scheduler were configured with.
        optimizer_order: The names of the parameters, in the order in which an unsharded optimizer numbers them.
        plateau_readings: The metric values that a plateau scheduler had not yet received at the time of the save.
        settings: All other settings that an exact resume depends on.
        data_fingerprint: A checksum of the training prompts.
        held_out_rule: How `val_fraction` chose its rows: see data/held_out.py.
        rollout: The current rollout, if the next step trains on it again.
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
    """Format 1 did not record a subclass's arguments, the data's rows, the model's class or the chat template."""
    if rollout := saved["rollout"]:
        rollout = rollout | {"rows": [{} for _ in rollout["prompts"]], "indices": None}
    added: dict[str, Any] = dict.fromkeys(("model_class", "text", "optimizer_order", "data_fingerprint"))
    added |= {"plateau_readings": {}, "fixed_arguments": [], "held_out_rule": 1, "trains_tower": None}
    return added | saved | {"rollout": rollout}


def _from_format_2(saved: dict[str, Any]) -> dict[str, Any]:
    """In format 2, every sample was a single sequence."""
    if rollout := saved["rollout"]:
        rollout = rollout | {"samples": [sample | {"sequence_starts": []} for sample in rollout["samples"]]}
    return saved | {"rollout": rollout}


# Each function converts one format into the next, starting from format 1.
MIGRATIONS: list[Callable[[Any], Any]] = [_from_format_1, _from_format_2]
FORMAT_VERSION = 1 + len(MIGRATIONS)


def read(checkpoint: Mapping[str, Any]) -> Saved:
    """GRPOModule's part of `checkpoint`, converted to the current format."""
    if KEY not in checkpoint:
        raise ValueError(
            "GRPOModule did not write this checkpoint. To start from its weights, save them as a Hugging Face model"
            " and pass that as `model`."
        )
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
    """Whether `value` is plain data, which a checkpoint can hold."""
    if isinstance(value, list | tuple | dict):
        members = [*value, *value.values()] if isinstance(value, dict) else value
        return type(value) in (list, tuple, dict) and all(map(is_plain, members))
    return value is None or type(value) in (bool, int, float, str)
