"""Reads an adapter's base model from disk. The users of an export get that version, not the one in memory."""

import copy
import json
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id
from safetensors import safe_open
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from grpo_lightning._common.models import auto_class_for, decoder_name
from grpo_lightning._compat.transformers import NONE_IF_MISSING


def is_hub_id(name: str) -> bool:
    """Whether a model's `name_or_path` is the id of a repository on the Hub, as opposed to a local folder."""
    try:
        validate_repo_id(name)
    except HFValidationError:
        return False
    return not Path(name).is_dir()


class StoredBase:
    """The files that `model` was loaded from. Nothing is downloaded, and weights are read one at a time on request."""

    def __init__(self, model: Any, revision: str | None = None) -> None:
        self._model, self.name, self._revision = model, model.name_or_path, revision

    def file(self, filename: str) -> Path | None:
        options = {"revision": self._revision, "local_files_only": True, **NONE_IF_MISSING}
        try:
            path = cached_file(self.name, filename, **options) if self.name else None
        except (OSError, ValueError):  # The name is neither a folder nor a model in the Hugging Face cache.
            return None
        return Path(path) if path else None

    @property
    def has_weights(self) -> bool:
        return any(map(self.file, (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME)))

    @property
    def is_resized(self) -> bool:
        stored = self._config.get("text_config") or self._config
        return stored.get("vocab_size") not in (None, getattr(self._model.config.get_text_config(), "vocab_size", None))

    @property
    def has_wrapper(self) -> bool:
        """Whether the stored model has a vision tower that `model` was loaded without."""
        try:
            return self._wrapper_config is not None
        except (OSError, ValueError):  # The stored config needs remote code.
            return False

    def skeleton(self) -> Any:
        """The base model without weights, in the class that inference servers build.

        That class can differ from the class of `model`: for Qwen3.5, `model` may be the language model alone.
        """
        with torch.device("meta"):
            if self._wrapper_config is None:
                return type(self._model)(copy.deepcopy(self._model.config))
            return auto_class_for(self._wrapper_config).from_config(self._wrapper_config)

    @cached_property
    def renaming(self) -> tuple[str, str]:
        """The prefix of the language model's weight names in `model`, and the matching prefix in the skeleton."""
        if self._wrapper_config is None:
            return "", ""
        return f"{decoder_name(self._model)}.", f"{decoder_name(self.skeleton())}."

    def weight(self, name: str, like: Tensor) -> Tensor | None:
        """The stored weight. None if the base is not in safetensors files, or stores this weight fused with others."""
        keys = list(revert_weight_conversion(self._model, {name: like}))
        index = self.file(SAFE_WEIGHTS_INDEX_NAME)
        shards = json.loads(index.read_bytes())["weight_map"] if index else {}
        for key in (keys[0], keys[0].removeprefix(f"{self._model.base_model_prefix}.")) if len(keys) == 1 else ():
            if path := self.file(shards.get(key, SAFE_WEIGHTS_NAME)):
                with safe_open(path, "pt") as stored:
                    if key in stored.keys() and stored.get_slice(key).get_shape() == list(like.shape):  # noqa: SIM118
                        return stored.get_tensor(key)
        return None

    @cached_property
    def _config(self) -> dict[str, Any]:
        return json.loads(path.read_bytes()) if (path := self.file("config.json")) else {}

    @cached_property
    def _wrapper_config(self) -> PreTrainedConfig | None:
        own = self._model.config
        if self._config.get("model_type", own.model_type) == own.model_type or not self._model.can_generate():
            return None
        config = AutoConfig.from_pretrained(str(self.file("config.json")), trust_remote_code=False)
        config.get_text_config().vocab_size = own.vocab_size
        return None if auto_class_for(config) is AutoModelForCausalLM else config
