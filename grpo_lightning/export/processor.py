"""Writes the processor's files, so that an exported vision-language model reads images as it did in training."""

import copy
import json
import shutil
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from grpo_lightning.export.base import StoredBase

if TYPE_CHECKING:
    from grpo_lightning.policy.loading import ModelSource

# Inference servers need these files to start a model that has a vision tower.
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
# If this file exists, a processor uses its chat template in place of the tokenizer's.
OWN_TEMPLATE_FILE = "chat_template.json"


def processor_of(source: "ModelSource") -> Any:
    """The model's processor, or None. A text-only run never loaded it, so a failure to load it is only a warning."""
    if not getattr(source.config, "vision_config", None):
        return None
    try:
        return source.processor
    except (ImportError, OSError, ValueError) as error:
        if source.processor_kwargs:
            raise
        reason = " ".join(str(error).split())
        warnings.warn(
            f"The export gets a copy of the base's processor files, because the processor did not load: {reason:.200}",
            stacklevel=1,
        )
        return None


def write_processor(processor: Any, tokenizer: Any, folder: Path) -> None:
    """Save the processor with the run's tokenizer and chat template.

    If the run's template cannot show images, the processor keeps its original template.
    """
    from grpo_lightning._common.images import IMAGE_PART  # Imported here because text-only models do not need them.
    from grpo_lightning.policy.chat_template import ChatTemplate

    processor, own = copy.copy(processor), processor.chat_template
    processor.tokenizer = processor.tokenizer if tokenizer is None else tokenizer
    processor.chat_template = processor.tokenizer.chat_template
    processor.save_pretrained(str(folder))
    shown = ChatTemplate(processor.tokenizer).trial([{"role": "user", "content": [IMAGE_PART, "text"]}])
    if isinstance(own, str) and str(getattr(processor, "image_token", "")) not in shown:
        (folder / OWN_TEMPLATE_FILE).write_text(json.dumps({"chat_template": own}))


def copy_processor(model: Any, folder: Path) -> None:
    """Copy the processor's files from the folder that `model` was loaded from."""
    for filename in PROCESSOR_FILES if hasattr(getattr(model, "config", None), "vision_config") else ():
        if path := StoredBase(model).file(filename):
            shutil.copyfile(path, folder / filename)
