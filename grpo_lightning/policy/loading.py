"""Loads a policy, a teacher or a reward model from a hub id, a folder or a model object."""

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
from grpo_lightning.policy.wrong_names import explaining_wrong_name

# The options of `from_pretrained` that say where files come from, and so apply to the config and tokenizer too.
HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")
# Earlier versions of transformers saved these constants among the weights.
OLD_CONSTANTS = re.compile(r"\.(masked_bias|(attn|attention)\.bias|causal_mask|position_ids|inv_freq)$")
# Unused weights that a classifier's checkpoint often keeps from its base model.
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
    """Where a model comes from. Reads the config and tokenizer without the weights, so that input is checked early.

    Attributes:
        has_long_rope: Whether a run has needed LongRoPE's long frequencies. Later runs then keep them.
        is_language_model_alone: Whether to load a multimodal model's language model only, because a new adapter's
            `target_modules` are named for that class.
        trains_tower: True keeps the vision tower trainable, False freezes it, and None leaves it as it is.
        vision: The image processing, set once a run has had images.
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
                raise ValueError(
                    "The model was given as an object, so its tokenizer must be given too. Pass `tokenizer=`."
                )
            if init_kwargs:
                raise ValueError(
                    f"`model_init_kwargs` cannot change a built model. Pass {sorted(init_kwargs)} to your own"
                    " `from_pretrained` call instead."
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
            raise ValueError(
                f"`processor_kwargs` cannot change a built processor. Pass {processor_kwargs} to your own"
                " `from_pretrained` call instead."
            )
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
        # Always a bool, because with None transformers would prompt on the terminal.
        self.trusts_remote_code = bool(trust_remote_code or init_kwargs.get("trust_remote_code"))
        self._trust = {"trust_remote_code": self.trusts_remote_code}
        self._hub_options = {name: init_kwargs[name] for name in HUB_OPTIONS if name in init_kwargs}
        self._options_elsewhere = {
            key: x for key, x in self._hub_options.items() if key not in ("revision", "subfolder")
        }

    @property
    def location(self) -> str:
        """The model's hub id or absolute path. Empty for a model that was built in memory."""
        return absolute(self.name)

    @property
    def tokenizer_location(self) -> str | None:
        is_named = isinstance(self._tokenizer, str | os.PathLike)
        return (
            absolute(os.fspath(self._tokenizer) if is_named else getattr(self._tokenizer, "name_or_path", "")) or None
        )

    @property
    def base_options(self) -> dict[str, Any]:
        """The options that another loader, such as vLLM, needs to find the same files of the base model."""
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
        with explaining_wrong_name(name, options, self._kind_of(name)):
            config, unused = AutoConfig.from_pretrained(name, return_unused_kwargs=True, **_without_dtype(options))
        if unused.get("quantization_config"):
            config.quantization_config = unused["quantization_config"]
        return config

    @cached_property
    def tokenizer(self) -> Any:
        if isinstance(self._tokenizer, str | os.PathLike):
            with explaining_wrong_name(os.fspath(self._tokenizer), self._options_elsewhere, "tokenizer"):
                return AutoTokenizer.from_pretrained(self._tokenizer, **self._options_elsewhere, **self._trust)
        if self._tokenizer is not None:
            return self._tokenizer
        has_its_own = self._has_file("tokenizer_config.json")
        name, options = (self.name, self._hub_options) if has_its_own else self._base(self._hub_options)
        with explaining_wrong_name(name, options, self._kind_of(name)):
            return AutoTokenizer.from_pretrained(name, **options, **self._trust)

    @cached_property
    def processor(self) -> Any:
        """The processor that was given, or else the first found with the tokenizer, the adapter or the base model."""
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
        """Set up image processing, for a prompt with images. Errors say "it" for the prompt, which the caller names."""
        if self.vision is None:
            has_tower = getattr(self.config, "vision_config", None) and hasattr(self.config, "image_token_id")
            if not has_tower:
                raise ValueError(
                    f"it has images, but a {self.config.model_type} model takes only text. Use a vision-language"
                    " model, or rename the column if only the rewards should see the images"
                )
            if self.built is None and self.auto_class is not auto_class_for(self.config):
                raise ValueError(
                    "it has images, but the adapter or the checkpoint is for the language model without its vision"
                    " tower. In `target_modules`, use the whole model's layer names, which contain"
                    " `language_model.layers`"
                )
            if self.processor is None:
                raise ValueError(
                    "it has images, but no processor is saved with the model. Pass the model's processor as `tokenizer`"
                )
            self.vision = Vision(self.processor, self.config, self.processor_kwargs)
            # Some models save a text-only template with the tokenizer, and the full template with the processor.
            shown = ChatTemplate(self.tokenizer).trial([{"role": "user", "content": [IMAGE_PART, "text"]}])
            if str(self.processor.image_token) not in shown and self.processor.chat_template:
                self.tokenizer.chat_template = self.processor.chat_template
                if self._tokenizer is not None:
                    rank_zero_warn(
                        "The tokenizer's chat template shows no images, so the processor's chat template is used"
                        " instead."
                    )
        return self.vision

    @property
    def vocabulary_size(self) -> int:
        grown = self.saved_adapter.vocabulary_size if self.saved_adapter else None
        return grown or self.config.get_text_config().vocab_size

    @property
    def auto_class(self) -> Any:
        """The Auto class for the architecture that the config names.

        If an adapter or a checkpoint is for the language model alone, it is `AutoModelForCausalLM` instead.
        """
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
        """Load the same model class as a checkpoint's run did. Runs that recorded none used `AutoModelForCausalLM`."""
        self._saved_class = model_class or AutoModelForCausalLM.__name__

    def load(self) -> nn.Module:
        if self.built is not None:
            return self.built
        name, options = self._loading_options()
        if "torch_dtype" not in options:
            # Default to fp32, or to the Trainer's true precision. transformers would take the checkpoint's dtype, which
            # is usually bf16 and too coarse to train.
            options.setdefault("dtype", torch.get_default_dtype())
        # On a GPU, transformers would download compiled kernels from the Hub, which fails without a network.
        options.setdefault("use_kernels", "kernel_config" in options)
        with explaining_wrong_name(name, options, self._kind_of(name)):
            model, report = self.auto_class.from_pretrained(name, output_loading_info=True, **options)
        self._check_all_loaded(name, report)
        return self.saved_adapter.put_on(model, is_trainable=self._is_policy) if self.saved_adapter else model

    def _check_all_loaded(self, name: str, report: Mapping[str, Any]) -> None:
        """Raise for missing or unused weights. transformers only logs them, and goes on with random weights."""
        missing = [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]
        missing = [key for key in missing if not (self.saved_adapter and self.saved_adapter.brings(key))]
        unused = [key for key in report["unexpected_keys"] if not OLD_CONSTANTS.search(key)]
        unused = [key for key in unused if self._is_policy or not SPARE_IN_CLASSIFIERS.search(key)]
        if missing and not self._is_policy:
            raise ValueError(
                f"{name} has no `{min(missing)}` among its weights, so it would give random scores. Use a trained"
                " sequence classifier."
            )
        # A resumed run may have unused weights, because it has trained without them so far.
        if missing or (unused and self._saved_class is None):
            faults = {"lacks {} weights, such as `{}`": missing, "has {} unused weights, such as `{}`": unused}
            found = ", and ".join(fault.format(len(keys), min(keys)) for fault, keys in faults.items() if keys)
            raise ValueError(
                f"The model in {name} {found}, so the run would not start from it as it was saved. Save the unwrapped"
                " model again with `save_pretrained`. If the difference is intended, load the model yourself and pass"
                " the object."
            )

    def _loading_options(self) -> tuple[str, dict[str, Any]]:
        # A classifier's adapter includes the head's weights, but does not record the number of labels.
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
        """The name of the base model (the adapter's base, if there is an adapter), and `options` adjusted for it."""
        if not self.saved_adapter:
            return self.name, dict(options)
        if not self.saved_adapter.config.base_model_name_or_path:
            raise ValueError(
                f"The adapter in {self.name!r} does not name its base model. Load it with"
                " `PeftModel.from_pretrained(base, folder, is_trainable=True)` and pass that as `model`."
            )
        located = {"revision": self.saved_adapter.config.revision, "subfolder": ""}
        return self.saved_adapter.config.base_model_name_or_path, {**options, **located}

    def _kind_of(self, name: str) -> str:
        """What an error calls `name`. The user did not give a base model's name: it comes from the adapter's config."""
        return "model" if name == self.name else "adapter's base model"

    def _has_file(self, filename: str) -> bool:
        with explaining_wrong_name(self.name, self._hub_options):
            return cached_file(self.name, filename, **NONE_IF_MISSING, **self._hub_options) is not None


def load_policy(source: ModelSource, peft_config: PeftConfig | None, adapter_seed: int) -> nn.Module:
    """Load the model, add any new adapter, freeze what must not train, and return the model in train mode."""
    if hasattr(source.built, "peft_config") and not isinstance(source.built, PeftModel):
        raise ValueError(
            "An adapter has been put into this model, perhaps by an earlier GRPOModule. Load the model again. To"
            " continue training that adapter, pass its PeftModel, which is the earlier module's `model`."
        )
    if peft_config is not None and source.has_adapter:
        raise ValueError(
            "The model already has an adapter. To train that adapter, leave out `peft_config`. To add a new adapter,"
            " first merge the existing adapter into the model."
        )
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
    """The options without the dtype, because a config cannot hold the dtype "auto"."""
    return {name: value for name, value in options.items() if name not in ("dtype", "torch_dtype")}


def _freeze_towers(model: nn.Module, but_vision: bool) -> None:
    """Freeze the vision and audio towers. Text does not reach them, and DDP fails if a weight gets no gradient."""
    has_towers = any(getattr(causal_lm(model).config, f"{kind}_config", None) for kind in ("vision", "audio"))
    towers = set(tower_parameters(model) if has_towers else ())
    for name, parameter in model.named_parameters():
        if parameter in towers and (not but_vision or "audio" in name):
            parameter.requires_grad_(False)
    if but_vision and not any(parameter.requires_grad for parameter in towers):
        raise ValueError(
            "`train_vision_tower` is on, but no weight of a vision tower is trainable. Use a vision-language model."
            ' With LoRA, `target_modules` must include layers of the tower, as "all-linear" does.'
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
            " `peft_config` with `inference_mode=False`, or call `requires_grad_(True)` on the weights to train. An"
            " adapter in a vision tower needs `train_vision_tower=True`."
        )
