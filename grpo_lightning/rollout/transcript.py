"""Converts finished episodes into samples to score and train on, and into the `episodes/*` metrics."""

import traceback
from collections.abc import Sequence
from itertools import accumulate

from grpo_lightning._common import secrets
from grpo_lightning._common.messages import Prompt
from grpo_lightning.rewards.notes import Notes
from grpo_lightning.rollout.episode import REFUSAL_CODE, Episode, LimitReached
from grpo_lightning.rollout.types import Sample
from grpo_lightning.rollout.worker import TimedOut

MOST_FRAMES = 8
MOST_MESSAGE_CHARACTERS = 500


def sample_of(episode: Episode, prompt: Prompt, completion: Prompt) -> Sample:
    """Concatenate the episode's sequences into one sample. An episode that got no reply has no tokens."""
    sequences = episode.sequences
    token_ids = [token for sequence in sequences for token in sequence.token_ids]
    starts = list(accumulate((len(sequence.token_ids) for sequence in sequences[:-1]), initial=0))
    written = {start + place for start, sequence in zip(starts, sequences, strict=False) for place in sequence.written}
    first = min(written, default=0)
    has_failed = episode.error is not None and not (written and episode.truncated and _is_a_refusal(episode.error))
    return Sample(
        prompt=prompt,
        prompt_ids=token_ids[:first],
        completion=completion,
        token_ids=token_ids[first:],
        sampler_logprobs=[value for sequence in sequences for value in sequence.logprobs],
        truncated=episode.truncated,
        observations=[place - first for place in range(first, len(token_ids)) if place not in written],
        sequence_starts=[start - first for start in starts[1:]],
        turns=episode.turns,
        failure=_described(episode.error) if episode.error and has_failed else None,
    )


def notes_on(samples: Sequence[Sample]) -> Notes:
    errors = [(sample.failure or "").partition("\n")[0] for sample in samples]
    splits = [number < len(sample.sequence_starts) for sample in samples for number in range(sample.turns - 1)]
    figures: dict[str, Sequence[int]] = {
        "mean_turns": [sample.turns for sample in samples],
        "mean_sequences": [len(sample.sequence_starts) + bool(sample.turns) for sample in samples],
        "split_frequency": splits,
        "failure_frequency": list(map(bool, errors)),
        "timeout_frequency": [error.startswith(f"{TimedOut.__name__}:") for error in errors],
    }
    metrics = {f"episodes/{name}": list(map(float, values)) for name, values in figures.items() if values}
    return Notes(metrics, {"failure": [error or None for error in errors]} if any(errors) else {})


def _is_a_refusal(error: BaseException) -> bool:
    """Whether `error` is or wraps a reached limit. A new error in the code that handles the limit does not count."""
    if isinstance(error, BaseExceptionGroup):
        return all(map(_is_a_refusal, error.exceptions))
    is_one = isinstance(error, LimitReached) or REFUSAL_CODE in str(error)
    return is_one or (error.__cause__ is not None and _is_a_refusal(error.__cause__))


def _described(error: BaseException) -> str:
    """The error's type and message on one line, followed by the end of its traceback."""
    message = " ".join(secrets.scrubbed(str(error)).split())[:MOST_MESSAGE_CHARACTERS]
    stack = "".join(traceback.format_tb((error.__cause__ or error).__traceback__, -MOST_FRAMES))
    text = f"{type(error).__name__}: {message}\n{secrets.scrubbed(stack)}".rstrip()
    return text.encode(errors="backslashreplace").decode()
