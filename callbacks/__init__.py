"""Callbacks for any LightningModule that holds a Hugging Face model."""

from typing import TYPE_CHECKING

from grpo_lightning._common.lazy import lazy_exports

if TYPE_CHECKING:
    from grpo_lightning.callbacks.aligned_checkpoint import AlignedCheckpoint
    from grpo_lightning.callbacks.completion_logger import CompletionLogger
    from grpo_lightning.callbacks.hf_export import HFExport
    from grpo_lightning.callbacks.reference_policy import ReferencePolicy
    from grpo_lightning.callbacks.vllm_weight_sync import VLLMWeightSync
    from grpo_lightning.callbacks.zero3_cleanup import Zero3Cleanup
else:
    __getattr__, __dir__ = lazy_exports(
        __name__,
        {
            "aligned_checkpoint": ["AlignedCheckpoint"],
            "completion_logger": ["CompletionLogger"],
            "hf_export": ["HFExport"],
            "reference_policy": ["ReferencePolicy"],
            "vllm_weight_sync": ["VLLMWeightSync"],
            "zero3_cleanup": ["Zero3Cleanup"],
        },
    )

__all__ = ["AlignedCheckpoint", "CompletionLogger", "HFExport", "ReferencePolicy", "VLLMWeightSync", "Zero3Cleanup"]
