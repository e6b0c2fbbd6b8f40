"""Generates the completions for a batch of prompts, and divides that work among the ranks."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from itertools import chain, groupby
from operator import itemgetter
from typing import Any, NamedTuple

from torch import nn

from grpo_lightning._common.images import images_of
from grpo_lightning._common.stopwatch import Stopwatch
from grpo_lightning.data.lengths import PromptEncoder
from grpo_lightning.engines import Completion, Engine, Request, Sampling
from grpo_lightning.policy.completions import CompletionReader
from grpo_lightning.policy.tokens import stop_token_ids
from grpo_lightning.rollout.agent import Agent, AgentPlayer
from grpo_lightning.rollout.agent_policy import AgentPolicy
from grpo_lightning.rollout.chat_format import ChatFormat
from grpo_lightning.rollout.endpoint import Endpoint
from grpo_lightning.rollout.episode import Episode, Limits
from grpo_lightning.rollout.failures import FailureWatch
from grpo_lightning.rollout.play import Episodes
from grpo_lightning.rollout.run import Run
from grpo_lightning.rollout.tool_agent import ToolAgent
from grpo_lightning.rollout.toolbox import Toolbox
from grpo_lightning.rollout.transcript import notes_on
from grpo_lightning.rollout.types import PromptBatch, Rollout, Row, Sample
from grpo_lightning.weight_sync.receiver import WeightReceiver


class _Setup(NamedTuple):
    """An episode that has not started, its row, and the seed that all episodes of that row share."""

    episode: Episode
    row: Row
    group_seed: int


class Generator:
    """Generates single-turn completions, or plays episodes if the module has an agent or tools.

    Attributes:
        environments: A context manager that closes the environments of all rollouts so far when it exits. Rewards can
            read the environments until then.
    """

    def __init__(self, agent: Agent, toolbox: Toolbox, stopwatch: Stopwatch) -> None:
        self._agent, self._toolbox, self._stopwatch, self._failures = agent, toolbox, stopwatch, FailureWatch()
        self._started: list[tuple[object, Callable[[], list[Sample]]]] = []
        self.environments = ExitStack()

    def start(self, prompts: PromptBatch, run: Run, model: nn.Module) -> None:
        """With `overlap`, start generating for `prompts` in the background. `generate` later waits for the result."""
        self._started.append((_identity(prompts), self._submit(prompts, run, model)))

    def reset(self) -> None:
        self._started.clear()

    def generate(self, prompts: PromptBatch, run: Run, model: nn.Module) -> Rollout:
        if self._agent or self._toolbox:
            return self._play(prompts, run, model)
        if prompts.split != "train" or not run.engine.overlap:
            return Rollout(prompts.rows, self._submit(prompts, run, model)())
        if not self._started or self._started[0][0] != _identity(prompts):
            raise ValueError(
                "With `overlap`, the engine begins on a rollout's prompts before `generate` is called, so your"
                " `generate` cannot change them or call `super().generate` twice. Switch `overlap` off, or change the"
                " prompts in the data."
            )
        return Rollout(prompts.rows, self._started.pop(0)[1]())

    def _submit(self, prompts: PromptBatch, run: Run, model: nn.Module) -> Callable[[], list[Sample]]:
        """Start one completion for each seed. Returns a function that waits for the completions of all ranks."""
        encoder, texts = run.encoder(prompts.split), [row["prompt"] for row in prompts.rows]
        pictures = list(map(images_of, prompts.rows))
        token_ids = [encoder(text, [one.size for one in own]) for text, own in zip(texts, pictures, strict=True)]
        wanted = [(group, seed) for group, seeds in enumerate(prompts.seeds) for seed in seeds]
        own = groupby((wanted[index] for index in run.ranks.share(len(wanted))), key=itemgetter(0))
        requests = [
            Request(token_ids[at], [seed for _, seed in members], images=encoder.locate(token_ids[at], pictures[at]))
            for at, members in own
        ]
        stop_ids = stop_token_ids(model, encoder.template, chat=not isinstance(texts[0], str))
        reader = CompletionReader(encoder.template, stop_ids)
        with self._timed(run.engine):
            own_completions = run.engine.submit(requests, run.sampling_for(prompts.split), stop_ids)

        def wait() -> list[Sample]:
            samples = []
            with self._timed(run.engine):
                for (group, _), one in zip(wanted, run.ranks.join(own_completions()), strict=True):
                    text = reader.read(texts[group], token_ids[group], one.token_ids)
                    samples.append(
                        Sample(texts[group], token_ids[group], text, one.token_ids, one.logprobs, one.truncated)
                    )
            return samples

        return wait

    def _play(self, prompts: PromptBatch, run: Run, model: nn.Module) -> Rollout:
        """Play this rank's episodes, and gather the samples of all ranks."""
        encoder, sampling = run.encoder(prompts.split), run.sampling_for(prompts.split)
        chat_format = ChatFormat(encoder, stop_token_ids(model, encoder.template, chat=True))
        _load_processor(encoder, prompts.rows)
        share, changed = self._share(prompts, run), threading.Condition()
        setups = _set_up_episodes(prompts, share, self._limits(encoder, sampling), changed)

        def generate(requests: list[Request], stop_strings: tuple[str, ...]) -> list[Completion]:
            with_own = replace(sampling, stop_strings=[*(sampling.stop_strings or ()), *stop_strings])
            return run.engine.generate(requests, with_own, chat_format.stop_ids)

        with closing(Endpoint()) as endpoint, self._timed(run.engine), run.engine.multi_turn():
            players: Sequence[AgentPlayer | ToolAgent]
            if self._agent:
                players = self._agent_players(setups, chat_format, endpoint, is_first_step=not run.step)
            else:
                self._toolbox.check_rows(prompts.rows)
                players = self._tool_players(setups, chat_format, sampling)
            Episodes(players, changed, self._agent.concurrency).play(generate, run.ranks)
            samples_by_rank = run.ranks.attempt(lambda: [player.sample() for player in players])
        samples = list(chain.from_iterable(samples_by_rank))
        self._failures.observe(samples, prompts.split == "train", run.ranks)
        environments = _environments(players, share, len(samples)) if self._toolbox.has_environments else []
        return Rollout(prompts.rows, samples, environments, notes=notes_on(samples))

    def _limits(self, encoder: PromptEncoder, sampling: Sampling) -> Limits:
        """Only a user's agent has a time limit for the whole episode. Tools have a time limit for each call."""
        context = encoder.limit and encoder.limit + sampling.max_completion_length
        limits = Limits(sampling.max_turns, sampling.max_completion_length, context)
        return replace(limits, seconds=self._agent.timeout) if self._agent else limits

    def _agent_players(
        self, setups: Sequence[_Setup], chat_format: ChatFormat, endpoint: Endpoint, is_first_step: bool
    ) -> list[AgentPlayer]:
        players = []
        for episode, row, group_seed in setups:
            policy = AgentPolicy(episode, row, chat_format, endpoint)
            players.append(AgentPlayer(self._agent, episode, policy, row, group_seed, is_first_step))
        return players

    def _tool_players(self, setups: Sequence[_Setup], chat_format: ChatFormat, sampling: Sampling) -> list[ToolAgent]:
        chat_format.encoder(self._toolbox.all_schemas)  # Raises an error if the chat template cannot show the tools.
        permits = threading.Semaphore(self._toolbox.limits.concurrency)
        players = [ToolAgent(*setup, self._toolbox, chat_format, sampling, permits) for setup in setups]
        self.environments.callback(self._close, players)
        return players

    def _share(self, prompts: PromptBatch, run: Run) -> range:
        """The indices of this rank's episodes.

        With environments, a rank plays the same whole groups that it will score, because rewards may read the
        environments.
        """
        size = len(prompts.seeds[0])
        if not self._toolbox.has_environments:
            return run.ranks.share(len(prompts.rows) * size)
        groups = run.ranks.share(len(prompts.rows))
        return range(groups.start * size, groups.stop * size)

    def _close(self, agents: Sequence[ToolAgent]) -> None:
        with ThreadPoolExecutor(self._toolbox.limits.concurrency) as pool:
            list(pool.map(ToolAgent.close, agents))

    @contextmanager
    def _timed(self, engine: Engine) -> Iterator[None]:
        """Time a generation. An engine may receive weights during it, and that time is counted as "push" instead."""

        def pushing() -> float:
            return engine.seconds_receiving if isinstance(engine, WeightReceiver) else 0.0

        before = pushing()
        with self._stopwatch.phase("generate"):
            yield
        self._stopwatch.reassign(pushing() - before, "generate", "push")


def _load_processor(encoder: PromptEncoder, rows: Sequence[Row]) -> None:
    """Load the image processor if a row has images, because the engine needs it before any episode starts.

    Only a stream can get this far without the processor, since a stream's images are not known in advance.
    """
    for row in rows:
        encoder.locate([], images_of(row))  # Finds nothing in an empty prompt, but loads and tries the processor.


def _set_up_episodes(prompts: PromptBatch, share: range, limits: Limits, changed: threading.Condition) -> list[_Setup]:
    """Create an episode for each completion whose index is in `share`."""
    groups = zip(prompts.rows, prompts.seeds, strict=True)
    wanted = [(row, seed, seeds[0]) for row, seeds in groups for seed in seeds]
    own = [wanted[index] for index in share]
    return [_Setup(Episode(seed, limits, changed), row, group_seed) for row, seed, group_seed in own]


def _environments(players: Sequence[AgentPlayer | ToolAgent], share: range, count: int) -> list[Any]:
    """The environment of each of the `count` samples, with None for the samples that other ranks played."""
    own = {index: getattr(player, "environment", None) for index, player in zip(share, players, strict=True)}
    return [own.get(index) for index in range(count)]


def _identity(prompts: PromptBatch) -> object:
    return repr([row["prompt"] for row in prompts.rows]), prompts.seeds
