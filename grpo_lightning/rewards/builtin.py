"""Ready-made reward functions. Set their options with `Reward(fn, kwargs={...})`."""

import json
import math
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Any, NoReturn

import regex

from grpo_lightning._common.arguments import require_integer
from grpo_lightning._common.lazy import jsonschema, referencing
from grpo_lightning._common.messages import thought_in
from grpo_lightning.rewards.text import (
    ARITHMETIC,
    NUMBER,
    OR,
    answer_in,
    column_checks,
    is_blank,
    is_plain,
    refuse_decimal_comma,
    respelled,
    start_in_thinking,
    text_of,
    value_of,
    without_thinking,
)

REGEX_SECONDS = 1.0
TAG = regex.compile(r"(</?(?:think|answer)>)")
POWER_OF_A_UNIT = regex.compile(r"(?<=\b(?:[cmk]?m|in|ft|units) ?\}?)\^\{?[23]\b")
# Text before or after a number that makes the number part of a formula, or of a number with a decimal comma.
PIECE = regex.compile(r"(?<=(?:[\^√]|sqrt|\}(?=\{))[{(]?|(?<![\d,.])[\d.]{1,30},)")
PIECE_BEFORE = regex.compile(r" ?(?:\\pi|\\sqrt|[π√]|\^(?!\{?\\circ))")
OR_ELSE = regex.compile(rf"[,*}} ]*+(?:{OR} )++(?:\*\*|\\boxed\{{)?")
VERSION = regex.compile(r"\d++\.0*+[1-9]\d*+(?<=0)")
# A single number with only punctuation or a one-letter unit around it. The number must first be replaced by 0.
LONE_NUMBER = regex.compile(r"[^0a-z<>+]*+(?:\\boxed\{)?0(?: [a-z]|[mgsh])?(?:[^0a-z<>+]|\\[a-z]++|/[a-z])*+")


def _check_number(cell: Any) -> None:
    if not is_plain(cell) and _expected_number(cell) is None and not is_blank(cell):
        raise ValueError(
            "The answer holds no number. Write a number, or use `math_answer` or `exact_match`, which compare words."
        )


def _check_text(cell: Any) -> None:
    if not is_plain(cell):
        answer_in(cell)


def _check_regex(cell: Any) -> None:
    try:
        regex.compile(_pattern_in(cell))
    except (regex.error, TypeError) as error:
        raise ValueError(
            f"The pattern is not a valid regular expression: {error}. Write it as a string, and put a backslash before"
            " each special character that should match literally."
        ) from None


def _check_schema(cell: Any) -> None:
    try:
        _validator(cell)
    except (ValueError, TypeError, jsonschema.SchemaError) as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(f"This is not a valid JSON Schema: {reason}. Write it as a dict or as JSON text.") from None


@column_checks(answer=_check_number)
def last_number(
    completions: Sequence[Any], answer: Sequence[Any], *, prompts: Sequence[Any] | None = None
) -> list[float | None]:
    """Score 1 if the last number in a completion equals the answer, and 0 otherwise.

    Only the text after `</think>` is read. A number that is part of a formula, or one of several guesses, scores 0.

    ```python
    last_number(["2 + 2 is 4.", "4 or 5"], answer=["4", "5"])  # [1.0, 0.0]
    ```

    Args:
        completions: The completions, as strings or as lists of messages.
        answer: The expected answer of each completion: a number, or a worked solution that ends in a number.
        prompts: The prompt of each completion, used to detect a prompt that ends inside `<think>`.

    Returns:
        One score per completion, or None where the answer holds no number.
    """
    return [
        None if expected is None else float(_last_number(respelled(text)) == expected)
        for text, expected in zip(without_thinking(completions, prompts), map(_expected_number, answer), strict=True)
    ]


@column_checks(answer=_check_text)
def exact_match(
    completions: Sequence[Any],
    answer: Sequence[Any],
    ignore_case: bool = False,
    *,
    prompts: Sequence[Any] | None = None,
) -> list[float | None]:
    """Score 1 if a completion is exactly the answer, and 0 otherwise.

    Only the text after `</think>` is read, and whitespace around it is ignored. Two spellings of the same number, such
    as `0.5` and `1/2`, also match.

    ```python
    exact_match(["Paris", "It is Paris."], answer=["Paris", "Paris"])  # [1.0, 0.0]
    ```

    Args:
        completions: The completions, as strings or as lists of messages.
        answer: The expected answer of each completion, as a string or a number.
        ignore_case: Whether upper and lower case count as equal.
        prompts: The prompt of each completion, used to detect a prompt that ends inside `<think>`.

    Returns:
        One score per completion, or None where the answer is blank.
    """

    def is_same(text: str, expected: str, is_text: bool) -> bool:
        if ignore_case:
            text, expected = text.casefold(), expected.casefold()
        number = _written_number(expected, is_text)
        return text == expected or (number is not None and number == _written_number(text, is_text))

    return [
        float(is_same(text.strip(), expected, isinstance(cell, str))) if (expected := answer_in(cell)) else None
        for text, cell in zip(without_thinking(completions, prompts), answer, strict=True)
    ]


@column_checks(pattern=_check_regex)
def regex_match(completions: Sequence[Any], pattern: str | Sequence[str | None]) -> list[float | None]:
    """Score 1 if a regular expression is found anywhere in a completion, and 0 otherwise.

    The search includes the thinking. A search that takes more than one second scores 0.

    ```python
    Reward(regex_match, name="format", kwargs={"pattern": "Answer: [A-D]$"})
    ```

    Args:
        completions: The completions, as strings or as lists of messages.
        pattern: One regular expression for all completions, or a column of the data with one per row.

    Returns:
        One score per completion, or None where the pattern is blank.
    """
    patterns = [pattern] * len(completions) if isinstance(pattern, str) else pattern
    return [
        float(_is_found(own, _with_thinking(completion))) if own else None
        for own, completion in zip(map(_pattern_in, patterns), completions, strict=True)
    ]


def think_answer_format(
    completions: Sequence[Any], prompt_opens_think: bool = False, *, prompts: Sequence[Any] | None = None
) -> list[float]:
    """Score 1 if a completion has the form `<think>...</think><answer>...</answer>`, and 0 otherwise.

    The answer must not be empty, and only whitespace may stand outside the tags.

    Args:
        completions: The completions, as strings or as lists of messages.
        prompt_opens_think: Whether the prompts already hold the opening `<think>`. Training detects this by itself, so
            set it only when you call the function on strings without `prompts`.
        prompts: The prompt of each completion, used to detect a prompt that ends inside `<think>`.

    Returns:
        One score per completion.
    """

    def is_well_formed(completion: Any, opened: bool) -> bool:
        thought = "" if isinstance(completion, str) else thought_in(completion[-1])
        parts = TAG.split((thought or "<think>" * (opened or prompt_opens_think)) + text_of(completion))
        if parts[1::2] != ["<think>", "</think>", "<answer>", "</answer>"]:
            return False
        before, _, between, answer, after = (part.strip() for part in parts[::2])
        return bool(answer) and not (before or between or after)

    return list(map(float, map(is_well_formed, completions, start_in_thinking(completions, prompts))))


@column_checks(schema=_check_schema)
def valid_json(completions: Sequence[Any], schema: Any = None, *, prompts: Sequence[Any] | None = None) -> list[float]:
    """Score 1 if a completion is valid JSON that fits the schema, and 0 otherwise.

    All of the text after `</think>` must be JSON, so a Markdown code fence around the JSON scores 0.

    ```python
    Reward(valid_json, kwargs={"schema": {"type": "object", "required": ["name"]}})
    ```

    Args:
        completions: The completions, as strings or as lists of messages.
        schema: A JSON Schema as a dict or as JSON text, or a column of the data with one schema per row. Without a
            schema, any JSON scores 1. A `$ref` is never downloaded.
        prompts: The prompt of each completion, used to detect a prompt that ends inside `<think>`.

    Returns:
        One score per completion.
    """

    def is_valid(completion: Any, opened: bool, validator: Any) -> bool:
        text = text_of(completion)
        # A `</think>` inside a JSON string does not end any thinking.
        if opened or ("</think>" in text and not text.lstrip().startswith(("{", "[", '"'))):
            text = text.partition("</think>")[2]
        try:
            return validator.is_valid(json.loads(text, parse_constant=_refuse))
        except (ValueError, RecursionError, OverflowError):
            return False

    validators = map(_validator, schema) if isinstance(schema, list) else [_validator(schema)] * len(completions)
    rows = zip(completions, start_in_thinking(completions, prompts), validators, strict=True)
    return [float(is_valid(*row)) for row in rows]


def length_penalty(completion_ids: Sequence[Sequence[int]], free_tokens: int, max_tokens: int) -> list[float]:
    """Penalize long completions: score 0 up to `free_tokens`, then fall linearly to -1 at `max_tokens`.

    ```python
    Reward(length_penalty, weight=0.1, kwargs={"free_tokens": 200, "max_tokens": 256})
    ```

    Args:
        completion_ids: The token ids of each completion.
        free_tokens: The greatest length that gets no penalty.
        max_tokens: The length from which the score is -1.

    Returns:
        One score from -1 to 0 per completion.
    """
    require_integer("free_tokens", free_tokens, minimum=0)
    require_integer("max_tokens", max_tokens, minimum=free_tokens + 1)
    shares = ((free_tokens - len(token_ids)) / (max_tokens - free_tokens) for token_ids in completion_ids)
    return [max(-1.0, min(0.0, share)) for share in shares]


def repetition_penalty(completion_ids: Sequence[Sequence[int]], ngram_size: int = 3) -> list[float]:
    """Penalize repetition: the score is -1 times the fraction of token n-grams that repeat an earlier n-gram.

    Args:
        completion_ids: The token ids of each completion.
        ngram_size: The number of tokens in an n-gram.

    Returns:
        One score from -1 to 0 per completion.
    """
    require_integer("ngram_size", ngram_size, minimum=1)

    def penalty(token_ids: Sequence[int]) -> float:
        runs = [tuple(token_ids[end - ngram_size : end]) for end in range(ngram_size, len(token_ids) + 1)]
        return len(set(runs)) / len(runs) - 1 if runs else 0.0

    return list(map(penalty, completion_ids))


def _with_thinking(completion: Any) -> str:
    return ("" if isinstance(completion, str) else thought_in(completion[-1])) + text_of(completion)


def _expected_number(cell: Any) -> Decimal | None:
    text = respelled(answer_in(cell))
    if not regex.search("[0-9]", text):
        return None
    result = text.rpartition("####")[2].strip()
    refuse_decimal_comma(result)
    value = _last_number(text)
    # A text without words or an equals sign is not a worked solution, so the whole text is the answer.
    is_bare = not regex.search(r"=|\n|(?<![\\\p{L}])\p{L}{2}", result)
    is_formula = is_bare and not LONE_NUMBER.fullmatch(NUMBER.sub("0", result))
    if value is None or not value.is_finite() or is_formula:
        raise ValueError(
            "The last number is only a part of this answer. Write the answer as one number, or use `math_answer`,"
            " which compares formulas and lists."
        )
    return value


def _last_number(text: str) -> Decimal | None:
    """The last number in `text`. None if there is no number, or if it is part of a formula or one of many guesses."""
    text = POWER_OF_A_UNIT.sub("", text)
    other, last = [None, None, *NUMBER.finditer(text)][-2:]
    if last is None or PIECE.match(text, last.start()) or PIECE_BEFORE.match(text, last.end()):
        return None
    value = value_of(last)
    if other and OR_ELSE.fullmatch(text, other.end(), last.start()) and not text.startswith(" =", last.end()):
        is_percentage = text.startswith(("%", "\\%"), last.end())
        return value if value_of(other) == (value.scaleb(-2, ARITHMETIC) if is_percentage else value) else None
    return value


def _written_number(text: str, may_be_version: bool) -> Decimal | None:
    """The number that `text` spells. None if the spelling may matter, as in 007, $5, 2/4 or the version 3.10."""
    number = NUMBER.fullmatch(respelled(text))
    if not number or regex.search(r"^-?0\d|\p{Sc}", text) or (may_be_version and VERSION.fullmatch(text)):
        return None
    top, bottom = number["top"].lstrip("-"), number["bottom"] or "1"
    can_be_reduced = f"{top}{bottom}".isdigit() and len(text) < 100 and math.gcd(int(top), int(bottom)) > 1
    return None if can_be_reduced else value_of(number)


def _pattern_in(cell: Any) -> Any:
    return "" if is_blank(cell) and not isinstance(cell, str) else cell


def _is_found(pattern: str, text: str) -> bool:
    try:
        return regex.search(pattern, text, timeout=REGEX_SECONDS) is not None
    except TimeoutError:
        return False


def _check_pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Iterator[Exception]:
    """Check a schema's `pattern` keyword with a time limit, which jsonschema's check lacks."""
    if isinstance(value, str) and not _is_found(pattern, value):
        yield jsonschema.ValidationError(f"It does not match {pattern!r}.")


def _validator(schema: Any) -> Any:
    schema = {} if is_blank(schema) else json.loads(schema) if isinstance(schema, str) else schema
    kind = jsonschema.validators.validator_for(schema)
    kind.check_schema(schema)
    # Without an explicit registry, jsonschema would download any URL in a `$ref`.
    return jsonschema.validators.extend(kind, {"pattern": _check_pattern})(schema, registry=referencing.Registry())


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"JSON has no {constant}.")
