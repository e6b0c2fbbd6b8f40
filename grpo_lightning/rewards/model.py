"""A sequence classifier as a reward."""

import copy
import math
import warnings
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForSequenceClassification, PreTrainedModel, PreTrainedTokenizerBase

from grpo_lightning._common.arguments import did_you_mean, require_integer, require_number
from grpo_lightning._common.images import count_image_parts
from grpo_lightning._common.messages import Message, Prompt, is_prefill, text_in, whole_chat
from grpo_lightning._common.models import causal_lm
from grpo_lightning._common.modes import evaluating, without_cudnn_attention, without_gradients
from grpo_lightning.distributed import fsdp
from grpo_lightning.distributed.ranks import Ranks
from grpo_lightning.policy.chat_template import ChatTemplate
from grpo_lightning.policy.loading import ModelSource, context_length
from grpo_lightning.policy.tokens import lacks_bos
from grpo_lightning.rewards.reward import RewardError


class RewardModel:
    """A reward that scores each prompt and completion with one logit of a frozen sequence classifier.

    ```python
    RewardModel("distilbert/distilbert-base-uncased-finetuned-sst-2-english", label="POSITIVE", weight=0.2)
    ```

    Args:
        model: The classifier, as a Hub id, a folder or a loaded model. It may be a PEFT adapter.
        tokenizer: A tokenizer, a Hub id or a folder. It is required with a loaded model. Otherwise the default is the
            tokenizer that was saved with the model.
        label: The name or index of the label whose logit is the score. It is required if there are several labels.
        name: The reward's name in the metrics. The default is the last part of the model's id or path.
        weight: The factor by which the scores are multiplied in the total reward.
        batch_size: The number of completions that each rank scores in one forward pass.
        model_init_kwargs: Arguments for `from_pretrained`. For an adapter, `num_labels` defaults to 1.
        trust_remote_code: Whether to run Python code that comes with the model or the tokenizer.
    """

    def __init__(
        self,
        model: str | Path | PreTrainedModel | PeftModel,
        tokenizer: str | PreTrainedTokenizerBase | None = None,
        label: int | str | None = None,
        name: str | None = None,
        weight: float = 1.0,
        batch_size: int = 8,
        model_init_kwargs: dict | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        kind = AutoModelForSequenceClassification
        self._source = ModelSource(model, tokenizer, model_init_kwargs or {}, trust_remote_code, kind)
        self.name = name or self._source.name.rstrip("/").rpartition("/")[2] or "reward_model"
        self.weight = weight
        require_number(f"weight of the reward {self.name}", weight)
        require_integer("batch_size", batch_size, minimum=1)
        self._label, self._batch_size = label, batch_size
        self._has_warned = False
        self._model: Any = None

    def check(self) -> None:
        """Raise an error for a wrong label or a missing tokenizer, without loading any weights."""
        _ = self._label_index, self._tokenizer

    def check_can_read(self, chat: list[dict[str, Any]]) -> None:
        """Raise a ValueError if the classifier's chat template cannot render tool calls.

        Args:
            chat: An example chat with a tool call.
        """
        try:
            self._encode(chat, [])
        except Exception as error:
            raise ValueError(
                f"The chat template of the reward model `{self.name}` fails on tool calls: {error}. Give it a"
                " `tokenizer` whose template supports tool calls."
            ) from error

    def load(self) -> nn.Module:
        """Return the frozen classifier, and load it on the first call."""
        if self._model is None:
            self._model = self._source.load().requires_grad_(False).eval()
        return self._model

    def score(self, inputs: Mapping[str, list[Any]], ranks: Ranks) -> list[float]:
        """Return the scores of all completions. The ranks share the batches, which do not depend on their number.

        Args:
            inputs: The lists `prompts` and `completions`, with one entry per completion.
            ranks: The processes of the run.
        """
        sequences = [self._encode(*pair) for pair in zip(inputs["prompts"], inputs["completions"], strict=True)]
        # With no pad id, transformers cannot find the end of a shorter sequence.
        size = 1 if self._pad_id is None else self._batch_size
        order = sorted(range(len(sequences)), key=lambda index: len(sequences[index]))
        batches = [order[start : start + size] for start in range(0, len(order), size)]
        # A sharded model needs every rank to run the same number of batches.
        batches += [order[:1]] * (-len(batches) % ranks.size)

        scored: list[tuple[int, float]] = []
        for batch in batches[ranks.rank :: ranks.size]:
            scored += zip(batch, self._logits([sequences[index] for index in batch]), strict=True)
        by_index = dict(ranks.join(scored))
        if not all(map(math.isfinite, by_index.values())):
            raise RewardError(
                f"The reward model `{self.name}` gave a score that is not finite. Load it in a wider dtype, with"
                ' `model_init_kwargs={"dtype": "float32"}`.'
            )
        return [by_index[index] for index in range(len(sequences))]

    def _logits(self, sequences: Sequence[list[int]]) -> list[float]:
        model: Any = self.load()
        with evaluating(model), without_gradients(), without_cudnn_attention():
            rows = [torch.tensor(sequence) for sequence in sequences]
            token_ids = pad_sequence(rows, batch_first=True, padding_value=self._pad_id or 0).to(model.device)
            mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True).to(model.device)
            logits = model(input_ids=token_ids, attention_mask=mask).logits
            fsdp.reshard(model)
        return logits[:, self._label_index].float().tolist()

    def _encode(self, prompt: Prompt, completion: Any) -> list[int]:
        tokenizer = self._tokenizer
        if not isinstance(prompt, str) and count_image_parts(prompt):
            warnings.warn(f"The reward model `{self.name}` sees a prompt's text, and not its images.", stacklevel=1)
            prompt = [one | {"content": text_in(one)} if count_image_parts([one]) else one for one in prompt]
        if isinstance(prompt, str):
            text, adds_specials = prompt + completion, lacks_bos(tokenizer, prompt)
        elif tokenizer.chat_template:
            text, adds_specials = self._template.render(_alternating(whole_chat(prompt, completion))), False
        else:
            text, adds_specials = "\n\n".join(map(text_in, whole_chat(prompt, completion))), True

        token_ids = tokenizer.encode(text, add_special_tokens=adds_specials, verbose=False)
        limit = min(context_length(self._source.config) or math.inf, tokenizer.model_max_length)
        if len(token_ids) <= limit:
            return token_ids
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"The reward model `{self.name}` takes {limit} tokens at most. Longer texts are cut at the start.",
                stacklevel=2,
            )
        return tokenizer.encode(text, add_special_tokens=adds_specials, truncation=True, max_length=limit)

    @cached_property
    def _tokenizer(self) -> Any:
        tokenizer = copy.deepcopy(self._source.tokenizer)
        tokenizer.truncation_side = "left"
        return tokenizer

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._tokenizer)

    @property
    def _pad_id(self) -> int | None:
        return getattr(causal_lm(self.load()).config.get_text_config(), "pad_token_id", None)

    @cached_property
    def _label_index(self) -> int:
        labels: Any = self._source.config.id2label
        wanted = 0 if self._label is None and len(labels) == 1 else self._label
        for index, name in labels.items():
            if wanted in (index, name):
                return index
        raise ValueError(
            f"The reward model `{self.name}` needs `label` to be one of {labels}, not {self._label!r}."
            f"{did_you_mean(self._label, labels.values()) if isinstance(self._label, str) else ''}"
        )


def _alternating(chat: list[Message]) -> list[Message]:
    """Merge consecutive assistant messages. An agent can produce them, and many chat templates refuse them."""
    joined: list[Message] = []
    for message in chat:
        if joined and message["role"] == "assistant" and is_prefill(joined):
            message = message | {"content": f"{text_in(joined.pop())}\n\n{text_in(message)}"}
        joined.append(message)
    return joined
