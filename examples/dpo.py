"""DPO with ReferencePolicy. Run `python -m examples.dpo fit --trainer.max_steps 10`."""

from typing import Any

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.cli import LightningCLI
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, BatchEncoding

from examples.preferences import preference_loader
from grpo_lightning.callbacks import HFExport, ReferencePolicy, Zero3Cleanup


class DPO(L.LightningModule):
    def __init__(
        self,
        model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
        lora: bool = True,
        beta: float = 0.1,
        learning_rate: float = 1e-4,
    ) -> None:
        super().__init__()
        # Without `use_kernels=False`, validation on a GPU switches to Hub kernels that may have no backward pass.
        base: Any = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, use_kernels=False)
        self.model = (
            get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")) if lora else base
        )
        self.tokenizer = AutoTokenizer.from_pretrained(model)
        self.beta, self.learning_rate = beta, learning_rate
        self.reference = ReferencePolicy()

    def configure_callbacks(self) -> list[L.Callback]:
        return [self.reference, Zero3Cleanup(), HFExport("runs/dpo")]

    def training_step(self, batch: list[BatchEncoding]) -> Tensor:
        margin = _margin(self.model, batch)
        with self.reference.use() as reference:
            reference_margin = _margin(reference, batch)
        loss = -F.logsigmoid(self.beta * (margin - reference_margin)).mean()
        self.log("loss", loss, prog_bar=True, batch_size=len(margin))
        return loss

    validation_step = test_step = training_step

    def train_dataloader(self) -> DataLoader:
        return preference_loader(self.tokenizer)

    val_dataloader = test_dataloader = train_dataloader

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW([weight for weight in self.parameters() if weight.requires_grad], self.learning_rate)


def _margin(model: nn.Module, batch: list[BatchEncoding]) -> Tensor:
    """The log-prob of each chosen text minus that of its rejected text. Their shared prompt cancels out."""

    def logprob(texts: BatchEncoding) -> Tensor:
        logits = model(**texts, use_cache=False).logits[:, :-1].float()
        surprise = F.cross_entropy(logits.mT, texts["input_ids"][:, 1:], reduction="none")
        return -(surprise * texts["attention_mask"][:, 1:]).sum(-1)

    chosen, rejected = batch
    return logprob(chosen) - logprob(rejected)


if __name__ == "__main__":
    LightningCLI(DPO, trainer_defaults={"max_epochs": 1, "log_every_n_steps": 1})
