"""A teacher that runs beside the policy."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning.pytorch.utilities import rank_zero_warn
from peft import PeftModel
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from grpo_lightning._common.models import causal_lm
from grpo_lightning._common.modes import without_gradients
from grpo_lightning.distributed import fsdp
from grpo_lightning.policy.loading import ModelSource, context_length
from grpo_lightning.policy.policy import Policy
from grpo_lightning.policy.types import Group
from grpo_lightning.teachers.checks import check_context, check_same_tokens

# Stands in for the tokenizer of a built model, which `ModelSource` insists on.
NO_TOKENIZER = object()


class Teacher:
    """A frozen language model that is placed and sharded as the policy is, and that no checkpoint holds.

    Args:
        model: A hub id, a folder or a built model. Any of them may be an adapter.
        tokenizer: A tokenizer, hub id or folder, to compare with the policy's. By default the model's own.
        model_init_kwargs: Passed to `from_pretrained`. `{"dtype": "bfloat16"}` halves its memory.
        trust_remote_code: Run Python code that comes with the model or tokenizer.
        fast_path: As in `GRPOModule`.
    """

    def __init__(
        self,
        model: str | Path | PreTrainedModel | PeftModel,
        tokenizer: str | PreTrainedTokenizerBase | None = None,
        model_init_kwargs: dict | None = None,
        trust_remote_code: bool = False,
        fast_path: bool = True,
    ) -> None:
        own: Any = tokenizer
        if own is None and isinstance(model, nn.Module):
            own = getattr(causal_lm(model), "name_or_path", None) or NO_TOKENIZER
        self._source = ModelSource(model, own, model_init_kwargs or {}, trust_remote_code)
        self._has_tokenizer, self._fast_path = own is not NO_TOKENIZER, fast_path
        self._policy: Policy | None = None

    @property
    def name(self) -> str:
        return self._source.location

    @property
    def config(self) -> Any:
        return self._source.config

    def check(self, student: ModelSource, longest_sequence: int, temperature: float) -> None:
        """Refuse, before any weights are loaded, a teacher that could not read the policy's tokens."""
        own, others = (set(one.built.parameters() if one.built else ()) for one in (self._source, student))
        if own & others:
            raise ValueError("The teacher shares weights with the policy, and would freeze them. Give it a copy.")
        check_context(context_length(self.config), longest_sequence)
        if self._has_tokenizer:
            tokens = {number: token for token, number in self._source.tokenizer.get_vocab().items()}
            check_same_tokens({number: token for token, number in student.tokenizer.get_vocab().items()}, tokens)
            return
        if self._source.vocabulary_size < len(student.tokenizer):
            raise ValueError(
                f"The teacher has {self._source.vocabulary_size} tokens, and the policy's tokenizer has"
                f" {len(student.tokenizer)}. Use a teacher with the same tokenizer."
            )
        rank_zero_warn(
            "The teacher was built in memory, so its tokenizer cannot be compared with the policy's. To have that"
            " checked, pass `teacher=Teacher(model, tokenizer)`."
        )

    def load(self) -> nn.Module:
        if self._policy is None:
            self._policy = Policy(self._source.load().requires_grad_(False).eval(), fast_path=self._fast_path)
        return self._policy.model

    def logprobs(self, groups: Sequence[Group], temperature: float) -> Tensor:
        """Of each token that the policy wrote. Every rank of a sharded teacher must ask equally often."""
        assert self._policy is not None
        with without_gradients():
            logprobs = self._policy.logprobs(within(groups, self._source.vocabulary_size), temperature).logprobs
        fsdp.reshard(self._policy.model)
        return logprobs


def within(groups: Sequence[Group], size: int) -> list[Group]:
    """Models pad their vocabularies differently. An id of padding that the teacher lacks becomes its last one."""

    def known(token_ids: list[int]) -> list[int]:
        return token_ids if max(token_ids) < size else [min(token, size - 1) for token in token_ids]

    return [replace(one, prompt=known(one.prompt), completions=list(map(known, one.completions))) for one in groups]
