"""Callbacks for any LightningModule that holds a Hugging Face model."""

from grpo_lightning.callbacks.hf_export import HFExport
from grpo_lightning.callbacks.reference_policy import ReferencePolicy

__all__ = ["HFExport", "ReferencePolicy"]
