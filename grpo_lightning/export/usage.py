"""What kind of model an export holds, and the Python code in its model card that loads and prompts it."""

import json
from dataclasses import dataclass
from typing import Any

import transformers
from peft import PeftModel
from transformers import AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerBase

from grpo_lightning._common.models import auto_class_for, causal_lm, class_name
from grpo_lightning.export.base import StoredBase

# A card may be published, so it does not show the real path of its folder.
LOCAL_NAME = 'name = "."  # The folder that holds this README.md.'
EXAMPLE_PROMPT = "What is 17 + 25?"


@dataclass(frozen=True)
class Usage:
    """How the users of an export load it.

    Attributes:
        loader: The name of the transformers class to load it with. None if transformers cannot load it alone.
        loader_options: Arguments for that class's `from_pretrained`, as Python code.
        vocabulary_size: The size to which the base's embeddings must be resized before the adapter fits.
        needs_content_parts: Whether the chat template needs a message's content as a list of parts.
    """

    is_adapter: bool
    pipeline_tag: str | None = None
    loader: str | None = None
    loader_options: str = ""
    vocabulary_size: int | None = None
    has_tokenizer: bool = False
    has_template: bool = False
    needs_content_parts: bool = False

    @classmethod
    def of(cls, model: Any, merge: bool, tokenizer: Any) -> "Usage":
        is_adapter, base = isinstance(model, PeftModel) and not merge, causal_lm(model)
        if not isinstance(base, PreTrainedModel):
            return cls(is_adapter)
        stored = StoredBase(base, model.active_peft_config.revision) if is_adapter else None
        options = ", trust_remote_code=True" if type(base).__module__.startswith("transformers_modules") else ""
        # An adapter is written for the class with the vision tower, even if it was trained without that tower.
        is_wrapped = stored is not None and stored.has_wrapper
        tag, takes_images = None, is_wrapped or hasattr(base.config, "vision_config")
        loader = class_name(base) if hasattr(transformers, class_name(base)) else None
        if base.can_generate() and not base.config.is_encoder_decoder:
            is_causal = not is_wrapped and auto_class_for(base.config) is AutoModelForCausalLM
            loader = "AutoModelForCausalLM" if is_causal else "AutoModelForImageTextToText"
            tag = "image-text-to-text" if takes_images else "text-generation"
        elif class_name(base).endswith("ForSequenceClassification"):
            tag, options = "text-classification", options + f", num_labels={base.config.num_labels}" * is_adapter
        return cls(
            is_adapter,
            pipeline_tag=tag,
            loader=None if is_adapter and not base.name_or_path else loader,
            loader_options=options,
            vocabulary_size=base.config.get_text_config().vocab_size if stored and stored.is_resized else None,
            has_tokenizer=tokenizer is not None,
            has_template=bool(getattr(tokenizer, "chat_template", None)),
            needs_content_parts=takes_images and _needs_content_parts(tokenizer),
        )

    def code(self, has_chats: bool | None, sampling: dict[str, Any]) -> str | None:
        """`sampling` holds the run's `Sampling` options. `has_chats` is None if the kind of its prompts is unknown."""
        if self.loader is None:
            return None
        generates = self.pipeline_tag in ("text-generation", "image-text-to-text")
        classes = [self.loader] + ["AutoTokenizer"] * self.has_tokenizer
        classes += ["GenerationConfig"] * (generates and self.is_adapter)
        lines = ["from peft import PeftConfig, PeftModel"] * self.is_adapter
        lines += [f"from transformers import {', '.join(sorted(classes))}", "", LOCAL_NAME]
        lines += self._loading_an_adapter(generates) if self.is_adapter else [self._load("model", "name")]
        if not self.has_tokenizer:
            return "\n".join(lines)
        trust = ", trust_remote_code=True" * ("trust_remote_code" in self.loader_options)
        note = "  # For prompts with images, use AutoProcessor." * (self.pipeline_tag == "image-text-to-text")
        lines.append(f"tokenizer = AutoTokenizer.from_pretrained(name{trust}){note}")
        if generates:
            lines += ["", *self._prompting(self.has_template if has_chats is None else has_chats, sampling)]
        elif self.pipeline_tag == "text-classification":
            lines += ["", 'print(model(**tokenizer("A text to classify.", return_tensors="pt")).logits)']
        return "\n".join(lines)

    def _prompting(self, is_chat: bool, sampling: dict[str, Any]) -> list[str]:
        if is_chat:
            content = [{"type": "text", "text": EXAMPLE_PROMPT}] if self.needs_content_parts else EXAMPLE_PROMPT
            options = 'add_generation_prompt=True, return_dict=True, return_tensors="pt"'
            lines = [f"chat = {json.dumps([{'role': 'user', 'content': content}])}"]
            lines.append(f"inputs = tokenizer.apply_chat_template(chat, {options})")
        else:
            lines = [f'inputs = tokenizer("{EXAMPLE_PROMPT}", return_tensors="pt")']
        options = f"max_new_tokens={sampling.get('max_completion_length', 64)}"
        if stop_strings := sampling.get("stop_strings"):
            options += f", stop_strings={list(stop_strings)!r}, tokenizer=tokenizer"
        lines.append(f"output = model.generate(**inputs, {options})")
        return [*lines, 'print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))']

    def _load(self, variable: str, arguments: str) -> str:
        return f"{variable} = {self.loader}.from_pretrained({arguments}{self.loader_options})"

    def _loading_an_adapter(self, generates: bool) -> list[str]:
        lines = ["config = PeftConfig.from_pretrained(name)"]
        lines.append(self._load("base", "config.base_model_name_or_path, revision=config.revision"))
        if self.vocabulary_size is not None:
            lines.append(f"base.resize_token_embeddings({self.vocabulary_size})")
        if generates:
            lines.append("base.generation_config = GenerationConfig.from_pretrained(name)  # It has the stop tokens.")
        return [*lines, "model = PeftModel.from_pretrained(base, name)"]


def with_hub_id(card: str, repo_id: str) -> str:
    """The card with code that loads the model from the Hub, and not from the card's own folder."""
    return card.replace(f"\n{LOCAL_NAME}\n", f'\nname = "{repo_id}"\n', 1)


def _needs_content_parts(tokenizer: Any) -> bool:
    """Whether the chat template drops a message whose content is a string, as those of some vision models do."""
    from grpo_lightning.policy.chat_template import ChatTemplate  # Text-only models do not need it.

    if not isinstance(tokenizer, PreTrainedTokenizerBase):  # A module may keep a processor as its `tokenizer`.
        return True
    return EXAMPLE_PROMPT not in ChatTemplate(tokenizer).trial([{"role": "user", "content": EXAMPLE_PROMPT}])
