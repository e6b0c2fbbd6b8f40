"""Adds a new adapter to a model, or loads a saved adapter and checks that all of its weights are used."""

import copy
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_warn
from peft import NoMatchingPeftModuleError, PeftConfig, PeftModel, get_peft_model, load_peft_weights
from torch import nn

from grpo_lightning._common.models import misplaced
from grpo_lightning.distributed.zero import partitioning_paused
from grpo_lightning.policy.targets import Targets

EMBEDDINGS = re.compile(
    r"\.(embed_tokens|embed_in|wte|word_embeddings|lm_head)(\.token_adapter|\.base_layer)*\.weight$"
)
# These initialisations change the base weights in a way that depends on chance or on data, and is not saved.
UNREPEATABLE_INITS = ("pissa_niter", "corda", "astra", "lora_ga")


class SavedAdapter:
    """An adapter that is saved in a folder or on the Hub."""

    def __init__(self, name: str, hub_options: Mapping[str, Any]) -> None:
        self._name, self._hub_options = name, dict(hub_options)
        self.config = PeftConfig.from_pretrained(name, **hub_options)

    @cached_property
    def shapes(self) -> dict[str, torch.Size]:
        weights = load_peft_weights(self._name, device="cpu", **self._hub_options)
        return {name: weight.shape for name, weight in weights.items()}

    @property
    def vocabulary_size(self) -> int | None:
        """The size of the adapter's saved embeddings, if it has any. With added tokens it differs from the base's."""
        return next((shape[0] for name, shape in self.shapes.items() if EMBEDDINGS.search(name)), None)

    def brings(self, weight: str) -> bool:
        return f"base_model.model.{weight}" in self.shapes

    def put_on(self, model: Any, is_trainable: bool) -> nn.Module:
        if str(init := getattr(self.config, "init_lora_weights", "")).startswith(UNREPEATABLE_INITS):
            raise ValueError(
                f"The adapter in {self._name} was initialised with {init!r}, which changed the base model in a way"
                " that cannot be repeated. Run `grpo-lightning export` on the run's checkpoint, or convert the"
                " adapter to a plain LoRA with PEFT."
            )
        options = {"is_trainable": is_trainable, "strict_adapter_check": "ignore", **self._hub_options}
        with partitioning_paused():
            _resize(model, self.vocabulary_size)
            try:
                adapted = PeftModel.from_pretrained(model, self._name, **options)
            except KeyError as error:
                raise self._misfit(model, [str(error)]) from error
            # `from_pretrained` does not report missing or unused weights, but `load_adapter` does.
            if strays := misplaced(adapted.load_adapter(self._name, "default", **options)):
                raise self._misfit(model, strays)
        return adapted

    def _misfit(self, model: Any, names: list[str]) -> ValueError:
        return ValueError(
            f"The adapter in {self._name} does not fit its base model, {model.name_or_path}, so the run would not"
            f" start from it: {len(names)} weights, such as `{min(names)}`, are missing or unused. Correct"
            " `base_model_name_or_path` in adapter_config.json, or save the adapter again from the unwrapped model."
        )


def add_adapter(model: Any, config: PeftConfig, seed: int, revision: str | None) -> nn.Module:
    """Add a new adapter. PEFT silently skips a target that matches no layer, if another target matches."""
    targets = Targets(model, getattr(config, "target_modules", None))
    try:
        adapted = _seeded_adapter(model, config, seed, revision)
    except NoMatchingPeftModuleError as error:
        if not targets.matches_nothing:
            raise
        raise ValueError(targets.explain(targets.unmatched)) from error
    # PEFT turns the old names of experts' layers into `target_parameters`, so those targets are in use.
    remaining = getattr(adapted.active_peft_config, "target_modules", None) or ()
    if skipped := [entry for entry in targets.unmatched if entry in remaining]:
        rank_zero_warn(f"{targets.explain(skipped)} The run continues with the targets that match.")
    return adapted


def _seeded_adapter(model: Any, config: PeftConfig, seed: int, revision: str | None) -> Any:
    config = copy.deepcopy(config)
    config.task_type = config.task_type or "CAUSAL_LM"
    gpus = [model.device] if model.device.type == "cuda" else []
    # Lightning makes the GPU the default device. Initialising on the CPU gives the same adapter on every machine.
    with torch.device("cpu"), torch.random.fork_rng(gpus), partitioning_paused():
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:  # A few kinds of adapter take their random numbers on the base weights' device.
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed)
        return get_peft_model(model, config, revision=revision)


@torch.no_grad()
def _resize(model: Any, size: int | None) -> None:
    """Resize the embeddings. New rows are 0, so that all ranks agree until the adapter fills or replaces them."""
    if size not in (None, before := model.get_input_embeddings().num_embeddings):
        model.resize_token_embeddings(size, mean_resizing=False)
        for layer in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
            layer.weight[before:] = 0
