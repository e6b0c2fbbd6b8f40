"""An agent that plays an OpenEnv environment. The user supplies the client, so OpenEnv is never imported here."""

import asyncio
import inspect
import itertools
import warnings
from collections.abc import Callable
from typing import Any

from grpo_lightning._common import secrets
from grpo_lightning._common.messages import Message
from grpo_lightning.rollout.episode import LimitReached

# OpenEnv's client raises a plain RuntimeError with this code in its text.
SERVER_IS_FULL = "CAPACITY_REACHED"
FIRST_WAIT, LONGEST_WAIT = 0.05, 1.0
# A server needs a moment to free a session that has just ended, so the first few refusals are normal.
REFUSALS_BEFORE_WARNING = 4


class OpenEnvAgent:
    """An agent that plays an OpenEnv environment. Pass it as `GRPOModule`'s `agent`.

    Each completion is one session with the environment, and each reply of the model is one step. The completion's
    reward is the sum of the session's rewards.

    ```python
    agent = OpenEnvAgent(
        make_client=lambda: GenericEnvClient("http://127.0.0.1:8000"),
        to_action=lambda text: {"guess": text},
        to_text=lambda observation: observation["hint"],
    )
    module = GRPOModule(model, rewards=[], agent=agent)
    ```

    Args:
        make_client: A sync or async function that returns a new async client each time.
        to_action: Turns the text of the model's reply into an action.
        to_text: Turns an observation into the text that the model reads as the next user message.
        reset_columns: The columns of the data to pass to the environment's `reset` by name. `reset` always gets a
            `seed` too, which is the same for all completions of a prompt.
    """

    def __init__(
        self,
        make_client: Callable[[], Any],
        to_action: Callable[[str], Any],
        to_text: Callable[[Any], str],
        reset_columns: list[str] | None = None,
    ) -> None:
        for name, function in {"make_client": make_client, "to_action": to_action, "to_text": to_text}.items():
            if not callable(function):
                raise TypeError(f"`{name}` must be a function, not an instance of {type(function).__name__}.")
        if isinstance(reset_columns, str):
            raise TypeError(f"`reset_columns` must be a list of names, such as [{reset_columns!r}].")
        self._make_client, self._to_action, self._to_text = make_client, to_action, to_text
        self._reset_columns = list(reset_columns or ())

    async def __call__(self, policy: Any, prompt: str | list[Message], seed: int, **columns: Any) -> float:
        offered = columns | {"prompt": prompt, "seed": seed}
        if missing := [name for name in self._reset_columns if name not in offered]:
            raise ValueError(f"`reset_columns` names {missing[0]!r}, but the data has only {list(offered)}.")
        client, result = await self._start({name: offered[name] for name in ("seed", *self._reset_columns)})
        try:
            chat, total = _opening(prompt, self._text_of(result)), float(result.reward or 0)
            while not result.done:
                try:
                    reply = await policy.generate(chat)
                except LimitReached:
                    break
                if reply.truncated:  # A truncated reply could be parsed as an action that the model did not mean.
                    break
                result = await client.step(self._to_action(reply.text))
                total += float(result.reward or 0)
                if not result.done:
                    chat = [*chat, reply.message, {"role": "user", "content": self._text_of(result)}]
            return total
        finally:
            await _close(client)

    async def _start(self, arguments: dict[str, Any]) -> tuple[Any, Any]:
        """Open a session, and return the client and the result of `reset`. Retries while the server is full."""
        refusals, wait = itertools.count(1), FIRST_WAIT
        while True:
            client = self._make_client()
            if inspect.isawaitable(client):
                client = await client
            try:
                return client, await client.reset(**arguments)
            except BaseException as error:
                await _close(client)
                if SERVER_IS_FULL not in str(error):
                    raise
            if next(refusals) == REFUSALS_BEFORE_WARNING:
                warnings.warn(
                    "The OpenEnv server has no free session, so episodes wait for one, and the wait counts towards"
                    " `agent_timeout`. Raise `max_concurrent_envs` in the server's `create_app`, and set"
                    " `SUPPORTS_CONCURRENT_SESSIONS = True` on the environment's class. If you cannot change the"
                    " server, lower `agent_concurrency`.",
                    stacklevel=1,
                )
            await asyncio.sleep(wait)
            wait = min(2 * wait, LONGEST_WAIT)

    def _text_of(self, result: Any) -> str:
        if not isinstance(text := self._to_text(result.observation), str):
            raise TypeError(f"`to_text` must return a string, not {text!r:.80}.")
        return text


def _opening(prompt: str | list[Message], observation: str) -> list[Message]:
    """Append the first observation to the last user message. Many templates reject two user messages in a row."""
    chat: list[Message] = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    if not observation:
        return chat
    if chat[-1]["role"] != "user":
        return [*chat, {"role": "user", "content": observation}]
    content = chat[-1]["content"]
    added = f"\n\n{observation}" if content else observation
    joined = content + added if isinstance(content, str) else [*content, {"type": "text", "text": added}]
    return [*chat[:-1], chat[-1] | {"content": joined}]


async def _close(client: Any) -> None:
    """Close the client. A failure only warns, so that it neither fails the episode nor hides an earlier error."""
    try:
        await client.close()
    except Exception as error:
        warnings.warn(secrets.scrubbed(f"An OpenEnv client's `close` failed with {error!r}."), stacklevel=1)
