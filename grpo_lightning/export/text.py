"""Writes the tokenizer, chat template and stop tokens, so that an export handles text as the model did in training."""

import copy
from pathlib import Path
from typing import TYPE_CHECKING, Any

from transformers import GenerationConfig, ProcessorMixin
from transformers.utils import GENERATION_CONFIG_NAME

from grpo_lightning.export.processor import copy_processor, write_processor

if TYPE_CHECKING:
    from grpo_lightning.checkpoint_io.schema import TextSettings


def write_text_files(
    model: Any,
    generation: GenerationConfig | None,
    tokenizer: Any,
    processor: Any,
    text: "TextSettings | None",
    folder: Path,
) -> None:
    if generation is not None:
        generation = copy.deepcopy(generation)
        declared: Any = generation.eos_token_id
        declared = [] if declared is None else [declared] if isinstance(declared, int) else list(declared)
        if text and (added := [token for token in text["stop_token_ids"] if token not in declared]):
            generation.eos_token_id = [*declared, *added]
        generation.to_json_file(folder / GENERATION_CONFIG_NAME)
    if tokenizer is not None:
        if text and text["chat_template"]:
            tokenizer = copy.deepcopy(tokenizer)
            tokenizer.chat_template = text["chat_template"]
        tokenizer.save_pretrained(str(folder))
    if processor is not None:
        write_processor(processor, tokenizer, folder)
    elif not isinstance(tokenizer, ProcessorMixin):
        copy_processor(model, folder)
