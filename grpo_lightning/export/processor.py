"""The files that make a vision-language model read images as it did in training."""

import copy
import json
import shutil
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from grpo_lightning.export.base import StoredBase

if TYPE_CHECKING:
    from grpo_lightning.policy.loading import ModelSource

# Servers do not start a model that has a vision tower without these.
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
# A processor prefers this to the tokenizer's template.
OWN_TEMPLATE_FILE = "chat_template.json"


def processor_of(source: "ModelSource") -> Any:
    """A run on text has not needed it, so one that cannot be loaded here must not cost that run its export."""
    if not getattr(source.config, "vision_config", None):
        return None
    try:
        return source.processor
    except (ImportError, OSError, ValueError) as error:
        if source.processor_kwargs:
            raise
        reason = " ".join(str(error).split())
        warnings.warn(f"The export gets the base's processor files as they are, because: {reason:.200}", stacklevel=1)
        return None


def write_processor(processor: Any, tokenizer: Any, folder: Path) -> None:
    """With `tokenizer`, as it was trained, and its chat template too unless only the processor's shows images."""
    from grpo_lightning._common.images import IMAGE_PART  # A model for text alone never needs these.
    from grpo_lightning.policy.chat_template import ChatTemplate

    processor, own = copy.copy(processor), processor.chat_template
    processor.tokenizer = processor.tokenizer if tokenizer is None else tokenizer
    processor.chat_template = processor.tokenizer.chat_template
    processor.save_pretrained(str(folder))
    shown = ChatTemplate(processor.tokenizer).trial([{"role": "user", "content": [IMAGE_PART, "text"]}])
    if isinstance(own, str) and str(getattr(processor, "image_token", "")) not in shown:
        (folder / OWN_TEMPLATE_FILE).write_text(json.dumps({"chat_template": own}))


def copy_processor(model: Any, folder: Path) -> None:
    """From the files of `model`'s base."""
    for filename in PROCESSOR_FILES if hasattr(getattr(model, "config", None), "vision_config") else ():
        if path := StoredBase(model).file(filename):
            shutil.copyfile(path, folder / filename)
