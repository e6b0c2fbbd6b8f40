"""A teacher that runs on an unmodified vLLM server."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from grpo_lightning._common.arguments import require_number
from grpo_lightning._common.lazy import jsonargparse
from grpo_lightning.engines.server.client import TEXT_ROUTE, Client, ServerUnavailable
from grpo_lightning.policy.loading import ModelSource
from grpo_lightning.policy.types import Group
from grpo_lightning.teachers.checks import check_context, check_same_tokens
from grpo_lightning.teachers.model import within

log = logging.getLogger(__name__)

ATTEMPTS = 3
# To compare the tokenizers, the server decodes this many token ids in each request.
TOKENS_PER_REQUEST = 1024


class VLLMTeacher:
    """A teacher for distillation that runs on a vLLM server. Pass it as `GRPOModule`'s `teacher`.

    Use it for a teacher that is too large to run next to the policy. Start the server with `vllm serve MODEL`. The
    teacher must have the same tokenizer as the policy, and the sampling temperature must be 1.

    ```python
    teacher = VLLMTeacher("http://teacher:8000", timeout=600)
    module = GRPOModule(model, rewards=[], teacher=teacher, objective=Objective(distillation_coef=1.0))
    ```

    Args:
        url: The server's address.
        model: The teacher's name on the server. It is needed only if the server has several models.
        api_key: The server's API key. The default is the environment variable VLLM_API_KEY. The key is never logged or
            saved.
        timeout: The seconds to wait for the server to come up, at the start and after a failure.
        request_timeout: The seconds that the log-probs of one micro-batch may take.
    """

    def __init__(
        self,
        url: str,
        model: str | None = None,
        api_key: "jsonargparse.typing.SecretStr | None" = None,
        timeout: float = 240.0,
        request_timeout: float = 300.0,
    ) -> None:
        require_number("timeout", timeout, minimum=0)
        require_number("request_timeout", request_timeout, above=0)
        self._client = Client.of(url, api_key, request_timeout)
        self._model, self._timeout, self._size = model, timeout, 0

    @property
    def name(self) -> str:
        """The teacher's name on the server, or the server's URL while that name is unknown."""
        return self._model or self._client.url

    def check(self, student: ModelSource, longest_sequence: int, temperature: float) -> None:
        """Wait for the server, and raise an error if it cannot read the policy's tokens. `GRPOModule` calls this."""
        if temperature != 1:
            raise ValueError(
                "A vLLM server gives a prompt's log-probs at a temperature of 1 only. Set `Sampling(temperature=1)`, or"
                " pass the teacher as a Hub id or a folder, so that it runs in the training process."
            )
        self._client.wait_until_up(self._timeout)
        served = {card["id"]: card for card in self._client.get("/v1/models")["data"]}
        if (name := next(iter(served)) if self._model is None and len(served) == 1 else self._model) not in served:
            raise ValueError(
                f"Set the teacher's `model` to one of the models that {self._client.url} serves: {[*served]}."
            )
        self._model, self._size = name, max(student.tokenizer.get_vocab().values()) + 1
        check_context(served[name].get("max_model_len"), longest_sequence + 1)  # Each request generates 1 token.
        self._compare(student.tokenizer, sorted(student.tokenizer.get_vocab().values()), TOKENS_PER_REQUEST)

    def logprobs(self, groups: Sequence[Group], temperature: float) -> Tensor:
        """The teacher's log-prob of each token that the policy wrote."""
        members = [(group, at) for group in within(groups, self._size) for at in range(len(group.completions))]
        options = {"model": self._model, "max_tokens": 1, "prompt_logprobs": 0}
        bodies = [options | {"prompt": group.prompt + group.completions[at]} for group, at in members]
        values = []
        for (group, at), answer in zip(members, self._post_all(TEXT_ROUTE, bodies), strict=True):
            own = answer["choices"][0]["prompt_logprobs"][len(group.prompt) :]
            values += [own[place][str(group.completions[at][place])]["logprob"] for place in group.written_places(at)]
        return torch.tensor(values, dtype=torch.float32)

    def _compare(self, tokenizer: Any, token_ids: list[int], step: int) -> None:
        """Compare the tokenizers by the text that they decode ids to, because a server does not expose its vocabulary.

        Ids are decoded `step` at a time. A chunk that differs is compared again id by id, to name the token.
        """
        parts = [token_ids[start : start + step] for start in range(0, len(token_ids), step)]
        answers = self._post_all("/detokenize", [{"model": self._model, "tokens": part} for part in parts])
        for part, answer in zip(parts, answers, strict=True):
            if (own := tokenizer.decode(part)) != answer["prompt"]:
                if step == 1:
                    check_same_tokens({part[0]: own}, {part[0]: answer["prompt"]})
                self._compare(tokenizer, part, 1)

    def _post_all(self, route: str, bodies: list[dict[str, Any]]) -> list[Any]:
        for _ in range(ATTEMPTS - 1):
            try:
                return self._client.post_all(route, bodies)
            except ServerUnavailable as error:
                log.warning("%s The request will be retried when the teacher's server is back.", error)
                self._client.wait_until_up(self._timeout)
        return self._client.post_all(route, bodies)
