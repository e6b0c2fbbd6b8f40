"""The built-in agent that implements `tools` and `environment_factory`."""

import asyncio
import copy
import inspect
import threading
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from grpo_lightning._common import secrets
from grpo_lightning._common.images import count_image_parts, images_of
from grpo_lightning._common.messages import Message, is_prefill, prefill_of, text_in, whole_chat
from grpo_lightning.engines import Sampling
from grpo_lightning.rollout.chat_format import MOST_CHARACTERS_PER_TOKEN, Call, ChatFormat
from grpo_lightning.rollout.conversation import Conversation
from grpo_lightning.rollout.episode import Episode
from grpo_lightning.rollout.toolbox import Toolbox
from grpo_lightning.rollout.transcript import sample_of
from grpo_lightning.rollout.types import Sample
from grpo_lightning.rollout.worker import TimedOut, Worker

NOT_MADE = "The call was not made: one before it took too long."


class EnvironmentFailure(RuntimeError):
    """An environment failed outside a tool call. The error cannot be passed to the model, so the run stops."""


class UserFailure(RuntimeError):
    """`answer_as_user` failed. The model's text may be the cause, so only that episode fails."""


class ToolAgent:
    """Plays one episode: the model writes a turn, and then the tools or the environment's simulated user answer.

    `seed` is passed to the environment's `reset`. Each call to a tool or an environment holds one of the `permits`,
    which enforces `tool_concurrency`.
    """

    failures: tuple[type[BaseException], ...] = UserFailure, TimedOut

    def __init__(
        self,
        episode: Episode,
        row: Mapping[str, Any],
        seed: int,
        toolbox: Toolbox,
        chat_format: ChatFormat,
        sampling: Sampling,
        permits: threading.Semaphore,
    ) -> None:
        self.episode, self._row, self._seed, self._toolbox = episode, row, seed, toolbox
        self._format, self._sampling, self._permits = chat_format, sampling, permits
        self._schemas = toolbox.schemas(row)
        self._tools = list(self._schemas.values())
        self._tool_worker, self._environment_worker = Worker(toolbox.limits.timeout), Worker(toolbox.limits.timeout)
        self._prompt: list[Message] = row["prompt"]
        self._messages: list[Message] = []
        self._outcomes: list[str] = []
        self._tokens_left = sampling.max_completion_length
        self._environment_hangs = False
        self.environment: Any = None

    def play(self) -> Any:
        """Play the episode, and return the result of the environment's `get_reward`, if it has that method."""
        self._converse(self._opening_ids(self._own("reset", self._reset) if self._toolbox.has_environments else None))
        self._environment_hangs = self._environment_worker.has_left_work_running
        is_scored = hasattr(self.environment, "get_reward") and not self._environment_hangs
        return self._own("get_reward", self.environment.get_reward) if is_scored else None

    def sample(self) -> Sample:
        sample = sample_of(self.episode, self._prompt, self._messages)
        reward, hangs = self.episode.result, self._environment_hangs
        return replace(sample, calls=self._outcomes, environment_reward=reward, environment_hangs=hangs)

    def close(self) -> None:
        """Close the environment and the threads. The rollout is already complete, so a failure only warns."""
        try:
            if self._toolbox.has_environments:
                self._environment_worker.run(lambda: getattr(self.environment, "close", lambda: None)())
        except Exception as error:
            warnings.warn(_failure_of("close", error), stacklevel=1)
        self._tool_worker.close()
        self._environment_worker.close()

    def _converse(self, token_ids: list[int] | None) -> None:
        assert token_ids is not None
        images, answered = self._format.encoder().locate(token_ids, images_of(self._row)), 0
        while token_ids is not None:
            turn = self.episode.ask(token_ids, self._tokens_left, images=images).result()
            prefill = "" if self._messages else prefill_of(self._prompt)
            message, calls = self._format.read(token_ids, turn.token_ids, self._tools, prefill)
            self._messages.append(message)
            self._tokens_left -= len(turn.token_ids)
            token_ids = token_ids + turn.token_ids
            if turn.truncated:
                token_ids = self._cut_off()
            elif calls and answered != self._sampling.max_tool_calling_iterations:
                token_ids, answered = self._with_results(token_ids, self._make(calls)), answered + 1
            elif not calls and hasattr(self.environment, "answer_as_user"):
                token_ids = self._with_user_message(token_ids)
                images = self._format.encoder().locate(token_ids, images_of(self._row)) if token_ids else ()
            else:
                token_ids = None

    # Starting an episode.

    def _reset(self) -> Any:
        self.environment = self._toolbox.new_environment(self._row)
        return self._toolbox.reset(self.environment, copy.deepcopy(self._row), self._seed)

    def _opening_ids(self, observation: object) -> list[int]:
        encoder, sizes = self._format.encoder(self._tools), [image.size for image in images_of(self._row)]
        if observation is not None:
            if not isinstance(observation, str):
                raise EnvironmentFailure(f"An environment's `reset` must return text or None, not {observation!r:.80}.")
            if len(observation) > (most := MOST_CHARACTERS_PER_TOKEN * (encoder.limit or len(observation))):
                observation = observation[-most:]  # Saves tokenizing. The rest still exceeds the limit checked below.
            last, self._prompt, observation = -1 - is_prefill(self._prompt), list(self._prompt), _encodable(observation)
            self._prompt[last] = self._prompt[last] | {"content": _followed_by(self._prompt[last], observation)}
        try:
            if observation and encoder.template.control_token_in(observation):
                token_ids = encoder.checked(encoder.template.sanitized_ids(self._prompt, [observation]))
                token_ids = encoder.expanded(token_ids, sizes)
            else:
                token_ids = encoder.whole(self._prompt, sizes)
        except ValueError as error:
            raise EnvironmentFailure(f"The text that `reset` returned cannot be encoded: {error}.") from error
        excess = max(0, len(token_ids) - (encoder.limit or len(token_ids)))
        if excess and sizes:
            raise EnvironmentFailure(
                f"A prompt with images has {len(token_ids)} tokens, and {encoder.why}. With tools, such a prompt is"
                ' never truncated. Raise the limit, shorten the text from `reset`, or set `long_prompts="drop"`.'
            )
        if excess and encoder.long_prompts != "truncate":
            raise EnvironmentFailure(
                f"With the text that `reset` returned, a prompt has {len(token_ids)} tokens, and {encoder.why}. Make"
                ' `reset` return a shorter text, or set `long_prompts="truncate"`.'
            )
        if excess:
            warnings.warn(
                "Some prompts are too long and lose their start, where the chat template describes the tools. Shorten"
                " the prompts, or raise `max_prompt_length`.",
                stacklevel=1,
            )
        return [token_ids[0], *token_ids[excess + 1 :]]

    # Tools.

    def _make(self, calls: list[Call]) -> list[Message]:
        """Run the calls in order, because one call may affect the next. A failure becomes that call's result."""
        results, has_timed_out = [], False
        for call in calls:
            # After a timeout the remaining calls are skipped. Otherwise each of them could take the whole timeout too.
            outcome, text = ("timeout", NOT_MADE) if has_timed_out else self._outcome_of(call)
            self._outcomes.append(outcome)
            has_timed_out = outcome == "timeout"
            name = call.name if call.name in self._schemas else "unknown"  # Templates may render the name unescaped.
            content = text if outcome == "answered" else _as_error(secrets.scrubbed(text))
            results.append({"role": "tool", "name": name, "content": _encodable(content)})
        return results

    def _outcome_of(self, call: Call) -> tuple[str, str]:
        if call.fault is None and call.name not in self._schemas:
            return "unknown", f"There is no tool {call.name!r}. There are: {', '.join(self._schemas)}."
        if fault := call.fault or self._fault_in_arguments(call):
            return "malformed", fault
        function = self._toolbox.function(call.name, self.environment)
        worker = self._tool_worker if self._toolbox.is_plain_tool(call.name) else self._environment_worker
        try:
            return "answered", str(self._run(worker, partial(function, **copy.deepcopy(call.arguments))))
        except TimedOut as error:
            return "timeout", f"The call was given up: {error}."
        except Exception as error:
            return "raised", f"{type(error).__name__}: {error}"

    def _fault_in_arguments(self, call: Call) -> str | None:
        described = self._schemas[call.name]["function"]["parameters"]["properties"]
        if strays := call.arguments.keys() - described.keys():
            return f"`{call.name}` has no argument {min(strays)!r}."
        try:
            inspect.signature(self._toolbox.function(call.name, self.environment)).bind(**call.arguments)
        except TypeError as error:
            return f"`{call.name}` cannot be called like this: {error}."
        return None

    def _with_results(self, token_ids: list[int], results: list[Message]) -> list[int] | None:
        if self._is_far_too_long(results):
            return self._cut_off()
        encode = partial(self._format.answer_ids, schemas=self._tools, after=token_ids[-1])
        try:
            observation = encode(results)
        except ValueError as error:  # Some tokenizers produce a control token even from plain text.
            warnings.warn(
                f"A tool's result cannot be encoded, so the model gets an error instead: {error}.", stacklevel=1
            )
            results = [result | {"content": _as_error("The answers hold a control token.")} for result in results]
            self._outcomes[-len(results) :] = ["raised"] * len(results)
            observation = encode(results)
        return self._go_on(token_ids, token_ids + observation, results)

    # An environment that answers as a user.

    def _with_user_message(self, token_ids: list[int]) -> list[int] | None:
        *earlier, reply = self._messages
        try:
            text = self._run(self._environment_worker, partial(self.environment.answer_as_user, reply["content"]))
        except Exception as error:
            kind = TimedOut if isinstance(error, TimedOut) else UserFailure
            raise kind(_failure_of("answer_as_user", error)) from error
        if text is None:
            return None
        if not isinstance(text, str):
            raise EnvironmentFailure(f"An environment's `answer_as_user` must return text or None, not {text!r:.80}.")
        if self._is_far_too_long(said := [{"role": "user", "content": _encodable(text)}]):
            return self._cut_off()
        conversation = Conversation(self._format, self._row)
        conversation.remember(whole_chat(self._prompt, earlier), self._tools, reply, token_ids)
        try:
            next_ids = conversation.encode(whole_chat(self._prompt, self._messages + said), self._tools)
        except Exception as error:  # A chat template can fail in any way.
            raise UserFailure(f"The text that `answer_as_user` returned cannot be encoded: {error}.") from error
        return self._go_on(token_ids, next_ids, said)

    # Shared by tools and the simulated user.

    def _is_far_too_long(self, messages: list[Message]) -> bool:
        if sum(len(message["content"]) for message in messages) <= MOST_CHARACTERS_PER_TOKEN * self._tokens_left:
            return False
        warnings.warn(
            "A tool or an environment returned too much text, so the completion is truncated. The text had over"
            f" {MOST_CHARACTERS_PER_TOKEN} characters for each token that was left. Return less text, or raise"
            " `max_completion_length`.",
            stacklevel=1,
        )
        return True

    def _go_on(self, token_ids: list[int], next_ids: list[int], messages: list[Message]) -> list[int] | None:
        """Add `messages` and return the next prompt, or return None to truncate the episode without them.

        The episode is truncated if it has no turn or token left, or if a timed-out environment call is still running.
        """
        self._tokens_left -= max(0, len(next_ids) - len(token_ids))
        has_no_turn = self.episode.turns == self._sampling.max_turns
        if self._tokens_left <= 0 or has_no_turn or self._environment_worker.has_left_work_running:
            return self._cut_off()
        self._messages += messages
        return next_ids

    def _cut_off(self) -> list[int] | None:
        self.episode.truncated = True
        return None

    def _own(self, name: str, work: Callable[[], Any]) -> Any:
        """Run one of the environment's methods that is not a tool. An error in it stops the run."""
        try:
            return self._run(self._environment_worker, work)
        except Exception as error:
            raise EnvironmentFailure(_failure_of(name, error)) from error

    def _run(self, worker: Worker, work: Callable[[], Any]) -> Any:
        with self._permits:
            if self.episode.is_over:  # Another episode has stopped the run.
                raise asyncio.CancelledError
            return worker.run(work)


def _failure_of(method: str, error: Exception) -> str:
    fix = " If it needs more time, increase `tool_timeout`." if isinstance(error, TimedOut) else ""
    return f"An environment's `{method}` failed with {error!r}.{fix}"


def _followed_by(message: Message, text: str) -> Any:
    if count_image_parts([message]):
        return [*message["content"], {"type": "text", "text": text}]
    return text_in(message) + text


def _as_error(text: str) -> str:
    return str({"error": text})


def _encodable(text: str) -> str:
    """Escape lone surrogates, which no tokenizer accepts. They can occur in file names, for example."""
    return text.encode(errors="backslashreplace").decode()
