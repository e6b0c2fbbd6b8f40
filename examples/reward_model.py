"""Trains a reward model with LoRA. Run `python -m examples.reward_model fit --trainer.max_steps 10`.

GRPO can then use it as `RewardModel("runs/reward_model")`.
"""

from typing import Any

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.cli import LightningCLI
from peft import LoraConfig, get_peft_model
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer, BatchEncoding

from examples.preferences import preference_loader
from grpo_lightning.callbacks import AlignedCheckpoint, HFExport, Zero3Cleanup


class PairwiseRanker(L.LightningModule):
    def __init__(self, model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", learning_rate: float = 1e-4) -> None:
        super().__init__()
        self.tokenizer = AutoTokenizer.from_pretrained(model)
        # Without `use_kernels=False`, validation on a GPU switches to Hub kernels that may have no backward pass.
        base: Any = AutoModelForSequenceClassification.from_pretrained(
            model, num_labels=1, pad_token_id=self.tokenizer.pad_token_id, dtype=torch.float32, use_kernels=False
        )
        # Newer releases of transformers have renamed this method, and warn if the old name is used.
        enable = getattr(base, "activation_checkpointing_enable", base.gradient_checkpointing_enable)
        # Each step has two forward passes. With reentrant checkpointing, DDP would fail or its ranks would diverge.
        enable({"use_reentrant": False})
        self.model = get_peft_model(base, LoraConfig(task_type="SEQ_CLS", target_modules="all-linear")).train()
        self.learning_rate = learning_rate

    def configure_callbacks(self) -> list[L.Callback]:
        return [Zero3Cleanup(), HFExport("runs/reward_model", merge=True)]

    def training_step(self, batch: list[BatchEncoding]) -> Tensor:
        chosen, rejected = (self.model(**texts, use_cache=False).logits[:, 0].float() for texts in batch)
        loss = -F.logsigmoid(chosen - rejected).mean()
        self.log("loss", loss, prog_bar=True, batch_size=len(chosen))
        return loss

    validation_step = test_step = training_step

    def train_dataloader(self) -> DataLoader:
        return preference_loader(self.tokenizer)

    val_dataloader = test_dataloader = train_dataloader

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW([weight for weight in self.parameters() if weight.requires_grad], self.learning_rate)


if __name__ == "__main__":
    saver = AlignedCheckpoint("runs/reward_model/checkpoints")
    LightningCLI(PairwiseRanker, trainer_defaults={"max_epochs": 1, "log_every_n_steps": 1, "callbacks": [saver]})
