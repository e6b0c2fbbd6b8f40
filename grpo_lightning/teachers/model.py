"""A teacher that runs in the training process."""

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

# A placeholder for a built teacher that has no tokenizer, because `ModelSource` requires one.
NO_TOKENIZER = object()


class Teacher:
    """A teacher for distillation that runs in the training process. Pass it as `GRPOModule`'s `teacher`.

    The teacher is frozen, is placed and sharded in the same way as the policy, and is never saved in a checkpoint. It
    must have the same tokenizer as the policy.

    ```python
    teacher = Teacher("HuggingFaceTB/SmolLM2-360M-Instruct", model_init_kwargs={"dtype": "bfloat16"})
    module = GRPOModule(model, rewards=[], teacher=teacher, objective=Objective(distillation_coef=1.0))
    ```

    Args:
        model: A Hub id, a folder or a loaded model. It may be an adapter.
        tokenizer: The teacher's tokenizer, or its Hub id or folder. It is used only for the comparison with the
            policy's tokenizer. The default is the model's own tokenizer.
        model_init_kwargs: Arguments for `from_pretrained`. `{"dtype": "bfloat16"}` halves the teacher's memory.
        trust_remote_code: Whether to run Python code that comes with the model or tokenizer.
        fast_path: Whether to compute a prompt only once for all of its completions, if a check shows that the model
            allows it.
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
        """The teacher's Hub id or absolute folder. It is empty for a model that was never saved."""
        return self._source.location

    @property
    def config(self) -> Any:
        """The teacher's transformers config."""
        return self._source.config

    def check(self, student: ModelSource, longest_sequence: int, temperature: float) -> None:
        """Raise an error if the teacher cannot read the policy's tokens. `GRPOModule` calls this before loading."""
        own, others = (set(one.built.parameters() if one.built else ()) for one in (self._source, student))
        if own & others:
            raise ValueError(
                "The teacher shares weights with the policy, so freezing the teacher would freeze the policy too. Pass"
                " a separate copy of the model as `teacher`."
            )
        check_context(context_length(self.config), longest_sequence)
        if self._has_tokenizer:
            tokens = {number: token for token, number in self._source.tokenizer.get_vocab().items()}
            check_same_tokens({number: token for token, number in student.tokenizer.get_vocab().items()}, tokens)
            return
        if self._source.vocabulary_size < len(student.tokenizer):
            raise ValueError(
                f"The teacher has {self._source.vocabulary_size} tokens, but the policy's tokenizer has"
                f" {len(student.tokenizer)}. Use a teacher with the same tokenizer."
            )
        rank_zero_warn(
            "The teacher was built in memory, so its tokenizer cannot be compared with the policy's tokenizer. To"
            " enable that check, pass `teacher=Teacher(model, tokenizer)`."
        )

    def load(self) -> nn.Module:
        """Load and freeze the model on the first call, and return it. `GRPOModule` calls this."""
        if self._policy is None:
            self._policy = Policy(self._source.load().requires_grad_(False).eval(), fast_path=self._fast_path)
        return self._policy.model

    def logprobs(self, groups: Sequence[Group], temperature: float) -> Tensor:
        """The teacher's log-prob of each token that the policy wrote.

        If the teacher is sharded, every rank must call this the same number of times.
        """
        assert self._policy is not None
        with without_gradients():
            logprobs = self._policy.logprobs(within(groups, self._source.vocabulary_size), temperature).logprobs
        fsdp.reshard(self._policy.model)
        return logprobs


def within(groups: Sequence[Group], size: int) -> list[Group]:
    """Replace each token id of `size` or more with `size - 1`.

    Models pad their vocabularies to different sizes, so the policy can sample a padding id that the teacher lacks.
    """

    def known(token_ids: list[int]) -> list[int]:
        return token_ids if max(token_ids) < size else [min(token, size - 1) for token in token_ids]

    return [replace(one, prompt=known(one.prompt), completions=list(map(known, one.completions))) for one in groups]
