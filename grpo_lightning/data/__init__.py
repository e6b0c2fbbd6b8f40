"""Reading prompts, and deciding which of them each step trains on."""

from grpo_lightning.data.datamodule import PromptDataModule
from grpo_lightning.data.tasks import GSM8K, Addition

__all__ = ["GSM8K", "Addition", "PromptDataModule"]
