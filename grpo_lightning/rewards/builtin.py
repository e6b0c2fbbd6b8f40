"""Ready-made reward functions. `Reward(fn, kwargs={...})` gives them their options."""

import json
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Any, NoReturn

import regex

from grpo_lightning._common.arguments import require_integer
from grpo_lightning._common.lazy import jsonschema, referencing
from grpo_lightning.policy.tokens import thought_in
from grpo_lightning.rewards.text import NUMBER, is_blank, text_of

REGEX_SECONDS = 1.0
TAG = regex.compile(r"(</?(?:think|answer)>)")


def last_number(completions: Sequence[Any], answer: Sequence[Any]) -> list[float | None]:
    """1 where a completion's last number equals that of the `answer` column, else 0. None where the answer has none."""
    scores: list[float | None] = []
    for completion, expected in zip(completions, answer, strict=True):
        target = Decimal(str(expected)) if isinstance(expected, float) else _last_number(str(expected))
        scores.append(None if target is None else float(_last_number(text_of(completion)) == target))
    return scores


def exact_match(completions: Sequence[Any], answer: Sequence[Any], ignore_case: bool = False) -> list[float | None]:
    """1 where a completion is the `answer`, apart from space around it, else 0. None where there is no answer."""

    def plain(text: str) -> str:
        return text.strip().casefold() if ignore_case else text.strip()

    return [
        None if is_blank(expected) else float(plain(text_of(completion)) == plain(str(expected)))
        for completion, expected in zip(completions, answer, strict=True)
    ]


def regex_match(completions: Sequence[Any], pattern: str | Sequence[str | None]) -> list[float | None]:
    """1 where `pattern`, which may be a column, is found in a completion within a second, else 0."""
    patterns = [pattern] * len(completions) if isinstance(pattern, str) else pattern
    return [
        float(_is_found(own, text_of(completion))) if own else None
        for own, completion in zip(patterns, completions, strict=True)
    ]


def think_answer_format(completions: Sequence[Any], prompt_opens_think: bool = False) -> list[float]:
    """1 for `<think>...</think><answer>...</answer>`, with an answer and only space outside the tags, else 0."""

    def is_well_formed(completion: Any) -> bool:
        thought = "" if isinstance(completion, str) else thought_in(completion[-1])
        parts = TAG.split((thought or "<think>" * prompt_opens_think) + text_of(completion))
        if parts[1::2] != ["<think>", "</think>", "<answer>", "</answer>"]:
            return False
        before, _, between, answer, after = (part.strip() for part in parts[::2])
        return bool(answer) and not (before or between or after)

    return [float(is_well_formed(completion)) for completion in completions]


def valid_json(completions: Sequence[Any], schema: Any = None) -> list[float]:
    """1 where a whole completion is JSON that fits the JSON Schema, else 0. `schema` may be a column, or JSON text."""

    def is_valid(text: str, validator: Any) -> bool:
        try:
            return validator.is_valid(json.loads(text, parse_constant=_refuse))
        except (ValueError, RecursionError, OverflowError):
            return False

    validators = map(_validator, schema) if isinstance(schema, list) else [_validator(schema)] * len(completions)
    return [float(is_valid(text_of(completion), own)) for completion, own in zip(completions, validators, strict=True)]


def length_penalty(completion_ids: Sequence[Sequence[int]], free_tokens: int, max_tokens: int) -> list[float]:
    """0 up to `free_tokens`, and from there falling evenly to -1 at `max_tokens`."""
    require_integer("free_tokens", free_tokens, minimum=0)
    require_integer("max_tokens", max_tokens, minimum=free_tokens + 1)
    shares = ((free_tokens - len(token_ids)) / (max_tokens - free_tokens) for token_ids in completion_ids)
    return [max(-1.0, min(0.0, share)) for share in shares]


def repetition_penalty(completion_ids: Sequence[Sequence[int]], ngram_size: int = 3) -> list[float]:
    """Minus the share of a completion's runs of `ngram_size` tokens that repeat an earlier one."""
    require_integer("ngram_size", ngram_size, minimum=1)

    def penalty(token_ids: Sequence[int]) -> float:
        runs = [tuple(token_ids[end - ngram_size : end]) for end in range(ngram_size, len(token_ids) + 1)]
        return len(set(runs)) / len(runs) - 1 if runs else 0.0

    return list(map(penalty, completion_ids))


def _last_number(text: str) -> Decimal | None:
    numbers = NUMBER.findall(text)
    return Decimal(numbers[-1].replace(",", "")) if numbers else None


def _is_found(pattern: str, text: str) -> bool:
    try:
        return regex.search(pattern, text, timeout=REGEX_SECONDS) is not None
    except TimeoutError:
        return False


def _check_pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Iterator[Exception]:
    """jsonschema's own has no time limit."""
    if isinstance(value, str) and not _is_found(pattern, value):
        yield jsonschema.ValidationError(f"It does not match {pattern!r}.")


def _validator(schema: Any) -> Any:
    schema = {} if is_blank(schema) else json.loads(schema) if isinstance(schema, str) else schema
    kind = jsonschema.validators.validator_for(schema)
    kind.check_schema(schema)
    # With no registry of its own, it would download whatever a `$ref` names.
    return jsonschema.validators.extend(kind, {"pattern": _check_pattern})(schema, registry=referencing.Registry())


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"JSON has no {constant}.")
