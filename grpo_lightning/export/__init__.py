"""Saves a trained model as a folder that transformers, PEFT and vLLM can load, and pushes that folder to the Hub."""

from typing import TYPE_CHECKING

from grpo_lightning._common.lazy import lazy_exports

if TYPE_CHECKING:
    from grpo_lightning.export import folder as folder
    from grpo_lightning.export import hub as hub

# These two load most of the package, so they are imported on first use.
__getattr__, __dir__ = lazy_exports(__name__, {"folder": [], "hub": []})
