"""Loads a model's processor, for images."""

import json
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from transformers import AutoProcessor
from transformers.utils import cached_file, is_torchvision_available

from grpo_lightning._compat.transformers import NONE_IF_MISSING, SavedSettings, accepting_saved_settings

PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")


def load_processor(name: str, hub_options: Mapping[str, Any], trust: bool, options: Mapping[str, Any]) -> Any:
    """Load the processor of the model `name`. `options` override its settings, such as `do_image_splitting`."""
    with ExitStack() as stack:
        parts = {}
        if not is_torchvision_available():  # Only the video processor needs torchvision, and videos are never used.
            stack.enter_context(accepting_saved_settings())
            parts["video_processor"] = SavedSettings(_video_settings(name, hub_options))
        processor = AutoProcessor.from_pretrained(name, trust_remote_code=trust, **hub_options, **parts, **options)
    if not hasattr(processor, "image_processor") or not hasattr(processor, "image_token"):
        raise ValueError(f"{name} has no processor for images. Pass the model's processor as `tokenizer`")
    vars(processor.image_processor).pop("video_processor", None)
    processor.tokenizer.init_kwargs.pop("video_processor", None)
    known = processor.image_processor.valid_kwargs.__annotations__
    if unknown := sorted(options.keys() - known.keys()):
        raise ValueError(f"`processor_kwargs` has {unknown}, but {type(processor).__name__} takes only {sorted(known)}")
    return processor


def _video_settings(name: str, hub_options: Mapping[str, Any]) -> dict[str, Any]:
    """The video processor's saved settings. They are kept so that an export includes them."""

    def read(filename: str) -> dict[str, Any]:
        path = cached_file(name, filename, **NONE_IF_MISSING, **hub_options)
        return json.loads(Path(path).read_bytes()) if path else {}

    joint = read("processor_config.json").get("video_processor")
    return joint or read("video_preprocessor_config.json") or read("preprocessor_config.json")
