"""Chooses the completions that a report shows. A log may be too large for memory, so only an index of it is kept."""

import io
import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple, Self, TypeVar

T = TypeVar("T")

# The names that CompletionLogger gives to thumbnails. No other file is read, whatever the log says.
THUMBNAIL = re.compile(r"completions_images/([0-9a-f]{20})\.jpg")
SPLITS = {"train": "training", "val": "held out", "test": "test"}
SUMMARY_CHARACTERS = 140
# About what the markup around one completion and one thumbnail add to the page.
MARKUP_CHARACTERS, THUMBNAIL_CHARACTERS = 300, 25_000


class Limits(NamedTuple):
    """The limits that keep the report small. The report tells the reader about them."""

    prompts: int = 300
    characters_of_all_prompts: int = 6_000_000
    steps_of_a_prompt: int = 12
    completions_of_a_step: int = 4
    characters_of_a_text: int = 2000
    best_and_worst: int = 3


LIMITS = Limits()


class PromptKey(NamedTuple):
    """Rows with equal keys belong to the same prompt, in any run."""

    split: str
    set_name: str
    text_hash: int
    images: tuple[str, ...]


class Entry(NamedTuple):
    """Where a row starts in the log, and its total reward."""

    offset: int
    reward: float | None


@dataclass(frozen=True)
class Completion:
    """One logged row. `count` says how many of the group's rows are exactly like it."""

    prompt: str
    images: tuple[str, ...]
    text: str
    reward: float | None
    scores: dict[str, float]
    count: int = 1


@dataclass(frozen=True)
class Group:
    """A prompt's completions at one step of one run. The means are over all `size` logged completions."""

    size: int
    reward: float | None
    scores: dict[str, float]
    shown: list[Completion]


@dataclass(frozen=True)
class FollowedPrompt:
    """A prompt that some run has logged at two or more steps.

    Attributes:
        changes: For each run, the mean reward at the prompt's first and last step, or None without two such rewards.
        steps: For each step that is shown, each run's group, or None if that run has no group to show there.
        logged_steps: At how many steps any run has logged the prompt.
    """

    kind: str
    text: str
    summary: str
    images: tuple[str, ...]
    changes: list[tuple[float, float] | None]
    steps: dict[int, list[Group | None]]
    logged_steps: int

    @property
    def characters(self) -> int:
        """About how much this prompt adds to the page."""
        shown = [one for groups in self.steps.values() for group in groups if group for one in group.shown]
        texts = [self.text, *(completion.text for completion in shown)]
        return sum(len(text) + MARKUP_CHARACTERS for text in texts) + THUMBNAIL_CHARACTERS * len(self.images)


class Followed(NamedTuple):
    """The prompts that fit on the page, and the number of prompts that could have been followed."""

    prompts: list[FollowedPrompt]
    total: int


class StepSample(NamedTuple):
    step: int
    best: list[Completion]
    worst: list[Completion]


class CompletionFile:
    """An index of one completions.jsonl. The file stays open, because a resumed run may replace it at any time.

    Attributes:
        index: For each prompt, its rows by step.
        unreadable_lines: How many whole lines are not rows as CompletionLogger writes them.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.unreadable_lines = path, 0
        self.index: dict[PromptKey, dict[int, list[Entry]]] = {}

    def __enter__(self) -> Self:
        self._file = self.path.open("rb") if self.path.exists() else io.BytesIO()
        offset = 0
        for line in self._file:
            if not line.endswith(b"\n"):  # The run is still writing this row.
                break
            try:
                row = json.loads(line)
                key = PromptKey(str(row["split"]), _text(row.get("set")), hash(_text(row.get("prompt"))), _images(row))
                step, entry = int(row["step"]), Entry(offset, _score(row.get("reward")))
                self.index.setdefault(key, {}).setdefault(step, []).append(entry)
            except (ValueError, LookupError, TypeError):
                self.unreadable_lines += bool(line.strip())
            offset += len(line)
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def row(self, entry: Entry) -> dict[str, Any]:
        self._file.seek(entry.offset)
        return json.loads(self._file.readline())

    def prompt(self, key: PromptKey) -> str:
        return _text(self.row(next(iter(self.index[key].values()))[0]).get("prompt"))


def follow_prompts(logs: Sequence[CompletionFile], containing: str | None) -> Followed:
    """The prompts that were logged at several steps. The prompts whose reward rose most, in any run, come first."""
    recurring = {key: log for log in logs for key, steps in log.index.items() if len(steps) > 1}
    if containing is not None:
        recurring = {key: log for key, log in recurring.items() if containing.casefold() in log.prompt(key).casefold()}
    changes = {key: [_change(log.index.get(key, {})) for log in logs] for key in recurring}
    rises = {key: max((end - start for start, end in filter(None, changes[key])), default=-math.inf) for key in changes}
    ranked = sorted(recurring, key=lambda key: -rises[key])

    # Held-out and training prompts take turns, so that thousands of training prompts cannot fill the page.
    turns = zip_longest(*([key for key in ranked if (key.split == "train") == wanted] for wanted in (False, True)))
    chosen: dict[PromptKey, FollowedPrompt] = {}
    characters = 0
    for key in (key for pair in turns for key in pair if key):
        if len(chosen) == LIMITS.prompts or characters > LIMITS.characters_of_all_prompts:
            break
        chosen[key] = _follow(key, recurring[key].prompt(key), logs, changes[key])
        characters += chosen[key].characters
    return Followed([chosen[key] for key in ranked if key in chosen], len(ranked))


def first_and_last_steps(log: CompletionFile) -> list[StepSample]:
    """The best and the worst training completions of the first and the last logged step."""
    steps: dict[int, list[Entry]] = defaultdict(list)
    for key, own_steps in log.index.items():
        for step, entries in own_steps.items() if key.split == "train" else ():
            steps[step] += entries
    samples = []
    for step in sorted({min(steps), max(steps)} if steps else ()):
        ranked = _best_first(entry for entry in steps[step] if entry.reward is not None) or steps[step]
        count = min(LIMITS.best_and_worst, math.ceil(len(ranked) / 2))
        best, worst = ([_completion(log.row(entry)) for entry in order[:count]] for order in (ranked, ranked[::-1]))
        samples.append(StepSample(step, best, worst if ranked[0].reward is not None else []))
    return samples


def read_thumbnails(logs: Sequence[CompletionFile], ids: Collection[str]) -> dict[str, bytes]:
    """The thumbnails that are still in some run's folder, by their ids."""
    paths = ((one, log.path.parent / f"completions_images/{one}.jpg") for one in sorted(ids) for log in logs)
    return {one: path.read_bytes() for one, path in paths if path.is_file()}


def shortened(text: str, most: int) -> str:
    """Keep the start and the end of a long text. The end usually holds the answer."""
    if len(text) <= most:
        return text
    half = most // 2
    return f"{text[:half]} [… {len(text) - 2 * half:,} characters left out …] {text[-half:]}"


def _follow(
    key: PromptKey, text: str, logs: Sequence[CompletionFile], changes: list[tuple[float, float] | None]
) -> FollowedPrompt:
    logged = [log.index.get(key, {}) for log in logs]
    shown = [_spread(sorted(steps), LIMITS.steps_of_a_prompt) for steps in logged]
    steps = {
        step: [_group(log, log.index[key][step]) if step in own else None for log, own in zip(logs, shown, strict=True)]
        for step in sorted({step for own in shown for step in own})
    }
    # Chats often start with the same system message, so the summary line shows the last user message.
    summary, half = " ".join(text.rpartition("\nuser: ")[2].split()), SUMMARY_CHARACTERS // 2
    return FollowedPrompt(
        kind=", ".join(filter(None, [SPLITS.get(key.split, key.split), key.set_name])),
        text=shortened(text, LIMITS.characters_of_a_text),
        summary=summary if len(summary) <= SUMMARY_CHARACTERS else f"{summary[:half]} … {summary[-half:]}",
        images=key.images,
        changes=changes,
        steps=steps,
        logged_steps=len({step for own in logged for step in own}),
    )


def _group(log: CompletionFile, entries: Sequence[Entry]) -> Group:
    rows = [log.row(entry) for entry in _best_first(entries)]
    likenesses = [(_text(row.get("completion")), *_scores(row).items()) for row in rows]
    counts, distinct = Counter(likenesses), dict(zip(likenesses, rows, strict=True))
    shown = [_completion(distinct[one], counts[one]) for one in _spread(list(distinct), LIMITS.completions_of_a_step)]
    scores: dict[str, list[float]] = defaultdict(list)
    for row in rows:
        for name, score in _scores(row).items():
            scores[name].append(score)
    return Group(len(rows), _mean_reward(entries), {name: fmean(own) for name, own in scores.items()}, shown)


def _completion(row: dict[str, Any], count: int = 1) -> Completion:
    prompt, text = (shortened(_text(row.get(name)), LIMITS.characters_of_a_text) for name in ("prompt", "completion"))
    return Completion(prompt, _images(row), text, _score(row.get("reward")), _scores(row), count)


def _change(steps: dict[int, list[Entry]]) -> tuple[float, float] | None:
    means = [mean for step in sorted(steps) if (mean := _mean_reward(steps[step])) is not None]
    return (means[0], means[-1]) if len(means) > 1 else None


def _mean_reward(entries: Iterable[Entry]) -> float | None:
    rewards = [entry.reward for entry in entries if entry.reward is not None]
    return fmean(rewards) if rewards else None


def _best_first(entries: Iterable[Entry]) -> list[Entry]:
    return sorted(entries, key=lambda entry: math.inf if entry.reward is None else -entry.reward)


def _spread(items: Sequence[T], most: int) -> Sequence[T]:
    """At most `most` items at even distances, including the first and the last."""
    return items if len(items) <= most else [items[place * (len(items) - 1) // (most - 1)] for place in range(most)]


def _text(value: Any) -> str:
    return value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)


def _score(value: Any) -> float | None:
    return float(value) if isinstance(value, int | float) and math.isfinite(value) else None


def _scores(row: dict[str, Any]) -> dict[str, float]:
    scores = {name.removeprefix("rewards/"): _score(cell) for name, cell in row.items() if name.startswith("rewards/")}
    return {name: score for name, score in scores.items() if score is not None}


def _images(row: dict[str, Any]) -> tuple[str, ...]:
    paths = row["images"] if isinstance(row.get("images"), list) else []
    return tuple(found[1] for path in paths if (found := THUMBNAIL.fullmatch(str(path))))
