"""A language model behind an OpenAI-compatible endpoint, as a reward."""

import asyncio
import os
import time
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from itertools import groupby
from statistics import fmean
from typing import Any, Literal

from typing_extensions import override

from grpo_lightning._common import secrets
from grpo_lightning._common.arguments import did_you_mean, require_instance, require_integer, require_number
from grpo_lightning._common.messages import Prompt
from grpo_lightning.rewards import judge_text
from grpo_lightning.rewards.reward import Reward

# A judge that gives no verdicts stops the run after both limits. If it has never given a verdict, one limit is enough.
OUTAGE_ROLLOUTS, OUTAGE_SECONDS = 3, 300.0
# `Reward`'s timeout discards all scores, so it is set this much later than `total_timeout`, which keeps them.
SPARE_SECONDS = 60.0
MOST_QUOTED = 300


@dataclass(frozen=True)
class Failure:
    """A reason why a completion has no verdict.

    Attributes:
        cause: What went wrong, worded to follow "because".
        fix: What the user can do.
        is_outage: Whether the failure is the server's, so that the completion cannot have caused it.
        is_setup: Whether the failure points to a wrong argument, if the judge has never given a verdict.
    """

    cause: str
    fix: str
    is_outage: bool = False
    is_setup: bool = False


WRONG_KEY = Failure(
    "the key was refused", "Check `api_key`, or the variable OPENAI_API_KEY.", is_outage=True, is_setup=True
)
CHECK_URL = "Check that the server is running, and that `base_url` is its address, which usually ends in /v1."
UNREACHABLE = Failure("the server could not be reached", CHECK_URL, is_outage=True, is_setup=True)
NOT_A_CHAT = Failure("the server's response held no chat completion", CHECK_URL, is_setup=True)
NOT_FOUND = Failure(
    "the server knows no such model or path",
    "Check `model`, and `base_url`, which usually ends in /v1.",
    is_outage=True,
    is_setup=True,
)
CLIENT_FAILED = Failure("the client raised an error", "Check `base_url`, `api_key` and `extra_body`.", is_setup=True)
LIMITED = Failure("the server limited the rate", "Lower `concurrency`, or check your quota.", is_outage=True)
UNAVAILABLE = Failure("the server was unavailable", "Check the server, or raise `max_retries`.", is_outage=True)
BROKEN = Failure("the server failed", "Check the server's log.")
REFUSED = Failure(
    "the request was refused", "Check `model`, `extra_body`, the key's permissions and the context length."
)
STALLED = Failure("no answer came in time", "Check the server, or raise `attempt_timeout` and `total_timeout`.")
UNASKED = Failure("time ran out before the request was sent", "Raise `concurrency` or `total_timeout`.", is_outage=True)
CUT_OFF = Failure("the reply was cut off", "Raise `max_tokens` in `extra_body`, or check the server's content filter.")
NO_VERDICT = Failure(
    "the reply did not end in a verdict within `score_range`",
    "Remove any other format or range from `rubric`, or use a stronger `model`.",
)
BY_STATUS = {401: WRONG_KEY, 404: NOT_FOUND, 405: NOT_FOUND, 429: LIMITED, 502: UNAVAILABLE, 503: UNAVAILABLE}

# A verdict or a failure, together with the judge's reply or the client's error message.
Outcome = tuple[float | Failure, str]


class Judge(Reward):
    """A reward that asks a language model to grade each completion by a rubric.

    The judge can be any model behind an OpenAI-compatible chat API. It sees the rubric, the prompt and the completion,
    and replies with a score, its verdict. Install the client with `pip install 'grpo-lightning[judge]'`.

    ```python
    Judge("my-model", "Give 10 if the answer is {answer}, else 0.", base_url="http://localhost:8000/v1", unscored=0)
    ```

    Args:
        model: The name of the judge model on the server.
        rubric: Your grading instructions. A column name in braces, such as `{answer}`, is replaced by that column's
            value in the prompt's row.
        base_url: The address of the API, such as "https://api.openai.com/v1".
        unscored: The score of a completion that gets no verdict: a number or "group_mean". A number must not be better
            than the worst verdict. With "group_mean", the completion gets the mean score of the rest of its group if
            the server was down. It gets the worst verdict if its own text may have caused the failure.
        api_key: The key for the API. The default is the variable OPENAI_API_KEY. A local server may not need a key.
        score_range: The lowest and the highest verdict. Verdicts are used as scores without rescaling.
        name: The reward's name in the metrics.
        weight: The factor by which the scores are multiplied in the total reward.
        concurrency: The maximum number of requests that each rank has open at once.
        max_retries: How many times a request is retried after a timeout, a lost connection, or a status 429 or 5xx.
        attempt_timeout: The time limit in seconds for one attempt at a request.
        total_timeout: The time limit in seconds for grading a whole rollout. Verdicts that arrived in time are kept.
        extra_body: More fields for every request, such as `{"temperature": 0}`.
    """

    def __init__(
        self,
        model: str,
        rubric: str,
        *,
        base_url: str,
        unscored: float | Literal["group_mean"],
        api_key: str | None = None,
        score_range: tuple[float, float] = (0, 10),
        name: str = "judge",
        weight: float = 1.0,
        concurrency: int = 16,
        max_retries: int = 2,
        attempt_timeout: float = 60.0,
        total_timeout: float = 540.0,
        extra_body: dict | None = None,
    ) -> None:
        _openai()
        secrets.remember({"api_key": api_key, "base_url": base_url, "extra_body": extra_body})
        for option, text in {"model": model, "rubric": rubric, "base_url": base_url}.items():
            require_instance(option, text, str)
            if not text.strip():
                raise ValueError(f"`{option}` must not be empty.")
        if not base_url.startswith(("http://", "https://")):
            raise ValueError("`base_url` must start with http:// or https://, as in http://localhost:8000/v1.")
        if not isinstance(score_range, tuple | list) or len(score_range) != 2:
            raise ValueError(f"`score_range` must be the lowest and the highest verdict, not {score_range!r}.")
        require_number("score_range[0]", score_range[0])
        require_number("score_range[1]", score_range[1], above=score_range[0])
        require_integer("concurrency", concurrency, minimum=1)
        require_integer("max_retries", max_retries, minimum=0)
        require_number("attempt_timeout", attempt_timeout, above=0)
        require_number("total_timeout", total_timeout, above=0)
        if taken := sorted({"model", "messages", "stream"}.intersection(extra_body or ())):
            raise ValueError(f"The judge sets {taken} itself. Remove that from `extra_body`.")
        super().__init__(self._scores, name, weight, timeout=total_timeout + SPARE_SECONDS)
        self._worst = float(max(score_range) if weight < 0 else min(score_range))
        self._check_unscored(unscored)
        self._model, self._rubric, self._unscored, self._range = model, rubric, unscored, score_range
        self._base_url, self._api_key, self._extra_body = base_url, api_key, dict(extra_body or {})
        self._concurrency, self._max_retries = concurrency, int(max_retries)
        self._attempt_timeout, self._total_timeout = attempt_timeout, total_timeout
        self._has_worked, self._failed_rollouts, self._failing_since = False, 0, 0.0
        self._reported: set[Failure] = set()

    def _check_unscored(self, unscored: Any) -> None:
        choices = f'Give {self._worst:g}, which is the worst verdict, or a worse number, or "group_mean".'
        if unscored is None or (isinstance(unscored, str) and unscored != "group_mean"):
            raise ValueError(f"`unscored` cannot be {unscored!r}. {choices}")
        if unscored != "group_mean":
            require_number("unscored", unscored)
            if (unscored - self._worst) * self.weight > 0:
                raise ValueError(
                    f"With `unscored={unscored}`, a bad completion would gain by making the judge fail. {choices}"
                )

    @override
    def check_arguments(self, available: Collection[str], columns: Collection[str] = ()) -> None:
        for column in judge_text.columns_in(self._rubric):
            field = f"{{{column}}}"
            if column in ("prompt", "completion"):
                raise ValueError(
                    f"Remove {field} from the rubric of `{self.name}`. The judge always sees the {column}."
                )
            if column not in columns:
                raise ValueError(
                    f"The rubric of `{self.name}` has {field}, but the data's columns are {list(columns)}."
                    f"{did_you_mean(column, columns)} To keep {field} as literal text, write {{{field}}}."
                )

    @override
    def cell_checks(self) -> Mapping[str, Callable[[Any], object]]:
        return dict.fromkeys(judge_text.columns_in(self._rubric), judge_text.cell_text)

    @override
    def inputs_from(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
        # The completions of a group share one row object, so its id identifies the group.
        return {"rubrics": [judge_text.filled(self._rubric, row) for row in rows], "groups": list(map(id, rows))}

    async def _scores(
        self,
        prompts: list[Prompt],
        completions: list[Prompt],
        rubrics: list[str],
        groups: list[int],
        log_metric: Callable[[str, float], None],
        log_extra: Callable[[str, list[str]], None],
    ) -> list[float]:
        start = time.monotonic()
        texts = zip(rubrics, prompts, completions, strict=True)
        outcomes = await self._ask_all([judge_text.question_and_code(*one, *self._range) for one in texts])
        self._watch(outcomes, start)
        for verdict, _ in outcomes:
            log_metric(f"rewards/{self.name}/failed", isinstance(verdict, Failure))
        log_extra(f"{self.name}_reply", [said for _, said in outcomes])
        grouped = groupby(range(len(groups)), groups.__getitem__)
        return [score for _, group in grouped for score in self._counted([outcomes[place][0] for place in group])]

    async def _ask_all(self, questions: list[tuple[str, str]]) -> list[Outcome]:
        outcomes: list[Outcome] = [(UNASKED, "")] * len(questions)
        waiting = iter(enumerate(questions))

        async def work() -> None:
            for place, (question, code) in waiting:
                outcomes[place] = STALLED, ""  # The outcome if `total_timeout` cancels this request.
                verdict, said = await self._ask(client, question, code)
                outcomes[place] = verdict, secrets.scrubbed(said)

        # A new client for each rollout keeps the judge picklable and safe to fork.
        async with self._client() as client:
            with suppress(TimeoutError):
                async with asyncio.timeout(self._total_timeout), asyncio.TaskGroup() as workers:
                    for _ in range(self._concurrency):
                        workers.create_task(work())
        return outcomes

    def _client(self) -> Any:
        openai, seconds = _openai(), self._attempt_timeout

        class Bounded(openai.DefaultAsyncHttpxClient):  # type: ignore[name-defined]
            """Limits an attempt's total time. The usual timeout restarts at each byte, and servers may send spaces."""

            async def send(self, request: Any, **options: Any) -> Any:
                try:
                    async with asyncio.timeout(seconds):
                        return await super().send(request, **options)
                except TimeoutError:
                    library = import_module(type(request).__module__.partition(".")[0])  # httpx or httpx2.
                    raise library.ReadTimeout("The attempt took too long.", request=request) from None

        # A key that was read from a file may end in a line break, which no header can hold.
        key = (self._api_key or os.environ.get("OPENAI_API_KEY", "")).strip()
        secrets.remember({"api_key": key, "base_url": self._base_url, "extra_body": self._extra_body})  # Per process.
        options = {"base_url": self._base_url, "max_retries": self._max_retries, "timeout": seconds}
        return openai.AsyncOpenAI(api_key=key or "none", http_client=Bounded(), **options)

    async def _ask(self, client: Any, question: str, code: str) -> Outcome:
        openai = _openai()
        messages = [{"role": "user", "content": question}]  # Some models' templates refuse a system message.
        try:
            answer = await client.chat.completions.create(
                model=self._model, messages=messages, extra_body=self._extra_body
            )
        except openai.APITimeoutError:
            return STALLED, ""
        except openai.APIConnectionError as error:
            return UNREACHABLE, str(error.__cause__ or error)
        except openai.APIStatusError as error:
            return BY_STATUS.get(error.status_code, BROKEN if error.status_code >= 500 else REFUSED), str(error)
        except Exception as error:  # For example, broken JSON. Only this completion loses its verdict.
            return CLIENT_FAILED, f"{type(error).__name__}: {error}"
        try:
            choice = answer.choices[0]
            reply = choice.message.content or ""
            verdict = judge_text.verdict_in(reply, code, *self._range)
        except (AttributeError, LookupError, TypeError):  # The client does not check the form of an answer.
            return NOT_A_CHAT, str(answer)
        if choice.finish_reason in ("length", "content_filter"):  # A final 1 may be the start of a 10.
            return CUT_OFF, reply
        return NO_VERDICT if verdict is None else verdict, reply

    def _counted(self, group: list[float | Failure]) -> list[float]:
        if self._unscored != "group_mean":
            return [self._unscored if isinstance(one, Failure) else one for one in group]
        scores = [one if not isinstance(one, Failure) else None if one.is_outage else self._worst for one in group]
        mean = fmean([score for score in scores if score is not None] or [self._worst])
        return [mean if score is None else score for score in scores]

    def _watch(self, outcomes: list[Outcome], start: float) -> None:
        """Warn once about each kind of failure, and stop a run that gets no verdicts."""
        failures = [(verdict, said) for verdict, said in outcomes if isinstance(verdict, Failure)]
        counts, examples = Counter(failure for failure, _ in failures), dict(failures)

        def explained(failure: Failure) -> str:
            said = f" The last reply or error was {examples[failure][-MOST_QUOTED:]!r}." if examples[failure] else ""
            return f"{failure.cause}. {failure.fix}{said}"

        judge = secrets.scrubbed(f"{self._model} at {self._base_url}")
        if len(failures) < len(outcomes):
            self._has_worked, self._failed_rollouts = True, 0
        else:
            self._failing_since = self._failing_since if self._failed_rollouts else start
            self._failed_rollouts += 1
            # Unsent requests are only a result of other failures, so prefer to report those failures.
            usual = max(counts, key=lambda failure: (failure is not UNASKED, counts[failure]))
            signs = [self._failed_rollouts >= OUTAGE_ROLLOUTS, time.monotonic() - self._failing_since >= OUTAGE_SECONDS]
            if all(signs) if self._has_worked else any(signs) or usual.is_setup:
                span = f"{self._failed_rollouts} rollouts in a row" if self._failed_rollouts > 1 else "a whole rollout"
                self._failed_rollouts = 0
                raise RuntimeError(f"{judge} gave no verdict in {span}, because {explained(usual)}")
        for failure in [failure for failure in counts if failure not in self._reported]:
            self._reported.add(failure)
            warnings.warn(
                f"The reward `{self.name}` has no verdict on {counts[failure]} of {len(outcomes)} completions, because"
                f" {explained(failure)} The metric `rewards/{self.name}/failed` tracks further failures.",
                stacklevel=1,
            )


def _openai() -> Any:
    try:
        return import_module("openai")
    except ImportError as error:
        raise ImportError("A Judge needs the `openai` client. Run `pip install 'grpo-lightning[judge]'`.") from error
