"""Explains the usual mistakes in a reward function: what is wrong, and how to fix it."""

import re
import textwrap
from collections.abc import Collection, Mapping, Sequence
from inspect import Parameter
from numbers import Number
from typing import Any

from grpo_lightning._common.arguments import did_you_mean

ALL_AT_ONCE = (
    "A reward scores all completions in one call: each argument is a list, and it returns a list, as in"
    " `return [score(completion) for completion in completions]`."
)
TEXT_OF_A_CHAT = (
    "With chat prompts, each entry of `completions` is a list of messages, not a string. Get its text with"
    ' `completion[-1]["content"]`.'
)
TEXT_OF_A_STRING = (
    "With plain-text prompts, each entry of `completions` is a string, not a list of messages. Use the string itself,"
    " or give the data `chat=True`."
)
# Python's own words for a list or a dict where a string was expected, and for the reverse.
STRING_WAS_EXPECTED = re.compile(
    r"\b(?:str|string)\b.*\b(?:list|dict)\b|expected string|list indices must be .* not str|only concatenate list"
)
MESSAGES_WERE_EXPECTED = re.compile(r"string indices must be|'str' object has no attribute '(?:get|content)'")
LONGEST_LIST = 150


def listed(names: Collection[str]) -> str:
    """The names as a list that fits on about two lines."""
    return textwrap.shorten(str(list(names)), LONGEST_LIST, placeholder=" ...]")


def missing_argument(name: str, parameters: Sequence[str], available: Collection[str], columns: Collection[str]) -> str:
    """Why the required argument `name` gets no value. `parameters` are all of the function's arguments."""
    if name == "completion" and name in columns:
        return (
            "its argument 'completion' gets no value. Did you mean `completions`, the list of what the model wrote? For"
            ' the data\'s column of that name, add `columns={"completion": "completion"}` to the `Reward`.'
        )
    if name in ("completion", "prompt"):
        return f"its argument {name!r} gets no value. Did you mean `{name}s`? {ALL_AT_ONCE}"
    nearest = did_you_mean(name, [choice for choice in available if choice not in parameters])
    if not nearest and name == parameters[0] and not {"completions", "completion_ids"}.intersection(parameters):
        return (
            f"its argument {name!r} gets no value. Arguments are passed by name. For what the model wrote, name the"
            f" argument `completions`. For a column of the data, use one of {listed(columns)}."
        )
    return (
        f"its argument {name!r} is not a column of the data.{nearest} The data's columns are {listed(columns)}. Rename"
        f' the argument or the column, or wrap the function: `Reward(fn, columns={{"{name}": "COLUMN"}})` passes a'
        f' column, and `Reward(fn, kwargs={{"{name}": VALUE}})` a fixed value.'
    )


def unknown_keyword(key: str, options: Collection[str]) -> str:
    """Why a fixed argument cannot be passed. `options` are the function's arguments that the data does not supply."""
    choices = f"Its options are {listed(options)}." if options else "The function has no options, so remove the key."
    return f"it is given the unexpected keyword argument {key!r}.{did_you_mean(key, options)} {choices}"


def wrong_result(result: object, expected: int) -> str:
    """What a reward returned in place of `expected` scores, and the fix."""
    fix = "Return a list with one number or None for each completion."
    if isinstance(result, list):
        found = f"{len(result)} score{'s' * (len(result) != 1)}"
        fix = f"{fix} To skip a completion, put None in its place."
    elif result is None:
        found, fix = "None", f"Is a `return` missing? {fix}"
    else:
        kind = type(result).__name__
        found = f"{'an' if kind[0] in 'aeio' else 'a'} {kind}"
        fix = ALL_AT_ONCE if isinstance(result, Number) else fix
    return f"{found} for {expected} completions. {fix}"


def likely_cause(error: Exception, inputs: Mapping[str, Any], parameters: Mapping[str, Parameter]) -> str:
    """Advice for an error that a reward raised when it was offered `inputs`. It is empty if the error is unfamiliar."""
    text, has_chats = str(error), not all(isinstance(completion, str) for completion in inputs["completions"])
    if isinstance(error, KeyError) and error.args and isinstance(key := error.args[0], str) and key not in inputs:
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            return ""
        keys = [name for name in inputs if name not in parameters]
        return f"If you read that key from `**kwargs`, the data supplies only {listed(keys)}.{did_you_mean(key, keys)}"
    if not isinstance(error, AttributeError | TypeError):
        return ""
    if "'NoneType'" in text:
        unused = [name for name in inputs if name not in parameters]
        for name, parameter in parameters.items():
            if parameter.default is None and name not in inputs and (nearest := did_you_mean(name, unused)):
                return f"Its argument `{name}` is None, because the data has no column of that name.{nearest}"
    if _lacks_string_method(error) or STRING_WAS_EXPECTED.search(text):
        return TEXT_OF_A_CHAT if has_chats else ALL_AT_ONCE
    return TEXT_OF_A_STRING if not has_chats and MESSAGES_WERE_EXPECTED.search(text) else ""


def unusable_rows(faults: Sequence[tuple[str, str]], is_complete: bool) -> str:
    """The first fault in full, and only the places of the others. Each fault is a row's place and what is wrong."""
    (first, problem), *others = faults
    source = first.partition(", ")[0] + ", "
    places = [place.removeprefix(source).removesuffix(",").removesuffix(" (counting from 0)") for place, _ in others]
    more = f"\nAlso unusable: {', '.join(places)}{'' if is_complete else ', and perhaps more'}." if others else ""
    return f"{first} {problem}{more}"


def _lacks_string_method(error: Exception) -> bool:
    return isinstance(error, AttributeError) and isinstance(error.obj, list | dict) and hasattr(str, error.name or "")
