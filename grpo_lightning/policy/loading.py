"""From a hub id, a folder or a built model to a policy or a reward model."""

import copy
import os
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, PeftModel, get_peft_model
from torch import nn
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.utils import cached_file

from grpo_lightning._common.arguments import require_choice
from grpo_lightning._common.models import causal_lm
from grpo_lightning._compat.transformers import NONE_IF_MISSING
from grpo_lightning.distributed.zero import partitioning_paused
from grpo_lightning.policy import quantization

# The options of `from_pretrained` that say where files come from, and so apply to the config and tokenizer too.
HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")


def context_length(config: PreTrainedConfig) -> int | None:
    """The most tokens that the model takes, if it has a limit."""
    text_config = config.get_text_config()
    for name in ("max_position_embeddings", "max_seq_len", "max_target_positions"):
        length = getattr(text_config, name, None)
        if isinstance(length, int) and length > 0:
            return length
    return None


class ModelSource:
    """Where a model comes from. Its config and tokenizer are read without its weights, so input is checked early."""

    def __init__(
        self,
        model: str | os.PathLike[str] | nn.Module,
        tokenizer: Any,
        init_kwargs: Mapping[str, Any],
        trust_remote_code: bool,
        auto_class: Any = AutoModelForCausalLM,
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
        self._tokenizer = tokenizer
        self.init_kwargs = dict(init_kwargs)
        given = init_kwargs.get("quantization_config")
        if self._is_policy and isinstance(given, BitsAndBytesConfig | Mapping):
            self.init_kwargs["quantization_config"] = quantization.plain_options(given)
        if isinstance(dtype := init_kwargs.get("dtype"), str):
            require_choice("dtype", dtype, ("float32", "bfloat16", "float16", "float64", "auto"))
        # Never None, at which transformers asks on the terminal.
        self.trusts_remote_code = bool(trust_remote_code or init_kwargs.get("trust_remote_code"))
        self._trust = {"trust_remote_code": self.trusts_remote_code}
        self._hub_options = {name: init_kwargs[name] for name in HUB_OPTIONS if name in init_kwargs}

    @property
    def location(self) -> str:
        """A name that still finds the model from another working directory. Empty if it was never saved."""
        return _absolute(self.name)

    @property
    def tokenizer_location(self) -> str | None:
        is_named = isinstance(self._tokenizer, str | os.PathLike)
        return (
            _absolute(os.fspath(self._tokenizer) if is_named else getattr(self._tokenizer, "name_or_path", "")) or None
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
            shared = {name: value for name, value in self._hub_options.items() if name not in ("revision", "subfolder")}
            return AutoTokenizer.from_pretrained(self._tokenizer, **shared, **self._trust)
        if self._tokenizer is not None:
            return self._tokenizer
        has_its_own = self._has_file("tokenizer_config.json")
        name, options = (self.name, self._hub_options) if has_its_own else self._base(self._hub_options)
        return AutoTokenizer.from_pretrained(name, **options, **self._trust)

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
        model, report = self._auto_class.from_pretrained(name, output_loading_info=True, **options)
        if self.saved_adapter:
            with partitioning_paused():
                return PeftModel.from_pretrained(model, self.name, is_trainable=self._is_policy, **self._hub_options)
        if report["missing_keys"] and not self._is_policy:
            raise ValueError(
                f"{self.name} has no `{min(report['missing_keys'])}`, so it would give random scores. Use a trained"
                " sequence classifier."
            )
        return model

    def _loading_options(self) -> tuple[str, dict[str, Any]]:
        # An adapter brings a classifier's head, but does not record its size.
        head = {"num_labels": 1} if self.saved_adapter and not self._is_policy else {}
        options = head | self.init_kwargs | self._trust
        if isinstance(plain := options.get("quantization_config"), dict):
            options["quantization_config"] = BitsAndBytesConfig(**plain)
        return self._base(options)

    @cached_property
    def saved_adapter(self) -> PeftConfig | None:
        if self.built is not None:
            return None
        if self._has_file("adapter_config.json"):
            return PeftConfig.from_pretrained(self.name, **self._hub_options)
        return None

    def _base(self, options: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
        """The name of the base weights, and `options` as they apply to them."""
        if not self.saved_adapter:
            return self.name, dict(options)
        if not self.saved_adapter.base_model_name_or_path:
            raise ValueError(
                f"The adapter in {self.name!r} does not name its base model. Load it with"
                " `PeftModel.from_pretrained(base, folder, is_trainable=True)` and pass that as `model`."
            )
        located = {"revision": self.saved_adapter.revision, "subfolder": ""}
        return self.saved_adapter.base_model_name_or_path, {**options, **located}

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
        model = _add_adapter(model, peft_config, adapter_seed, source.init_kwargs.get("revision"))
    quantization.prepare_for_training(model)
    _check_trainable(model)
    return model.train()


def _absolute(name: str) -> str:
    return str(Path(name).resolve()) if name and Path(name).is_dir() else name


def _without_dtype(options: Mapping[str, Any]) -> dict[str, Any]:
    """A config cannot hold the dtype "auto"."""
    return {name: value for name, value in options.items() if name not in ("dtype", "torch_dtype")}


def _add_adapter(model: Any, config: PeftConfig, seed: int, revision: str | None) -> nn.Module:
    config = copy.deepcopy(config)
    config.task_type = config.task_type or "CAUSAL_LM"
    gpus = [model.device] if model.device.type == "cuda" else []
    # Lightning makes the GPU the default device. Drawn on the CPU, an adapter is the same on every machine.
    with torch.device("cpu"), torch.random.fork_rng(gpus), partitioning_paused():
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:  # A few kinds of adapter draw where the base's weights are.
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed)
        return get_peft_model(model, config, revision=revision)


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
            " `peft_config` with `inference_mode=False`, or call `requires_grad_(True)` on what should learn."
        )
