"""The options of sampling."""

from dataclasses import dataclass

from grpo_lightning._common.arguments import require_integer, require_number
from grpo_lightning._common.unknown_options import explains_unknown_options


@explains_unknown_options
@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How completions are sampled. Names and defaults are TRL's, and a checkpoint's own settings never apply.

    Args:
        num_generations: Completions per prompt.
        max_completion_length: The most tokens in a completion, its stop token and any tools' answers included. With
            an `agent`, the most that the model writes in an episode.
        temperature: Logits are divided by this, for sampling and for the loss.
        top_p: Sample from the fewest most likely tokens whose probabilities add up to this.
        top_k: Sample from this many most likely tokens. 0 means all.
        min_p: Sample from the tokens that are at least this share as likely as the most likely one.
        stop_strings: End a completion, or a turn of one, with the token that completes any of these.
        max_tool_calling_iterations: The most turns whose tool calls are answered. The length limit applies anyway.
        suppress_tokens: The ids of tokens that are never sampled. In a run with images, their placeholders are added.
        max_turns: The most times that the model replies in one episode of an agent, of tools or of an environment.
    """

    num_generations: int = 8
    max_completion_length: int = 512
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float | None = None
    stop_strings: list[str] | None = None
    max_tool_calling_iterations: int | None = None
    suppress_tokens: list[int] | None = None
    max_turns: int | None = None

    def __post_init__(self) -> None:
        require_integer("num_generations", self.num_generations, minimum=1)
        require_integer("max_completion_length", self.max_completion_length, minimum=1)
        require_number("temperature", self.temperature, above=0)
        require_number("top_p", self.top_p, above=0, maximum=1)
        require_integer("top_k", self.top_k, minimum=0)
        if self.min_p is not None:
            require_number("min_p", self.min_p, minimum=0, maximum=1)
        strings = [] if self.stop_strings is None else self.stop_strings
        if not isinstance(strings, list | tuple) or not all(isinstance(text, str) and text for text in strings):
            raise ValueError(f"`stop_strings` must be a list of texts that are not empty, not {strings!r}.")
        object.__setattr__(self, "stop_strings", list(strings) or None)
        if self.max_tool_calling_iterations is not None:
            require_integer("max_tool_calling_iterations", self.max_tool_calling_iterations, minimum=0)
        if self.max_turns is not None:
            require_integer("max_turns", self.max_turns, minimum=1)
        if self.suppress_tokens is not None:
            if not isinstance(self.suppress_tokens, list | tuple):
                raise ValueError(f"`suppress_tokens` must be a list of token ids, not {self.suppress_tokens!r}.")
            for token in self.suppress_tokens:
                require_integer("suppress_tokens", token, minimum=0)
            object.__setattr__(self, "suppress_tokens", list(map(int, self.suppress_tokens)) or None)
