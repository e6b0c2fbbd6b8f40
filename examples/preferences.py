"""Preference pairs for dpo.py and reward_model.py. The right answer to a sum is preferred to a wrong answer."""

from typing import Any

from torch.utils.data import DataLoader
from transformers import BatchEncoding


def preference_loader(tokenizer: Any, batch_size: int = 4) -> DataLoader:
    """Batches of (chosen, rejected), each tokenized and padded on the right."""
    pairs: Any = [(f"{a}+{b}? {a + b}", f"{a}+{b}? {a + b + 1 + a % 3}") for a in range(2, 9) for b in range(2, 9)]

    def encode(batch: list[tuple[str, str]]) -> list[BatchEncoding]:
        options = {"padding": True, "padding_side": "right", "return_token_type_ids": False, "return_tensors": "pt"}
        return [tokenizer(list(texts), **options) for texts in zip(*batch, strict=True)]

    return DataLoader(pairs, batch_size, collate_fn=encode)
