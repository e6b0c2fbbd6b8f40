"""The private names of transformers."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from transformers import ProcessorMixin
from transformers.utils import PushToHubMixin

from grpo_lightning._compat.library import Library

transformers = Library("transformers")

# The options with which `cached_file` returns None for a file that it cannot get.
NONE_IF_MISSING: dict[str, Any] = {
    "_raise_exceptions_for_missing_entries": False,
    "_raise_exceptions_for_connection_errors": False,
}


def attention_of(config: object) -> str | None:
    return transformers.get(config, "_attn_implementation")


@contextmanager
def attention_implementation(config: Any, name: str | None) -> Iterator[None]:
    previous, config._attn_implementation = attention_of(config), name
    try:
        yield
    finally:
        config._attn_implementation = previous


def layer_class_names(model: object) -> Collection[str]:
    return transformers.get(model, "_no_split_modules") or ()


def is_stateful(model: object) -> bool:
    return getattr(model, "_is_stateful", False)


class SavedSettings(PushToHubMixin):
    """Stands in for a part of a processor that is never called. It saves the settings that it was given."""

    _auto_class = None

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings

    def to_dict(self) -> dict[str, Any]:
        return dict(self._settings)


@contextmanager
def accepting_saved_settings() -> Iterator[None]:
    """A processor that is built in this context takes `SavedSettings` for any of its parts."""
    check = transformers.get(ProcessorMixin, "check_argument_for_proper_class")

    def check_others(processor: Any, name: str, part: object) -> Any:
        return SavedSettings if isinstance(part, SavedSettings) else check(processor, name, part)

    with mock.patch.object(ProcessorMixin, "check_argument_for_proper_class", check_others):
        yield


def conversions_at_loading(model: object) -> Any:
    """How `from_pretrained` renamed and fused the weights. None for a model that it did not load."""
    return getattr(model, "_weight_conversions", None)
