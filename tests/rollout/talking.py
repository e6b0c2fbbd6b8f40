"""A tokenizer in which whole tool calls are single tokens, so that a random model makes them."""

import json

from grpo_lightning import Sampling
from grpo_lightning._common.seeds import Stream, derive_seed
from grpo_lightning.engines import Completion
from tests import tiny
from tests.runs import grpo, prompts


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


SWAPS = {
    "a": call("double", number=4),
    "b": call("double", number=61),
    "c": call("absent"),
    "d": "<tool_call>{</tool_call>",
}
VOCABULARY = [SWAPS.get(token, token) for token in tiny.VOCABULARY]
# This template shows only the start of a message, which keeps a tool's error messages short.
TEMPLATE = (
    "<bos>{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}"
    "{% for m in messages %}<{{ 'user' if m.role == 'tool' else m.role }}>{{ m.content[:10] }}"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
SAMPLING = Sampling(num_generations=3, max_completion_length=60)
CHATS = [tiny.chat(str(number * 7)) for number in range(7)]


def double(number: int) -> int:
    """Doubles.

    Args:
        number: What to double.
    """
    return 2 * number


def talker(model=None, rewards=None, **options):
    defaults = {
        "tokenizer": tiny.tokenizer(VOCABULARY, chat_template=TEMPLATE),
        "tools": [double],
        "sampling": SAMPLING,
    }
    return grpo(model or tiny.model(), **({"rewards": rewards} if rewards is not None else {}), **defaults | options)


def chats(rows=CHATS, **options):
    return prompts(rows, **options)


def written(token_ids):
    """Which tokens of a completion are the model's. An answer runs from the end of a turn to the start of the next."""
    is_own, marks, assistant = True, [], tiny.VOCABULARY.index("<assistant>")
    for token in token_ids:
        marks.append(is_own)
        is_own = token not in (tiny.EOS, tiny.END) if is_own else token == assistant
    return marks


def scripted(module, *turns):
    """Makes every completion say `turns`, and then nothing. Returns the requests that the engine got."""
    requests_seen, later_seeds = [], {}
    module.max_logprob_gap = None

    def generate(requests, sampling, stop_ids):
        requests_seen.append(requests)
        return [complete(request, seed) for request in requests for seed in request.seeds]

    def complete(request, seed):
        """An episode's first turn has the episode's seed, from which those of its later turns follow."""
        episode, turn = later_seeds.get(seed, (seed, 0))
        later_seeds[derive_seed(episode, Stream.TURNS, turn + 1)] = episode, turn + 1
        text = (turns[turn] if turn < len(turns) else "") + module.tokenizer.eos_token
        token_ids = module.tokenizer.encode(text, add_special_tokens=False)
        return Completion(token_ids, [0.0] * len(token_ids), False)

    module.engine.generate = generate
    return requests_seen
