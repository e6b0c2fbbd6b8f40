"""From prompts to completions, with the work shared among the ranks."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from itertools import groupby
from operator import itemgetter

from torch import nn

from grpo_lightning._common.images import images_of
from grpo_lightning._common.stopwatch import Stopwatch
from grpo_lightning.engines import Completion, Engine, Request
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
from grpo_lightning.rollout.types import PromptBatch, Rollout, Sample
from grpo_lightning.weight_sync.receiver import WeightReceiver


class Generator:
    """Generates in one turn, or in episodes if there is an agent or there are tools.

    Attributes:
        environments: Leaving this context closes those of the rollouts so far. Until then, rewards may read them.
    """

    def __init__(self, agent: Agent, toolbox: Toolbox, stopwatch: Stopwatch) -> None:
        self._agent, self._toolbox, self._stopwatch, self._failures = agent, toolbox, stopwatch, FailureWatch()
        self._started: list[tuple[object, Callable[[], list[Sample]]]] = []
        self.environments = ExitStack()

    def start(self, prompts: PromptBatch, run: Run, model: nn.Module) -> None:
        """Let an engine that overlaps begin on `prompts`. `generate` will wait for their completions."""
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
                " `generate` cannot change them or ask twice. Switch `overlap` off, or change the prompts in the data."
            )
        return Rollout(prompts.rows, self._started.pop(0)[1]())

    def _submit(self, prompts: PromptBatch, run: Run, model: nn.Module) -> Callable[[], list[Sample]]:
        """Start a completion for each seed, and return what waits for those of all ranks."""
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
        encoder, sampling = run.encoder(prompts.split), run.sampling_for(prompts.split)
        chat_format = ChatFormat(encoder, stop_token_ids(model, encoder.template, chat=True))
        context = encoder.limit and encoder.limit + sampling.max_completion_length
        limits = Limits(sampling.max_turns, sampling.max_completion_length, context)
        limits = replace(limits, seconds=self._agent.timeout) if self._agent else limits
        groups = zip(prompts.rows, prompts.seeds, strict=True)
        wanted = [(row, seed, seeds[0]) for row, seeds in groups for seed in seeds]
        share, changed = self._share(prompts, run), threading.Condition()
        for row in prompts.rows:  # A stream's first image loads the processor, which the engine needs from the start.
            encoder.locate([], images_of(row))
        own = [(Episode(seed, limits, changed), row, shared) for row, seed, shared in map(wanted.__getitem__, share)]

        def generate(requests: list[Request], stop_strings: tuple[str, ...]) -> list[Completion]:
            with_own = replace(sampling, stop_strings=[*(sampling.stop_strings or ()), *stop_strings])
            return run.engine.generate(requests, with_own, chat_format.stop_ids)

        with closing(Endpoint()) as endpoint, self._timed(run.engine), run.engine.multi_turn():
            players: Sequence[AgentPlayer | ToolAgent]
            if self._agent:
                players = [
                    AgentPlayer(
                        self._agent, episode, AgentPolicy(episode, row, chat_format, endpoint), row, seed, not run.step
                    )
                    for episode, row, seed in own
                ]
            else:
                self._toolbox.check_rows(prompts.rows)
                chat_format.encoder(self._toolbox.all_schemas)  # It refuses a template that cannot show them.
                permits = threading.Semaphore(self._toolbox.limits.concurrency)
                players = [ToolAgent(*each, self._toolbox, chat_format, sampling, permits) for each in own]
                self.environments.callback(self._close, players)
            Episodes(players, changed, self._agent.concurrency).play(generate, run.ranks)
            samples = [one for part in run.ranks.attempt(lambda: [one.sample() for one in players]) for one in part]
        self._failures.observe(samples, prompts.split == "train", run.ranks)
        made = {place: getattr(player, "environment", None) for place, player in zip(share, players, strict=True)}
        environments = [made.get(place) for place in range(len(wanted)) if self._toolbox.has_environments]
        return Rollout(prompts.rows, samples, environments, notes=notes_on(samples))

    def _share(self, prompts: PromptBatch, run: Run) -> range:
        """This rank's episodes. With environments, they are those that it will score, because rewards may read them."""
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
        """An engine asks for its weights from inside a generation."""

        def pushing() -> float:
            return engine.seconds_receiving if isinstance(engine, WeightReceiver) else 0.0

        before = pushing()
        with self._stopwatch.phase("generate"):
            yield
        self._stopwatch.reassign(pushing() - before, "generate", "push")


def _identity(prompts: PromptBatch) -> object:
    return repr([row["prompt"] for row in prompts.rows]), prompts.seeds
