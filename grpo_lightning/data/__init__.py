"""Reads the prompts, and decides which prompts each step trains on."""

from grpo_lightning.data.datamodule import PromptDataModule
from grpo_lightning.data.sources import HubDataset
from grpo_lightning.data.tasks import GSM8K, Addition, CountDots

__all__ = ["GSM8K", "Addition", "CountDots", "HubDataset", "PromptDataModule"]
