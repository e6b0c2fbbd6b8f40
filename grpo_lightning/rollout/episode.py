"""One run of an agent, in token ids: its calls to the policy, its limits, and the sequences to train on."""

import asyncio
import inspect
import math
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from grpo_lightning._common.seeds import Stream, derive_seed
from grpo_lightning.engines import Completion, Request
from grpo_lightning.policy.types import PromptImage
from grpo_lightning.rewards.background import run_in_background, start_daemon
from grpo_lightning.rollout.worker import TimedOut, survived

# The episode ends after this many refused calls. An agent that retries every error would otherwise loop until timeout.
MOST_REFUSALS = 20
# The error code that OpenAI's API uses for a call that exceeds a token limit.
REFUSAL_CODE = "context_length_exceeded"


class LimitReached(Exception):
    """Raised by `AgentPolicy.generate` when the episode has no turns or tokens left.

    An agent can catch this error and still return a reward. If the agent does not catch the error, the episode counts
    as truncated and not as failed.

    ```python
    try:
        reply = await policy.generate(chat)
    except LimitReached:
        return points_so_far
    ```

    Args:
        message: Says which limit was reached.
    """

    def __init__(self, message: str = "The episode has reached a limit.") -> None:
        super().__init__(message)


@dataclass(frozen=True)
class Limits:
    """The limits of one episode.

    Attributes:
        turns: The maximum number of calls to the policy.
        tokens: The maximum number of tokens that the policy writes, over all calls.
        context: The maximum number of tokens in one call's prompt and reply together.
        seconds: How long the agent may run. Waiting for the policy does not count, because that time depends on the
            other episodes.
    """

    turns: int | None
    tokens: int
    context: int | None
    seconds: float = math.inf


@dataclass
class Call:
    """One call to the policy.

    Attributes:
        request: The request for the engine. It is set when the call joins a batch.
        takes_all_room: Whether the reply is capped by the episode's limits, and not by a lower `max_tokens`.
    """

    prompt_ids: list[int]
    max_tokens: int | None
    stop_strings: tuple[str, ...]
    images: Sequence[PromptImage]
    made_at: float = field(default_factory=time.monotonic)
    reply: Future[Completion] = field(default_factory=Future)
    request: Any = None
    takes_all_room: bool = False


@dataclass
class TokenSequence:
    """A chain of calls in which each call extends the previous one. `written` indexes the policy's tokens."""

    token_ids: list[int] = field(default_factory=list)
    written: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)


class Episode:
    """The state of one run of an agent.

    The agent runs on its own thread, and calls only `ask`. The trainer's thread calls the other methods.

    Args:
        seed: The seed from which each turn's sampling seed is derived.
        limits: The turns, tokens and time that the agent may use.
        changed: The lock that all episodes of a rollout share. It is notified when an episode calls the policy or ends.

    Attributes:
        pending: The calls that have not been sent to the engine yet.
        result: The value that the agent returned.
        error: The error that ended the episode, if there was one.
        truncated: Whether one of the episode's limits refused the last call or cut its reply off.
    """

    def __init__(self, seed: int, limits: Limits, changed: threading.Condition) -> None:
        self._seed, self.limits, self._changed = seed, limits, changed
        self.pending: list[Call] = []
        self._unanswered: list[Call] = []
        self.sequences: list[TokenSequence] = []
        self.turns = self._tokens = self._refusals = 0
        self.result: Any = None
        self.error: BaseException | None = None
        self.is_over = self.truncated = False
        self._seconds, self._since = 0.0, math.inf
        self._task: Future[Any] | None = None

    @property
    def is_async(self) -> bool:
        return self._task is not None

    def start(self, agent: Callable[[], Any]) -> None:
        """Run `agent` on a new thread. An async agent then moves to the event loop that all async code shares."""

        def run() -> None:
            try:
                result = agent()
                if inspect.isawaitable(result):
                    with self._changed:
                        task = self._task = run_in_background(survived(result))
                        if self.is_over:
                            task.cancel()
                    result = task.result()
            except BaseException as error:
                self._finish(None, error)
            else:
                self._finish(result, None)

        self._since = time.monotonic()
        start_daemon(run, "agent")

    def ask(
        self,
        prompt_ids: list[int],
        max_tokens: int | None = None,
        stop_strings: Sequence[str] = (),
        images: Sequence[PromptImage] = (),
    ) -> Future[Completion]:
        """Queue a call to the policy, and return its future completion."""
        with self._changed:
            if self.is_over:
                raise asyncio.CancelledError  # `except Exception` does not catch this, so a retrying agent ends too.
            self._stop_clock()
            self.pending.append(call := Call(prompt_ids, max_tokens, tuple(stop_strings), images))
            self._changed.notify()
        return call.reply

    def take_calls(self) -> list[Call]:
        """Take the pending calls that are certain to fit within the limits together.

        A call that can never fit gets `LimitReached`. A call that might still fit waits for the next batch.
        """
        limits, left = self.limits, self.limits.tokens - self._tokens
        while self.pending:
            call, turn = self.pending[0], self.turns + len(self._unanswered)
            room = min(left, limits.context - len(call.prompt_ids)) if limits.context else left
            limit = min(call.max_tokens or room, room)
            is_refused = turn == limits.turns or room <= 0
            if self._unanswered and (is_refused or limit > left - sum(one.request.limit for one in self._unanswered)):
                break
            del self.pending[0]
            if is_refused and call.reply.set_running_or_notify_cancel():
                self._refuse(call, has_turns=turn != limits.turns, has_tokens=left > 0)
            if call.reply.done():
                continue
            seed = derive_seed(self._seed, Stream.TURNS, turn) if turn else self._seed
            call.request, call.takes_all_room = Request(call.prompt_ids, [seed], limit, call.images), limit == room
            self._unanswered.append(call)
        self._start_clock()
        return list(self._unanswered)

    def answer(self, completions: Sequence[Completion]) -> None:
        """Deliver one completion to each call that `take_calls` returned."""
        if self.is_over:
            return
        calls, self._unanswered = self._unanswered, []
        for call, completion in zip(calls, completions, strict=True):
            if not call.reply.set_running_or_notify_cancel():
                warnings.warn(
                    "An agent stopped waiting for a reply, so that reply is not trained on. A reply takes as long as"
                    " the whole batch that it is generated in. If the agent's client has a `timeout`, increase it.",
                    stacklevel=1,
                )
                continue
            self._record(call.prompt_ids, completion)
            self.truncated = completion.truncated and call.takes_all_room
            call.reply.set_result(completion)
        self._start_clock()

    def excuse(self, seconds: float) -> None:
        """Do not count `seconds` towards the agent's timeout, because the agent could not run during that time."""
        if self._since < math.inf:
            self._since = min(self._since + seconds, time.monotonic())

    def check_time(self) -> None:
        if self._seconds + max(0.0, time.monotonic() - self._since) > self.limits.seconds:
            self.end(TimedOut(f"The agent took longer than its `agent_timeout` of {self.limits.seconds:g} s."))

    def end(self, error: BaseException | None = None) -> None:
        """End the episode. An async agent is cancelled. A sync agent keeps running until it next calls the policy."""
        with self._changed:
            if self.is_over:
                return
            self.is_over, self.error = True, error
            for call in [*self.pending, *self._unanswered]:
                call.reply.cancel()
            self.pending, self._unanswered = [], []
            if self._task is not None:
                self._task.cancel()
            self._changed.notify()

    def _finish(self, result: Any, error: BaseException | None) -> None:
        with self._changed:
            self.check_time()  # The trainer's thread may have been generating when the time ran out.
            if not self.is_over:
                self.result = result
                self.end(error)

    def _record(self, prompt_ids: list[int], completion: Completion) -> None:
        """Add a call to the longest sequence that its prompt begins with, or else to a new sequence."""
        extended = (one for one in self.sequences if prompt_ids[: len(one.token_ids)] == one.token_ids)
        if (sequence := max(extended, key=lambda one: len(one.token_ids), default=None)) is None:
            self.sequences.append(sequence := TokenSequence())
        sequence.token_ids = prompt_ids + completion.token_ids
        sequence.written += range(len(prompt_ids), len(sequence.token_ids))
        sequence.logprobs += completion.logprobs
        self.turns, self._tokens = self.turns + 1, self._tokens + len(completion.token_ids)

    def _refuse(self, call: Call, has_turns: bool, has_tokens: bool) -> None:
        if not has_turns:
            error = LimitReached(f"The episode has reached its `max_turns` of {self.limits.turns}.")
        elif not has_tokens:
            error = LimitReached(f"The episode has used its `max_completion_length` of {self.limits.tokens} tokens.")
        else:
            error = LimitReached(
                f"The prompt leaves no room for a reply within the limit of {self.limits.context} tokens. That limit is"
                " `max_prompt_length` plus `max_completion_length`, or else the model's context length."
            )
        self.truncated, self._refusals = True, self._refusals + 1
        call.reply.set_exception(error)
        if self._refusals >= MOST_REFUSALS:
            self.end(error)

    def _stop_clock(self) -> None:
        self._seconds, self._since = self._seconds + max(0.0, time.monotonic() - self._since), math.inf

    def _start_clock(self) -> None:
        if not self.pending and not self._unanswered:
            self._since = min(self._since, time.monotonic())
