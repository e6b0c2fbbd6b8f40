"""Keeps keys and passwords out of everything that is written or shown."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

HIDDEN = "<secret>"
# The names of options whose value is always a secret. This must not match `eos_token` or `max_tokens`.
NAME = (
    r"(?:[\w-]*[_-])?(?:api[_-]?key|access[_-]key|secret[_-]key|private[_-]key|secret|password|passwd|authorization)"
    r"|(?:(?:[\w-]*[_-])?(?:hf|hub|auth|access|api|bearer|github|session)[_-])?token"
)
# Under these names, such as `answer_key`, a value is a secret only if it matches `LIKE_A_KEY`.
LOOSE_NAME = r"[\w-]*(?:key|token|auth|pass|credentials?)"
LIKE_A_KEY = r"(?=[\w+/=.~-]*\d)(?=[\w+/=.~-]*[a-z])[\w+/=.~-]{16,}"
IN_TEXT = re.compile(
    r"(?<=://)[^\s/:@]*:(?P<secret>[^\s/]+)@"
    rf"|(?<=://)(?P<user>{LIKE_A_KEY.replace('/', '')})@"
    rf"|[?&](?:{NAME}|key|sig|signature)=(?P<query>[^\s&'\"]+)"
    r"|\b(?P<shaped>hf_[A-Za-z0-9]{30,}|sk-[\w-]{20,})",
    re.IGNORECASE,
)
ASSIGNED = re.compile(
    rf"((?<![\w-])(?:{NAME})['\"]?(?: ?[:=] ?| (?=[^-\s]))['\"]?)(?!\$\{{)[^\s,'\"}})]+", re.IGNORECASE
)
# A secret shorter than this is not searched for in other text, because it would match parts of ordinary words.
SHORTEST = 6

_known: set[str] = set()


def is_secret(name: object, value: str) -> bool:
    """Whether the whole `value` of the option called `name` is a secret."""
    pattern = f"{NAME}|{LOOSE_NAME}" if re.fullmatch(LIKE_A_KEY, value, re.IGNORECASE) else NAME
    return isinstance(name, str) and re.fullmatch(pattern, name, re.IGNORECASE) is not None


def was_hidden(value: str) -> bool:
    """Whether `hidden` has removed a secret from this value. A prompt that merely mentions <secret> does not count."""
    return value == HIDDEN or re.search(rf"://\S*{HIDDEN}", value) is not None


def remember(value: Any, name: object = None) -> None:
    """Note the secrets in some options, so that `scrubbed` finds them in any text from now on."""
    if isinstance(value, Mapping):
        for key, member in value.items():
            remember(member, key)
    elif isinstance(value, list | tuple):
        for member in value:
            remember(member, name)
    elif isinstance(value, str):
        found = [value, value.rpartition(" ")[2]] if is_secret(name, value) else _in_text(value)
        _known.update(secret for secret in found if len(secret) >= SHORTEST and not secret.startswith("${"))


def scrubbed(text: str) -> str:
    for secret in sorted(_known, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return IN_TEXT.sub(_without_secret, text)


def scrubbed_options(text: str) -> str:
    """Like `scrubbed`, for text that quotes options which `remember` has not seen, such as a parser's error."""
    return ASSIGNED.sub(rf"\1{HIDDEN}", scrubbed(text))


def hidden(value: Any, name: object = None) -> Any:
    """A copy of some options with their secrets hidden. A reference such as `${env:NAME}` is kept."""
    if isinstance(value, dict):
        return {key: hidden(member, key) for key, member in value.items()}
    if type(value) in (list, tuple):
        return type(value)(hidden(member, name) for member in value)
    if not isinstance(value, str):
        return value
    return HIDDEN if value and is_secret(name, value) and "${" not in value else IN_TEXT.sub(_without_secret, value)


def scrub(error: BaseException, seen: frozenset[int] = frozenset()) -> None:
    """Take the secrets out of an error and its causes, in place."""
    error.args = tuple(scrubbed(part) if isinstance(part, str) else part for part in error.args)
    for link in ("__cause__", "__context__"):
        if (earlier := getattr(error, link)) is not None and id(earlier) not in seen:
            scrub(earlier, seen | {id(error)})
            if (text := scrubbed(str(earlier))) != str(earlier):  # Its message does not come from `args`.
                stand_in = RuntimeError(f"{type(earlier).__name__}: {text}")
                setattr(error, link, stand_in.with_traceback(earlier.__traceback__))


def _in_text(text: str) -> Iterator[str]:
    return (found[found.lastgroup or 0] for found in IN_TEXT.finditer(text))


def _without_secret(found: re.Match[str]) -> str:
    secret = found[found.lastgroup or 0]
    start = found.start(found.lastgroup or 0) - found.start()
    return found[0] if secret.startswith("${") else found[0][:start] + HIDDEN + found[0][start + len(secret) :]
