"""One rollout of several turns: the model writes, the tools answer, and the tokens only ever grow."""

import copy
import inspect
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from grpo_lightning._common import secrets
from grpo_lightning._common.images import count_image_parts, images_of
from grpo_lightning._common.messages import Message, is_prefill, prefill_of, text_in
from grpo_lightning._common.seeds import Stream, derive_seed
from grpo_lightning.data.lengths import PromptEncoder
from grpo_lightning.engines import Completion, Request, Sampling
from grpo_lightning.rollout.chat_format import Call, ChatFormat
from grpo_lightning.rollout.toolbox import Toolbox
from grpo_lightning.rollout.types import Sample
from grpo_lightning.rollout.worker import TimedOut, Worker

# Each `start_` method returns what waits for it, so that episodes can be waited for side by side, on other threads.
Wait = Callable[[], None]
# A text with more characters than this for each token that is left cannot fit, and is not even tokenized.
MOST_CHARACTERS_PER_TOKEN = 32


class EnvironmentFailure(RuntimeError):
    """An environment failed in a method that the model did not call, so there is nobody to tell."""


class Episode:
    """`calls` are those of the last turn that are still to be made. `group_seed` is for `reset`."""

    def __init__(
        self,
        row: Mapping[str, Any],
        seed: int,
        group_seed: int,
        toolbox: Toolbox,
        encoder: PromptEncoder,
        chat: ChatFormat,
        sampling: Sampling,
    ) -> None:
        self._row, self._seed, self._toolbox, self._chat, self._sampling = row, seed, toolbox, chat, sampling
        self._group_seed = group_seed
        self._schemas = toolbox.schemas(row)
        self._encoder = encoder.with_tools(list(self._schemas.values()))
        self._tool_worker, self._environment_worker = Worker(toolbox.limits.timeout), Worker(toolbox.limits.timeout)
        self._messages: list[Message] = []
        self._results: list[Message] = []
        self._outcomes: list[str] = []
        self._turns = 0
        self._observation: object = None
        self.environment: Any = None
        self.calls: list[Call] = []
        self.is_running = True

    def start_reset(self) -> Wait:
        def reset() -> Any:
            self.environment = self._toolbox.new_environment(self._row)
            return self._toolbox.reset(self.environment, copy.deepcopy(self._row), self._group_seed)

        observation = self._start_own("reset", reset) if self._toolbox.has_environments else lambda: None
        return lambda: setattr(self, "_observation", observation())

    def begin(self) -> None:
        prompt, observation = self._row["prompt"], self._observation
        if observation is not None:
            if not isinstance(observation, str):
                raise EnvironmentFailure(f"An environment's `reset` must return text or None, not {observation!r:.80}.")
            if len(observation) > (most := MOST_CHARACTERS_PER_TOKEN * (self._encoder.limit or len(observation))):
                observation = observation[-most:]  # What is left is still too long, and is refused or cut as such.
            last, prompt, observation = -1 - is_prefill(prompt), list(prompt), _encodable(observation)
            prompt[last] = prompt[last] | {"content": _followed_by(prompt[last], observation)}
        self.sample = Sample(prompt, self._encode(prompt, observation), self._messages, [], [], calls=self._outcomes)
        self._images = self._encoder.locate(self.sample.prompt_ids, images_of(self._row))

    def request(self) -> Request:
        seed = derive_seed(self._seed, Stream.TURNS, self._turns) if self._turns else self._seed
        return Request(self.sample.prompt_ids + self.sample.token_ids, [seed], self._tokens_left, self._images)

    def take_turn(self, turn: Completion) -> None:
        prefill = "" if self._turns else prefill_of(self.sample.prompt)
        message, calls = self._chat.read(self.request().prompt, turn.token_ids, list(self._schemas.values()), prefill)
        self._messages.append(message)
        self.sample.token_ids += turn.token_ids
        self.sample.sampler_logprobs += turn.logprobs
        self.sample.truncated = turn.truncated
        self.is_running = (
            bool(calls) and not turn.truncated and self._turns != self._sampling.max_tool_calling_iterations
        )
        self.calls, self._turns = calls if self.is_running else [], self._turns + 1

    def start_call(self) -> Wait:
        """The next of `calls`. Whatever goes wrong with it is the model's to hear of."""
        call = self.calls.pop(0)
        if call.fault is None and call.name not in self._schemas:
            text = f"There is no tool {call.name!r}. There are: {', '.join(self._schemas)}."
            return partial(self._answer, call, "unknown", text)
        if fault := call.fault or self._fault_in_arguments(call):
            return partial(self._answer, call, "malformed", fault)
        function = self._toolbox.function(call.name, self.environment)
        worker = self._tool_worker if self._toolbox.is_plain_tool(call.name) else self._environment_worker
        result = worker.start(partial(function, **copy.deepcopy(call.arguments)))

        def wait() -> None:
            try:
                self._answer(call, "answered", str(result()))
            except TimedOut as error:
                self._answer(call, "timeout", f"The call was given up: {error}.")
                while self.calls:  # Or every rank might wait that long for each.
                    self._answer(self.calls.pop(0), "timeout", "The call was not made: one before it took too long.")
            except Exception as error:
                self._answer(call, "raised", f"{type(error).__name__}: {error}")

        return wait

    def pass_results_on(self) -> None:
        """The episode ends without them if they leave no room to reply, or its environment is still in a call."""
        results, self._results, token_ids = self._results, [], self.sample.token_ids
        if sum(len(result["content"]) for result in results) > MOST_CHARACTERS_PER_TOKEN * self._tokens_left:
            warnings.warn(
                f"A tool's answer had over {MOST_CHARACTERS_PER_TOKEN} characters for each token that was left, so its"
                " completion is cut off. Have the tool return less, or raise `max_completion_length`.",
                stacklevel=1,
            )
            self.is_running, self.sample.truncated = False, True
            return
        encode = partial(self._chat.answer_ids, schemas=list(self._schemas.values()), after=token_ids[-1])
        try:
            observation = encode(results)
        except ValueError as error:  # Some tokenizers make a control token even from plain text.
            warnings.warn(f"The model gets an error in place of a tool's answer: {error}.", stacklevel=1)
            results = [result | {"content": _as_error("The answers hold a control token.")} for result in results]
            self._outcomes[-len(results) :] = ["raised"] * len(results)
            observation = encode(results)
        if len(observation) >= self._tokens_left or self._environment_worker.has_left_work_running:
            self.is_running, self.sample.truncated = False, True
            return
        self._messages += results
        self.sample.observations += range(len(token_ids), len(token_ids) + len(observation))
        token_ids += observation

    def start_scoring(self) -> Wait:
        self.sample.environment_hangs = self._environment_worker.has_left_work_running
        if not hasattr(self.environment, "get_reward") or self.sample.environment_hangs:
            return lambda: None
        reward = self._start_own("get_reward", self.environment.get_reward)
        return lambda: setattr(self.sample, "environment_reward", reward())

    def start_closing(self) -> Wait:
        """The rollout is whole by now, so a failure need not stop the run."""

        def close() -> Any:
            return self.environment.close() if hasattr(self.environment, "close") else None

        closed = self._start_own("close", close) if self._toolbox.has_environments else lambda: None
        self._tool_worker.close()
        self._environment_worker.close()

        def wait() -> None:
            try:
                closed()
            except EnvironmentFailure as failure:
                warnings.warn(str(failure), stacklevel=1)

        return wait

    @property
    def _tokens_left(self) -> int:
        return self._sampling.max_completion_length - len(self.sample.token_ids)

    def _encode(self, prompt: list[Message], observation: str | None) -> list[int]:
        encoder, sizes = self._encoder, [image.size for image in images_of(self._row)]
        try:
            if observation and encoder.template.control_token_in(observation):
                token_ids = encoder.expanded(
                    encoder.checked(encoder.template.sanitized_ids(prompt, [observation])), sizes
                )
            else:
                token_ids = encoder.whole(prompt, sizes)
        except ValueError as error:
            raise EnvironmentFailure(f"The model cannot be given what `reset` returned: {error}.") from error
        excess = max(0, len(token_ids) - (encoder.limit or len(token_ids)))
        if excess and sizes:
            raise EnvironmentFailure(
                f"A prompt with images has {len(token_ids)} tokens, and {encoder.why}. With tools, such a prompt is"
                ' never truncated. Raise the limit, have `reset` return less, or set `long_prompts="drop"`.'
            )
        if excess and encoder.long_prompts != "truncate":
            raise EnvironmentFailure(
                f"With what `reset` returned, a prompt has {len(token_ids)} tokens, and {encoder.why}. Have it return"
                ' less, or set `long_prompts="truncate"`.'
            )
        if excess:
            warnings.warn("Some prompts lose their start, where a chat template describes the tools.", stacklevel=1)
        return [token_ids[0], *token_ids[excess + 1 :]]  # A group's prompts must share at least one token.

    def _answer(self, call: Call, outcome: str, text: str) -> None:
        self._outcomes.append(outcome)
        name = call.name if call.name in self._schemas else "unknown"  # The template may write it out.
        content = text if outcome == "answered" else _as_error(secrets.scrubbed(text))
        self._results.append({"role": "tool", "name": name, "content": _encodable(content)})

    def _fault_in_arguments(self, call: Call) -> str | None:
        described = self._schemas[call.name]["function"]["parameters"]["properties"]
        if strays := call.arguments.keys() - described.keys():
            return f"`{call.name}` has no argument {min(strays)!r}."
        try:
            inspect.signature(self._toolbox.function(call.name, self.environment)).bind(**call.arguments)
        except TypeError as error:
            return f"`{call.name}` cannot be called like this: {error}."
        return None

    def _start_own(self, name: str, work: Callable[[], Any]) -> Callable[[], Any]:
        result = self._environment_worker.start(work)

        def wait() -> Any:
            try:
                return result()
            except Exception as error:
                fix = " Raise `tool_timeout`." if isinstance(error, TimedOut) else ""
                raise EnvironmentFailure(f"An environment's `{name}` failed with {error!r}.{fix}") from error

        return wait


def _followed_by(message: Message, text: str) -> Any:
    if count_image_parts([message]):
        return [*message["content"], {"type": "text", "text": text}]
    return text_in(message) + text


def _as_error(text: str) -> str:
    return str({"error": text})


def _encodable(text: str) -> str:
    """A file's name, say, can hold half of a surrogate pair, which no tokenizer takes."""
    return text.encode(errors="backslashreplace").decode()
