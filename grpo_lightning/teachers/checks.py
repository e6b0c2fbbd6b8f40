"""Checks that a teacher can read the policy's tokens."""

from collections.abc import Mapping


def check_same_tokens(policy: Mapping[int, str], teacher: Mapping[int, str]) -> None:
    """Compare two vocabularies, each a mapping from id to token. The teacher may have extra tokens."""
    if different := [number for number, token in policy.items() if teacher.get(number) != token]:
        first = min(different)
        found = repr(teacher[first]) if first in teacher else "missing"
        raise ValueError(
            f"The teacher and the policy have different tokenizers: the id {first} is {policy[first]!r} for the policy"
            f" and {found} for the teacher. Use a teacher with the same tokenizer, such as a larger model of the same"
            " family."
        )


def check_context(limit: int | None, longest_sequence: int) -> None:
    if limit is not None and longest_sequence > limit:
        raise ValueError(
            f"A prompt and its completion may take {longest_sequence} tokens, but the teacher reads at most {limit}."
            " Lower `max_prompt_length` or `max_completion_length`."
        )
