"""A tokenizer of bytes, chat templates of the shapes that today's models use, and runs on scripted completions."""

from types import SimpleNamespace

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from grpo_lightning import Sampling
from grpo_lightning.engines import Completion
from tests import tiny
from tests.runs import fit, grpo, prompts

MARKERS = ["<open>", "<shut>", "<over>", "<body>", "<lane>", "<aside>", "</aside>"]
PARTS = "{% for part in m.content %}{% if part.type == 'text' %}{{ part.text }}{% endif %}{% endfor %}"


def template(content="{{ m.content }}", end="<shut>", opening="", messages="messages"):
    return (
        f"{{% for m in {messages} %}}<open>{{{{ m.role }}}}\n{content}{end}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}<open>assistant\n{opening}{{% endif %}}"
    )


PLAIN = template()
SHAPES = {
    # Shows only strings, and drops the thinking of earlier answers.
    "qwen": template("{{ m.content.split('</think>')[-1] if m.content is string else '' }}", opening="<think>\n"),
    # Trims, and prints a list as Python does.
    "llama": "{{ bos_token }}" + template("{{ m.content | trim }}"),
    # Takes both forms, and folds the system message into the first user's.
    "gemma": (
        "{% macro text(m) %}{% if m.content is string %}{{ m.content | trim }}{% else %}" + PARTS + "{% endif %}"
        "{% endmacro %}{% set skip = 1 if messages[0].role == 'system' else 0 %}"
        + template(
            "{% if skip and loop.first %}{{ text(messages[0]) }} {% endif %}{{ text(m) }}", messages="messages[skip:]"
        )
    ),
    # Adds strings, and so raises on a list.
    "phi": template("{{ '' + m.content }}"),
    # Gives an answer a lane, and the last one another end.
    "gpt-oss": template(
        "{{ '<lane>final' * (m.role == 'assistant') + '<body>' + m.content }}",
        "{{ '<over>' if loop.last and m.role == 'assistant' else '<shut>' }}",
    ),
    "parts only": template(PARTS),
}


def tokenizer(chat_template=PLAIN, special=(), **attributes):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({byte: place for place, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    built = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>", bos_token="<bos>")
    built.add_tokens([*MARKERS, *special], special_tokens=True)
    for name, value in {"chat_template": chat_template, **attributes}.items():
        setattr(built, name, value)
    return built


def model_for(words):
    return tiny.shallow(vocab_size=len(words), eos_token_id=words.eos_token_id, max_position_embeddings=1024)


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def talk(words, rows, answer="ok<eos>", rewards=(), callbacks=(), module=None, **data):
    """One step in which every completion says `answer`, up to its first stop token."""
    seen = SimpleNamespace(prompts=[])

    def watch(completions):
        seen.completion = completions[0]
        return range(len(completions))

    def generate(requests, sampling, stop_ids):
        seen.prompts += [request.prompt for request in requests]
        script = words.encode(answer, add_special_tokens=False)
        end = next((place + 1 for place, token in enumerate(script) if token in stop_ids), None)
        completion = Completion(script[:end], [0.0] * len(script[:end]), end is None)
        return [completion for request in requests for _ in request.seeds]

    options = {
        "tokenizer": words,
        "max_logprob_gap": None,
        "sampling": Sampling(num_generations=2, max_completion_length=120),
    }
    options |= {"model": model_for(words), **(module or {})}
    seen.module = grpo(rewards=[watch, *rewards], **options)
    seen.module.engine.generate = generate
    seen.trainer = fit(seen.module, prompts(rows, **data), max_steps=1, callbacks=list(callbacks))
    seen.prompt = words.decode(seen.prompts[0])
    seen.score = lambda name: seen.trainer.logger[f"rewards/{name}/mean"][0]
    return seen
