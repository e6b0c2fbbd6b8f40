"""The private names of transformers."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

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


def conversions_at_loading(model: object) -> Any:
    """How `from_pretrained` renamed and fused the weights. None for a model that it did not load."""
    return getattr(model, "_weight_conversions", None)
