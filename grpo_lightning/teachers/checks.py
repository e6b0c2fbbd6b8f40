"""What every teacher must have in common with the policy."""

from collections.abc import Mapping


def check_same_tokens(policy: Mapping[int, str], teacher: Mapping[int, str]) -> None:
    """Each gives its tokens by id. The teacher may have more."""
    if different := [number for number, token in policy.items() if teacher.get(number) != token]:
        first = min(different)
        found = repr(teacher[first]) if first in teacher else "missing"
        raise ValueError(
            f"The teacher's tokenizer is not the policy's: the id {first} is {policy[first]!r} for the policy and"
            f" {found} for the teacher. The teacher reads the policy's tokens, so use one of the same family."
        )


def check_context(limit: int | None, longest_sequence: int) -> None:
    if limit is not None and longest_sequence > limit:
        raise ValueError(
            f"A prompt and its completion may take {longest_sequence} tokens, and the teacher reads at most {limit}."
            " Lower `max_prompt_length` or `max_completion_length`."
        )
