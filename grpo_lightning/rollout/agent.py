"""Checks and calls the user's agent function, and turns the number that it returns into a reward."""

import copy
import inspect
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

from grpo_lightning._common.arguments import accepted_by, require_integer, require_number
from grpo_lightning.rewards.reward import as_python, name_of
from grpo_lightning.rollout.agent_policy import AgentPolicy
from grpo_lightning.rollout.episode import Episode
from grpo_lightning.rollout.transcript import sample_of
from grpo_lightning.rollout.types import Sample

DEFAULT_TIMEOUT = 600.0


@dataclass(frozen=True)
class Agent:
    """GRPOModule's `agent`, `agent_timeout` and `agent_concurrency`. The object is falsy if there is no agent."""

    function: Callable[..., Any] | None
    timeout: float
    concurrency: int | None

    def __post_init__(self) -> None:
        require_number("agent_timeout", self.timeout, above=0)
        if self.concurrency is not None:
            require_integer("agent_concurrency", self.concurrency, minimum=1)
        if not self and (self.timeout, self.concurrency) != (DEFAULT_TIMEOUT, None):
            raise ValueError(
                "`agent_timeout` and `agent_concurrency` have no effect without an `agent`. Pass an `agent`, or remove"
                " these options."
            )
        if self and (not callable(self.function) or isinstance(self.function, type)):
            raise TypeError(f"`agent` must be a function like `def agent(policy, prompt)`, not {self.function!r}.")

    def __bool__(self) -> bool:
        return self.function is not None

    @property
    def name(self) -> str | None:
        """The name of the reward that the agent may return."""
        return None if self.function is None else name_of(self.function)

    def check_columns(self, columns: Collection[str]) -> None:
        """Raise an error if the agent needs an argument that the data's columns do not provide."""
        assert self.function is not None
        row = dict.fromkeys(["prompt", *columns])
        try:
            inspect.signature(self.function).bind(None, **self.arguments(row, seed=0))
        except TypeError as error:
            raise ValueError(
                f"The agent `{self.name}` cannot be called: {error}. Its first argument must be the policy. Each other"
                f" argument must be named `seed`, or after one of the data's columns: {list(row)}."
            ) from None

    def arguments(self, row: Mapping[str, Any], seed: int) -> dict[str, Any]:
        """The agent's keyword arguments. The first parameter gets the policy, so a column of that name is left out."""
        assert self.function is not None
        parameters = list(inspect.signature(self.function).parameters)
        offered = {"seed": seed % 2**32} if "seed" in parameters else {}  # `numpy.random.seed` takes only 32 bits.
        offered |= {name: value for name, value in row.items() if name not in parameters[:1]}
        return accepted_by(self.function, offered)


@dataclass
class AgentPlayer:
    """Runs the agent in one episode. All episodes of a prompt get the same `seed`."""

    agent: Agent
    episode: Episode
    policy: AgentPolicy
    row: Mapping[str, Any]
    seed: int
    is_first_step: bool
    failures: tuple[type[BaseException], ...] = (BaseException,)

    def play(self) -> Any:
        assert self.agent.function is not None
        return self.agent.function(self.policy, **copy.deepcopy(self.agent.arguments(self.row, self.seed)))

    def sample(self) -> Sample:
        reward = as_python(self.episode.result)
        if reward is not None and (not isinstance(reward, Real) or math.isinf(reward)):
            self.episode.error = TypeError(
                f"The agent `{self.agent.name}` returned {reward!r:.80}. Return a finite number as the reward, or"
                " return None. The agent need not return the model's text: reward functions get that text anyway."
            )
            if self.is_first_step:  # In a later step this is a rare bug in the agent, so only its episode fails.
                raise self.episode.error
            reward = None
        sample = sample_of(self.episode, self.row["prompt"], self.policy.completion())
        return replace(sample, agent_reward=None if reward is None else float(reward))
