"""One run of an agent, as token ids: its calls of the policy, its limits, and the sequences that are trained."""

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

# An agent that retries after every error would otherwise ask again until its time is up.
MOST_REFUSALS = 20
# What OpenAI's API calls such a refusal.
REFUSAL_CODE = "context_length_exceeded"


class LimitReached(Exception):
    """`policy.generate` raises this once the episode has used up its turns or its tokens.

    An agent may catch it and return a reward. If it does not, the episode counts as cut off, and not as failed.
    """

    def __init__(self, message: str = "The episode has reached a limit.") -> None:
        super().__init__(message)


@dataclass(frozen=True)
class Limits:
    """Those of one episode.

    Attributes:
        turns: Calls of the policy.
        tokens: What the policy writes in all of them.
        context: The tokens of one call's prompt and reply together.
        seconds: The agent's own time. Waiting for the policy does not count, because it depends on other episodes.
    """

    turns: int | None
    tokens: int
    context: int | None
    seconds: float = math.inf


@dataclass
class Call:
    """One call of the policy. `request` is set once it is its turn."""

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
    """Calls of which each extends the one before. `written` are the places of the policy's tokens."""

    token_ids: list[int] = field(default_factory=list)
    written: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)


class Episode:
    """The agent runs on a thread of its own and uses `ask`. The trainer's thread uses the other methods.

    Args:
        seed: Decides the tokens of every turn.
        limits: What the agent may use.
        changed: Guards all episodes of a rollout, and is notified when one of them calls or ends.

    Attributes:
        pending: The calls that have not gone to the engine yet.
        result: What the agent returned.
        error: What it raised instead.
        truncated: Whether a limit has refused the last call or cut its reply off.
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
        """If `agent` is async, it runs on the event loop that all async code shares."""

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
        with self._changed:
            if self.is_over:
                raise asyncio.CancelledError  # No `Exception`, so that it also ends an agent that retries.
            self._stop_clock()
            self.pending.append(call := Call(prompt_ids, max_tokens, tuple(stop_strings), images))
            self._changed.notify()
        return call.reply

    def take_calls(self) -> list[Call]:
        """The pending calls that are sure to fit within the limits together. The others wait, or are refused."""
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
        """One for each call that `take_calls` gave."""
        if self.is_over:
            return
        calls, self._unanswered = self._unanswered, []
        for call, completion in zip(calls, completions, strict=True):
            if not call.reply.set_running_or_notify_cancel():
                warnings.warn(
                    "An agent stopped waiting for a reply, so that reply is not trained. A reply takes as long as its"
                    " whole batch. If your client has a `timeout`, raise it.",
                    stacklevel=1,
                )
                continue
            self._record(call.prompt_ids, completion)
            self.truncated = completion.truncated and call.takes_all_room
            call.reply.set_result(completion)
        self._start_clock()

    def excuse(self, seconds: float) -> None:
        """Time in which the agent could not run does not count."""
        if self._since < math.inf:
            self._since = min(self._since + seconds, time.monotonic())

    def check_time(self) -> None:
        if self._seconds + max(0.0, time.monotonic() - self._since) > self.limits.seconds:
            self.end(TimedOut(f"The agent took longer than its `agent_timeout` of {self.limits.seconds:g} s."))

    def end(self, error: BaseException | None = None) -> None:
        """Async code is cancelled. Sync code cannot be, so it runs on until it next calls the policy."""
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
        """A call continues the longest sequence that its prompt begins with. If there is none, it starts one."""
        extended = (one for one in self.sequences if prompt_ids[: len(one.token_ids)] == one.token_ids)
        if (sequence := max(extended, key=lambda one: len(one.token_ids), default=None)) is None:
            self.sequences.append(sequence := TokenSequence())
        sequence.token_ids = prompt_ids + completion.token_ids
        sequence.written += range(len(prompt_ids), len(sequence.token_ids))
        sequence.logprobs += completion.logprobs
        self.turns, self._tokens = self.turns + 1, self._tokens + len(completion.token_ids)

    def _refuse(self, call: Call, has_turns: bool, has_tokens: bool) -> None:
        if not has_turns:
            error = LimitReached(f"The episode has had its `max_turns` of {self.limits.turns}.")
        elif not has_tokens:
            error = LimitReached(f"The episode has used its `max_completion_length` of {self.limits.tokens} tokens.")
        else:
            error = LimitReached(
                f"The prompt leaves no room for a reply within {self.limits.context} tokens, which is"
                " `max_prompt_length` and `max_completion_length` together, or else the model's context."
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
