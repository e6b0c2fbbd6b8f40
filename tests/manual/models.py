"""Tiny random models that stand in for those that the manual names."""

import re

from tests import chats, tiny, vision

HUB_ID = re.compile(r"\b(?:HuggingFaceTB|Qwen|distilbert)/[\w.-]*\w")
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
    "{% for m in messages %}<open>{{ 'user' if m.role == 'tool' else m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<eos>{% endfor %}"
    "{% if add_generation_prompt %}<open>assistant\n{% endif %}"
)


def save_all(folder):
    words = chats.tokenizer(TEMPLATE, pad_token="<eos>")
    ids = {"vocab_size": len(words), "eos_token_id": words.eos_token_id, "max_position_embeddings": 4096}
    labels = {"id2label": {0: "NEGATIVE", 1: "POSITIVE"}, "pad_token_id": words.pad_token_id}
    for kind, model in {"chat": tiny.shallow(**ids), "classifier": tiny.classifier(2, **ids, **labels)}.items():
        model.save_pretrained(folder / kind)
        words.save_pretrained(folder / kind)
    vision.saved("idefics3", folder / "vision")


def shrunk(code, folder):
    """The example on the tiny models, with a short run and short completions."""

    def stand_in(found):
        return str(folder / ("vision" if "VL" in found[0] else "classifier" if "sst-2" in found[0] else "chat"))

    code = re.sub(r"(max_steps(?:=|: | ))[\d_]+", r"\g<1>2", HUB_ID.sub(stand_in, code))
    return re.sub(r"(max_(?:completion_length|new_tokens)(?:=|: | ))[\d_]+", r"\g<1>8", code)
