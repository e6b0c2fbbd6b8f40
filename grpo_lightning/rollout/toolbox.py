"""The functions that a model may call: the user's `tools`, an MCP server's, and an environment's public methods."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from transformers.utils import get_json_schema

from grpo_lightning._common.arguments import accepted_by, require_integer, require_number
from grpo_lightning.rewards import Reward
from grpo_lightning.rewards.background import run_in_background
from grpo_lightning.rollout.mcp_tools import MCPTools, function_for

Factory = Callable[[], Any]
Schema = dict[str, Any]
Described = tuple[Schema, Callable[..., Any]]
NOT_TOOLS = ("reset", "get_reward", "close", "answer_as_user")


@dataclass(frozen=True)
class CallLimits:
    timeout: float = 60.0
    concurrency: int = 64

    def __post_init__(self) -> None:
        require_number("tool_timeout", self.timeout, above=0)
        require_integer("tool_concurrency", self.concurrency, minimum=1)


DEFAULT_LIMITS = CallLimits()


class Toolbox:
    """Holds the tools and environment factories, and their schemas. It is falsy if there are none.

    With several environments, each row's `environment` column selects one of them.
    """

    def __init__(
        self,
        tools: Sequence[Callable[..., Any] | MCPTools] | None,
        environment_factory: Factory | Mapping[str, Factory] | None,
        limits: CallLimits,
    ) -> None:
        if not isinstance(tools or [], list | tuple):
            raise TypeError(f"`tools` must be a list of functions, not {tools!r}.")
        described = [one for tool in tools or () for one in _described(tool)]
        self._tools = {schema["function"]["name"]: function for schema, function in described}
        self._is_named = isinstance(environment_factory, Mapping) and bool(environment_factory)
        factories: Any = environment_factory if self._is_named else {"": environment_factory}
        self._factories: dict[str, Factory] = dict(factories)
        self._kinds = {name: _kind_made_by(factory) for name, factory in factories.items() if environment_factory}
        shared = [schema for schema, _ in described]
        self._schemas = {name: _by_name([*shared, *_method_schemas(self._kinds.get(name))]) for name in factories}
        self.limits = limits
        if not self and limits != DEFAULT_LIMITS:
            raise ValueError(
                "`tool_timeout` and `tool_concurrency` have no effect without `tools` or an `environment_factory`."
                " Pass one of those, or remove these options."
            )

    def __bool__(self) -> bool:
        return bool(self._tools or self._kinds)

    @property
    def has_environments(self) -> bool:
        return bool(self._kinds)

    @property
    def all_schemas(self) -> list[Schema]:
        return list({name: one for own in self._schemas.values() for name, one in own.items()}.values())

    def rewards(self) -> list[Reward]:
        """One reward for each environment class that has `get_reward`."""
        kinds = dict.fromkeys(kind for kind in self._kinds.values() if hasattr(kind, "get_reward"))
        return [Reward(partial(_rewards_from, kind), name=kind.__name__) for kind in kinds]

    def check_rows(self, rows: Iterable[Mapping[str, Any]]) -> None:
        for row in rows:
            if isinstance(row["prompt"], str):
                raise ValueError(
                    "With tools or an environment, prompts must be chats, but these prompts are plain text. Set"
                    " `chat=True` in PromptDataModule."
                )
            if (kind := self._kinds.get(self._name(row))) is not None:
                try:
                    inspect.signature(kind.reset).bind(None, **self._reset_arguments(kind.reset, row, seed=0))
                except TypeError as error:
                    raise ValueError(
                        f"`{kind.__name__}.reset` cannot be called: {error}. Each of its arguments must be named"
                        f" `seed`, or after one of the data's columns: {list(row)}."
                    ) from None
            if not self._is_named:
                return

    def schemas(self, row: Mapping[str, Any]) -> dict[str, Schema]:
        """The schemas of the tools that this row can use, by tool name."""
        return self._schemas[self._name(row)]

    def new_environment(self, row: Mapping[str, Any]) -> Any:
        return self._factories[self._name(row)]()

    def reset(self, environment: Any, row: Mapping[str, Any], seed: int) -> Any:
        return environment.reset(**self._reset_arguments(environment.reset, row, seed))

    def function(self, name: str, environment: Any) -> Callable[..., Any]:
        """The tool or environment method called `name`. The name must be a key of `schemas`."""
        return self._tools.get(name) or getattr(environment, name)

    def is_plain_tool(self, name: str) -> bool:
        return name in self._tools

    def _name(self, row: Mapping[str, Any]) -> str:
        name: Any = row.get("environment") if self._is_named else ""
        if name not in list(self._factories):
            raise ValueError(f"A row's `environment` is {name!r}, but it must be one of {list(self._factories)}.")
        return name

    def _reset_arguments(self, reset: Callable[..., Any], row: Mapping[str, Any], seed: int) -> dict[str, Any]:
        columns = {name: value for name, value in row.items() if name != "environment" or not self._is_named}
        if "seed" in inspect.signature(reset).parameters:
            columns.setdefault("seed", seed % 2**32)  # `numpy.random.seed` takes only 32 bits.
        return accepted_by(reset, columns)


def schemas_of(tools: Iterable[Callable[..., Any] | MCPTools | Schema]) -> list[Schema]:
    """The JSON schemas that describe `tools` to a chat template, in order. A schema in `tools` is kept unchanged."""
    schemas: list[Schema] = []
    for tool in tools:
        schemas += [tool] if isinstance(tool, dict) else [schema for schema, _ in _described(tool)]
    return schemas


def _kind_made_by(factory: Factory) -> Any:
    if not callable(factory):
        raise TypeError(
            f"`environment_factory` must make a new environment each time it is called, but it is {factory!r}. Pass"
            " the class itself, or a function that returns an instance."
        )
    kind = factory if isinstance(factory, type) else _kind_of_a_trial(factory)
    if not callable(getattr(kind, "reset", None)):
        raise TypeError(f"The environment {kind.__name__} needs a method `reset(self, **columns)`.")
    return kind


def _kind_of_a_trial(factory: Factory) -> type:
    """Find out which class `factory` returns, by creating one environment and closing it."""
    environment = factory()
    with suppress(Exception):  # The environment was never reset, so `close` may fail.
        if inspect.isawaitable(closing := environment.close()):
            run_in_background(closing).result(DEFAULT_LIMITS.timeout)
    return type(environment)


def _described(tool: Callable[..., Any] | MCPTools) -> list[Described]:
    if isinstance(tool, MCPTools):
        return [(schema, function_for(tool, schema)) for schema in tool.schemas]
    if not hasattr(tool, "__name__") or not callable(tool):
        raise TypeError(f"A tool must be a function or a method, or an `MCPTools` object, not {tool!r}.")
    return [(_schema(tool.__name__, tool), tool)]


def _method_schemas(kind: type | None) -> list[Schema]:
    methods = inspect.getmembers(kind, inspect.isfunction) if kind else []
    return [_schema(name, method) for name, method in methods if name not in NOT_TOOLS and not name.startswith("_")]


def _schema(name: str, function: Callable[..., Any]) -> Schema:
    try:
        schema = get_json_schema(function)
    except Exception as error:
        raise ValueError(
            f"The tool `{name}` cannot be described to the model: {error}. A tool needs type hints, and a docstring"
            " with `Args:`. If this is an environment's method and not meant as a tool, start its name with `_`."
        ) from None
    schema["function"]["name"] = name  # A method may be an alias of another.
    return schema


def _by_name(schemas: Sequence[Schema]) -> dict[str, Schema]:
    named = {}
    for schema in schemas:
        if (name := schema["function"]["name"]) in named:
            raise ValueError(
                f"Two tools are called `{name}`. Rename one of them. If one comes from an MCP server, you can leave"
                " it out with the option `only` of MCPTools."
            )
        named[name] = schema
    return named


def _rewards_from(kind: type, environments: list[Any], environment_rewards: list[Any]) -> list[Any]:
    return [
        reward if type(one) is kind else None for one, reward in zip(environments, environment_rewards, strict=True)
    ]
