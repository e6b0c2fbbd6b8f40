"""From a hub id, a folder or a built model to a policy or a reward model."""

import os
import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_warn
from peft import PeftConfig, PeftModel
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    PreTrainedConfig,
    PreTrainedModel,
    ProcessorMixin,
)
from transformers.utils import cached_file

from grpo_lightning._common import secrets
from grpo_lightning._common.arguments import require_choice
from grpo_lightning._common.images import IMAGE_PART
from grpo_lightning._common.models import auto_class_for, causal_lm, tower_parameters
from grpo_lightning._compat.transformers import NONE_IF_MISSING
from grpo_lightning.policy import quantization
from grpo_lightning.policy.adapters import SavedAdapter, add_adapter
from grpo_lightning.policy.chat_template import ChatTemplate
from grpo_lightning.policy.processors import PROCESSOR_FILES, load_processor
from grpo_lightning.policy.vision import Vision

# The options of `from_pretrained` that say where files come from, and so apply to the config and tokenizer too.
HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")
# Earlier versions of transformers saved these, which are computed and never learned.
OLD_CONSTANTS = re.compile(r"\.(masked_bias|(attn|attention)\.bias|causal_mask|position_ids|inv_freq)$")
# Weights that a classifier's checkpoint often keeps from the model that it was made of.
SPARE_IN_CLASSIFIERS = re.compile(r"(^|\.)(pooler|lm_head|cls)\.")


def context_length(config: PreTrainedConfig) -> int | None:
    """The most tokens that the model takes, if it has a limit."""
    text_config = config.get_text_config()
    for name in ("max_position_embeddings", "max_seq_len", "max_target_positions"):
        length = getattr(text_config, name, None)
        if isinstance(length, int) and length > 0:
            return length
    return None


class ModelSource:
    """Where a model comes from. Its config and tokenizer are read without its weights, so input is checked early.

    Attributes:
        has_long_rope: Whether some run has needed LongRoPE's long frequencies. Later ones then keep them.
        is_language_model_alone: Whether to leave out the class around it, because a new adapter's targets do.
        trains_tower: Whether loading leaves the vision tower trainable or freezes it. With None, it does neither.
        vision: Set once some run has had images.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | nn.Module,
        tokenizer: Any,
        init_kwargs: Mapping[str, Any],
        trust_remote_code: bool,
        auto_class: Any = AutoModelForCausalLM,
        processor_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        self._auto_class, self._is_policy = auto_class, auto_class is AutoModelForCausalLM
        if isinstance(model, str | os.PathLike):
            self.built, self.name = None, os.path.expanduser(model)  # noqa: PTH111 (a hub id is no path)
        elif isinstance(causal_lm(model), PreTrainedModel) and causal_lm(model).can_generate() == self._is_policy:
            self.built, self.name = model, causal_lm(model).name_or_path
            if tokenizer is None:
                raise ValueError("A built model needs its tokenizer too. Pass `tokenizer=`.")
            if init_kwargs:
                raise ValueError(
                    f"`model_init_kwargs` cannot change a built model. Load it with {sorted(init_kwargs)}."
                )
        else:
            raise TypeError(
                f"`model` must be a hub id, a folder or a model from `{auto_class.__name__}`, not"
                f" {type(model).__name__}."
            )
        self._processor = tokenizer if isinstance(tokenizer, ProcessorMixin) else None
        self._tokenizer = tokenizer if self._processor is None else tokenizer.tokenizer
        self.processor_kwargs = dict(processor_kwargs or {})
        if self._processor is not None and processor_kwargs:
            raise ValueError(f"`processor_kwargs` cannot change a built processor. Load it with {processor_kwargs}.")
        self.vision: Vision | None = None
        self.trains_tower: bool | None = False if self.built is None else None
        self._saved_class: str | None = None
        self.has_long_rope = self.is_language_model_alone = False
        self.init_kwargs = dict(init_kwargs)
        secrets.remember(self.init_kwargs)
        given = init_kwargs.get("quantization_config")
        if self._is_policy and isinstance(given, BitsAndBytesConfig | Mapping):
            self.init_kwargs["quantization_config"] = quantization.plain_options(given)
        if isinstance(dtype := init_kwargs.get("dtype"), str):
            require_choice("dtype", dtype, ("float32", "bfloat16", "float16", "float64", "auto"))
        # Never None, at which transformers asks on the terminal.
        self.trusts_remote_code = bool(trust_remote_code or init_kwargs.get("trust_remote_code"))
        self._trust = {"trust_remote_code": self.trusts_remote_code}
        self._hub_options = {name: init_kwargs[name] for name in HUB_OPTIONS if name in init_kwargs}
        self._options_elsewhere = {
            key: x for key, x in self._hub_options.items() if key not in ("revision", "subfolder")
        }

    @property
    def location(self) -> str:
        """A name that still finds the model from another working directory. Empty if it was never saved."""
        return absolute(self.name)

    @property
    def tokenizer_location(self) -> str | None:
        is_named = isinstance(self._tokenizer, str | os.PathLike)
        return (
            absolute(os.fspath(self._tokenizer) if is_named else getattr(self._tokenizer, "name_or_path", "")) or None
        )

    @property
    def base_options(self) -> dict[str, Any]:
        """What another loader needs, beside the base's name, to find the same files."""
        options = self._base(self._hub_options)[1] | self._trust
        return {name: value for name, value in options.items() if value}

    @property
    def has_adapter(self) -> bool:
        return isinstance(self.built, PeftModel) or self.saved_adapter is not None

    @cached_property
    def config(self) -> PreTrainedConfig:
        if self.built is not None:
            return causal_lm(self.built).config
        name, options = self._loading_options()
        config, unused = AutoConfig.from_pretrained(name, return_unused_kwargs=True, **_without_dtype(options))
        if unused.get("quantization_config"):
            config.quantization_config = unused["quantization_config"]
        return config

    @cached_property
    def tokenizer(self) -> Any:
        if isinstance(self._tokenizer, str | os.PathLike):
            return AutoTokenizer.from_pretrained(self._tokenizer, **self._options_elsewhere, **self._trust)
        if self._tokenizer is not None:
            return self._tokenizer
        has_its_own = self._has_file("tokenizer_config.json")
        name, options = (self.name, self._hub_options) if has_its_own else self._base(self._hub_options)
        return AutoTokenizer.from_pretrained(name, **options, **self._trust)

    @cached_property
    def processor(self) -> Any:
        """The one that was given, or else the first that is saved with the tokenizer, the adapter or the base."""
        if self._processor is not None:
            return self._processor
        places = [(self.tokenizer_location, self._options_elsewhere)]
        if self.name and (self.built is None or Path(self.name).is_dir() or "/" in self.name):
            places += [(self.name, self._hub_options), self._base(self._hub_options)]
        for name, options in places:
            if name and any(cached_file(name, file, **NONE_IF_MISSING, **options) for file in PROCESSOR_FILES):
                return load_processor(name, options, self.trusts_remote_code, self.processor_kwargs)
        return None

    def use_vision(self) -> Vision:
        """For a prompt with images. An error continues a sentence about that prompt."""
        if self.vision is None:
            has_tower = getattr(self.config, "vision_config", None) and hasattr(self.config, "image_token_id")
            if not has_tower:
                raise ValueError(
                    f"it has images, and a {self.config.model_type} model takes only text. Use a vision-language model,"
                    " or rename the column if it is meant for the rewards alone"
                )
            if self.built is None and self.auto_class is not auto_class_for(self.config):
                raise ValueError(
                    "it has images, but the adapter or the checkpoint is for the language model without its vision"
                    " tower. Name the adapter's targets as the whole model does, with `language_model.layers`"
                )
            if self.processor is None:
                raise ValueError("it has images, and no processor is saved with the model. Pass one as `tokenizer`")
            self.vision = Vision(self.processor, self.config, self.processor_kwargs)
            # Some models keep a template for text alone with the tokenizer, and the whole one with the processor.
            shown = ChatTemplate(self.tokenizer).trial([{"role": "user", "content": [IMAGE_PART, "text"]}])
            if str(self.processor.image_token) not in shown and self.processor.chat_template:
                self.tokenizer.chat_template = self.processor.chat_template
                if self._tokenizer is not None:
                    rank_zero_warn("The tokenizer's chat template shows no images, so it is given the processor's.")
        return self.vision

    @property
    def vocabulary_size(self) -> int:
        grown = self.saved_adapter.vocabulary_size if self.saved_adapter else None
        return grown or self.config.get_text_config().vocab_size

    @property
    def auto_class(self) -> Any:
        """That of the class which the model's files name, unless other weights are for its language model alone."""
        named = auto_class_for(self.config) if self._is_policy else self._auto_class
        if named is self._auto_class or type(self.config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
            return named
        if self._saved_class is not None:
            is_whole = self._saved_class in (self.config.architectures or ())
        else:
            names = self.saved_adapter.shapes if self.saved_adapter else ["language_model."]
            is_whole = not self.is_language_model_alone and any("language_model." in name for name in names)
        return named if is_whole else self._auto_class

    def continue_from(self, model_class: str | None) -> None:
        """Load the model as a checkpoint's run did. One that names no class used `AutoModelForCausalLM`."""
        self._saved_class = model_class or AutoModelForCausalLM.__name__

    def load(self) -> nn.Module:
        if self.built is not None:
            return self.built
        name, options = self._loading_options()
        if "torch_dtype" not in options:
            # The default dtype is fp32 unless the Trainer's precision says otherwise. transformers would take the
            # checkpoint's, which is mostly bf16 and too coarse to train.
            options.setdefault("dtype", torch.get_default_dtype())
        # On a GPU, transformers would download compiled kernels from the hub, and fail where it has no network.
        options.setdefault("use_kernels", "kernel_config" in options)
        model, report = self.auto_class.from_pretrained(name, output_loading_info=True, **options)
        self._check_all_loaded(name, report)
        return self.saved_adapter.put_on(model, is_trainable=self._is_policy) if self.saved_adapter else model

    def _check_all_loaded(self, name: str, report: Mapping[str, Any]) -> None:
        """transformers only logs these, and goes on with random weights."""
        missing = [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]
        missing = [key for key in missing if not (self.saved_adapter and self.saved_adapter.brings(key))]
        unused = [key for key in report["unexpected_keys"] if not OLD_CONSTANTS.search(key)]
        unused = [key for key in unused if self._is_policy or not SPARE_IN_CLASSIFIERS.search(key)]
        if missing and not self._is_policy:
            raise ValueError(
                f"{name} has no `{min(missing)}`, so it would give random scores. Use a trained sequence classifier."
            )
        # A run that is under way has already done without the unused ones.
        if missing or (unused and self._saved_class is None):
            faults = {"lacks {} weights, such as `{}`": missing, "has {} unused weights, such as `{}`": unused}
            found = ", and ".join(fault.format(len(keys), min(keys)) for fault, keys in faults.items() if keys)
            raise ValueError(
                f"The model in {name} {found}, so the run would not start from it. Save it again with"
                " `save_pretrained`, from the model without any wrapper. If this is meant, load it yourself and pass"
                " the built model."
            )

    def _loading_options(self) -> tuple[str, dict[str, Any]]:
        # An adapter brings a classifier's head, but does not record its size.
        head = {"num_labels": 1} if self.saved_adapter and not self._is_policy else {}
        options = head | self.init_kwargs | self._trust
        if isinstance(plain := options.get("quantization_config"), dict):
            options["quantization_config"] = BitsAndBytesConfig(**plain)
        return self._base(options)

    @cached_property
    def saved_adapter(self) -> SavedAdapter | None:
        if self.built is not None:
            return None
        if self._has_file("adapter_config.json"):
            return SavedAdapter(self.name, self._hub_options)
        return None

    def _base(self, options: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
        """The name of the base weights, and `options` as they apply to them."""
        if not self.saved_adapter:
            return self.name, dict(options)
        if not self.saved_adapter.config.base_model_name_or_path:
            raise ValueError(
                f"The adapter in {self.name!r} does not name its base model. Load it with"
                " `PeftModel.from_pretrained(base, folder, is_trainable=True)` and pass that as `model`."
            )
        located = {"revision": self.saved_adapter.config.revision, "subfolder": ""}
        return self.saved_adapter.config.base_model_name_or_path, {**options, **located}

    def _has_file(self, filename: str) -> bool:
        if Path(self.name).is_file() or (self.name.startswith((".", "/")) and not Path(self.name).is_dir()):
            raise FileNotFoundError(f"There is no folder {self.name!r}. `model` takes a model's folder or a hub id.")
        return cached_file(self.name, filename, **NONE_IF_MISSING, **self._hub_options) is not None


def load_policy(source: ModelSource, peft_config: PeftConfig | None, adapter_seed: int) -> nn.Module:
    """The model to train, in train mode."""
    if hasattr(source.built, "peft_config") and not isinstance(source.built, PeftModel):
        raise ValueError(
            "An adapter has been put into this model, perhaps by an earlier GRPOModule. Load the model again, or pass"
            " the PeftModel that wraps it (that module's `model`)."
        )
    if peft_config is not None and source.has_adapter:
        raise ValueError("The model already has an adapter. Drop `peft_config` to train it, or merge it first.")
    model = source.load()
    if peft_config is not None:
        model = add_adapter(model, peft_config, adapter_seed, source.init_kwargs.get("revision"))
    if source.trains_tower is not None:
        _freeze_towers(model, but_vision=source.trains_tower)
    quantization.prepare_for_training(model)
    _check_trainable(model)
    return model.train()


def absolute(name: str) -> str:
    return str(Path(name).resolve()) if name and Path(name).is_dir() else name


def _without_dtype(options: Mapping[str, Any]) -> dict[str, Any]:
    """A config cannot hold the dtype "auto"."""
    return {name: value for name, value in options.items() if name not in ("dtype", "torch_dtype")}


def _freeze_towers(model: nn.Module, but_vision: bool) -> None:
    """No text goes through them, and DDP stops at a trainable weight that gets no gradient."""
    has_towers = any(getattr(causal_lm(model).config, f"{kind}_config", None) for kind in ("vision", "audio"))
    towers = set(tower_parameters(model) if has_towers else ())
    for name, parameter in model.named_parameters():
        if parameter in towers and (not but_vision or "audio" in name):
            parameter.requires_grad_(False)
    if but_vision and not any(parameter.requires_grad for parameter in towers):
        raise ValueError(
            "`train_vision_tower` is on, but no weight of a vision tower is trainable. Use a model that has one, and"
            ' give an adapter targets in it, such as "all-linear".'
        )


def _check_trainable(model: nn.Module) -> None:
    for config in model.peft_config.values() if isinstance(model, PeftModel) else ():
        if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
            raise ValueError(
                f"This {type(config).__name__} adds virtual tokens or acts on some tokens only, which is not"
                " supported. Use an adapter that changes weights, such as a plain `LoraConfig`."
            )
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise ValueError(
            "Nothing to train: every parameter is frozen. Load an adapter with `is_trainable=True`, give"
            " `peft_config` with `inference_mode=False`, or call `requires_grad_(True)` on what should learn. An"
            " adapter in a vision tower needs `train_vision_tower=True`."
        )
