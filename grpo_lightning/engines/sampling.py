"""The options of sampling."""

from dataclasses import dataclass

from grpo_lightning._common.arguments import require_integer, require_number
from grpo_lightning._common.unknown_options import explains_unknown_options


@explains_unknown_options
@dataclass(frozen=True, kw_only=True)
class Sampling:
    """The options for sampling completions.

    Options that TRL also has take TRL's names and defaults. The sampling settings in the model's own
    `generation_config` are never used.

    ```python
    sampling = Sampling(num_generations=16, max_completion_length=256, stop_strings=["</answer>"])
    module = GRPOModule("Qwen/Qwen2.5-0.5B-Instruct", rewards=[my_reward], sampling=sampling)
    ```

    Args:
        num_generations: The number of completions for each prompt.
        max_completion_length: The most tokens in a completion, including its stop token and any tool results. With an
            `agent`, it is the most tokens that the model writes in one episode.
        temperature: The logits are divided by this number, both for sampling and in the loss.
        top_p: Sample only from the most likely tokens whose probabilities add up to this number. 1 means all tokens.
        top_k: Sample only from this many of the most likely tokens. 0 means all tokens.
        min_p: Sample only from tokens whose probability is at least this fraction of the highest probability.
        stop_strings: Strings that end a completion, or one turn of an episode. The token that completes the string is
            kept.
        max_tool_calling_iterations: The most rounds of tool calls in one episode. By default only the length limit
            applies.
        suppress_tokens: The ids of tokens that are never sampled. In a run with images, the image placeholders are
            added to this list.
        max_turns: The most replies of the model in one episode with an agent, tools or an environment. By default there
            is no limit.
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
