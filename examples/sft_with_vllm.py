"""Supervised fine-tuning that validates by generating with vLLM. Run `python -m examples.sft_with_vllm fit`.

The weights are sent to vLLM once for each validation, and not during training.
"""

from typing import Any

import lightning as L
import torch
from lightning.pytorch.cli import LightningCLI
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from grpo_lightning.callbacks import VLLMWeightSync
from grpo_lightning.engines import Request, Sampling, VLLMEngine

SUMS: Any = [(f"{a}+{b}? ", str(a + b)) for a in range(2, 9) for b in range(2, 9)]


class SFT(L.LightningModule):
    def __init__(self, model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", engine: VLLMEngine | None = None) -> None:
        super().__init__()
        # Without `use_kernels=False`, validation on a GPU switches to Hub kernels that may have no backward pass.
        self.model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, use_kernels=False).train()
        self.tokenizer = AutoTokenizer.from_pretrained(model)
        self.engine = engine or VLLMEngine(max_model_len=64)

    def configure_callbacks(self) -> list[L.Callback]:
        return [VLLMWeightSync(self.engine)]

    def training_step(self, batch: list[list[str]]) -> Tensor:
        texts = [question + answer + self.tokenizer.eos_token for question, answer in zip(*batch, strict=True)]
        inputs = self.tokenizer(texts, padding=True, return_token_type_ids=False, return_tensors="pt").to(self.device)
        return self.model(**inputs, labels=inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)).loss

    def validation_step(self, batch: list[list[str]]) -> None:
        questions, answers = batch
        requests = [Request(self.tokenizer.encode(question), seeds=[0]) for question in questions]
        greedy = Sampling(top_k=1, max_completion_length=4)
        completions = self.engine.generate(requests, greedy, stop_ids=frozenset({self.tokenizer.eos_token_id}))
        texts = [self.tokenizer.decode(completion.token_ids, skip_special_tokens=True) for completion in completions]
        right = [text == answer for text, answer in zip(texts, answers, strict=True)]
        self.log("accuracy", sum(right) / len(right), prog_bar=True, batch_size=len(right), sync_dist=True)

    def train_dataloader(self) -> DataLoader:
        pairs: Any = [pair for index, pair in enumerate(SUMS) if index % 5]
        return DataLoader(pairs, batch_size=4, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(SUMS[::5], batch_size=5)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=5e-5)


if __name__ == "__main__":
    LightningCLI(SFT, trainer_defaults={"max_epochs": 2, "log_every_n_steps": 1, "enable_checkpointing": False})
