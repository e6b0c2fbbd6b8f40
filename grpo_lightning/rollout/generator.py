"""From prompts to completions, with the work shared among the ranks."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import groupby
from operator import itemgetter

from torch import nn

from grpo_lightning._common.images import images_of
from grpo_lightning._common.stopwatch import Stopwatch
from grpo_lightning.engines import Engine, Request
from grpo_lightning.policy.completions import CompletionReader
from grpo_lightning.policy.tokens import stop_token_ids
from grpo_lightning.rollout.chat_format import ChatFormat
from grpo_lightning.rollout.episode import Episode
from grpo_lightning.rollout.play import Episodes
from grpo_lightning.rollout.run import Run
from grpo_lightning.rollout.toolbox import Toolbox
from grpo_lightning.rollout.types import PromptBatch, Rollout, Sample
from grpo_lightning.weight_sync.receiver import WeightReceiver


class Generator:
    """Generates in one turn, or in episodes if there are tools.

    Attributes:
        environments: Leaving this context closes those of the rollouts so far. Until then, rewards may read them.
    """

    def __init__(self, toolbox: Toolbox, stopwatch: Stopwatch) -> None:
        self._toolbox, self._stopwatch = toolbox, stopwatch
        self._started: list[tuple[object, Callable[[], list[Sample]]]] = []
        self.environments = ExitStack()

    def start(self, prompts: PromptBatch, run: Run, model: nn.Module) -> None:
        """Let an engine that overlaps begin on `prompts`. `generate` will wait for their completions."""
        self._started.append((_identity(prompts), self._submit(prompts, run, model)))

    def reset(self) -> None:
        self._started.clear()

    def generate(self, prompts: PromptBatch, run: Run, model: nn.Module) -> Rollout:
        if self._toolbox:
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
        """A rank plays the groups that it will score, because rewards may read their environments."""
        rows, seeds, toolbox = prompts.rows, prompts.seeds, self._toolbox
        encoder, sampling = run.encoder(prompts.split), run.sampling_for(prompts.split)
        toolbox.check_rows(rows)
        stop_ids = stop_token_ids(model, encoder.template, chat=True)
        chat = ChatFormat(encoder, stop_ids)
        chat.check(toolbox.all_schemas)
        share = run.ranks.share(len(rows))
        own = [
            Episode(rows[group], seed, seeds[group][0], toolbox, encoder, chat, sampling)
            for group in share
            for seed in seeds[group]
        ]
        episodes = self.environments.enter_context(closing(Episodes(own, toolbox.limits.concurrency)))
        with self._timed(run.engine):
            episodes.play(lambda requests: run.engine.generate(requests, sampling, stop_ids), run.ranks)
            samples = run.ranks.join([episode.sample for episode in own])
        before, after = ([None] * count * len(seeds[0]) for count in (share.start, len(rows) - share.stop))
        environments = [*before, *(episode.environment for episode in own), *after]
        return Rollout(rows, samples, environments if toolbox.has_environments else [])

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
