"""Puts a new adapter on a model, or a saved one with every one of its weights."""

import copy
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from peft import PeftConfig, PeftModel, get_peft_model, load_peft_weights
from torch import nn

from grpo_lightning._common.models import misplaced
from grpo_lightning.distributed.zero import partitioning_paused

EMBEDDINGS = re.compile(
    r"\.(embed_tokens|embed_in|wte|word_embeddings|lm_head)(\.token_adapter|\.base_layer)*\.weight$"
)
# These take a part out of the base that depends on chance or on data, and that is saved nowhere.
UNREPEATABLE_INITS = ("pissa_niter", "corda", "astra", "lora_ga")


class SavedAdapter:
    """One in a folder or on the hub."""

    def __init__(self, name: str, hub_options: Mapping[str, Any]) -> None:
        self._name, self._hub_options = name, dict(hub_options)
        self.config = PeftConfig.from_pretrained(name, **hub_options)

    @cached_property
    def shapes(self) -> dict[str, torch.Size]:
        weights = load_peft_weights(self._name, device="cpu", **self._hub_options)
        return {name: weight.shape for name, weight in weights.items()}

    @property
    def vocabulary_size(self) -> int | None:
        """That of the embeddings that it brings, if it brings any. It differs from the base's after added tokens."""
        return next((shape[0] for name, shape in self.shapes.items() if EMBEDDINGS.search(name)), None)

    def brings(self, weight: str) -> bool:
        return f"base_model.model.{weight}" in self.shapes

    def put_on(self, model: Any, is_trainable: bool) -> nn.Module:
        if str(init := getattr(self.config, "init_lora_weights", "")).startswith(UNREPEATABLE_INITS):
            raise ValueError(
                f"The adapter in {self._name} was trained on a base that {init!r} had changed, and that change cannot"
                " be repeated. Run `grpo-lightning export` on its checkpoint, or convert it to a plain LoRA with PEFT."
            )
        options = {"is_trainable": is_trainable, "strict_adapter_check": "ignore", **self._hub_options}
        with partitioning_paused():
            _resize(model, self.vocabulary_size)
            try:
                adapted = PeftModel.from_pretrained(model, self._name, **options)
            except KeyError as error:
                raise self._misfit(model, [str(error)]) from error
            # Only this call says which weights found no place.
            if strays := misplaced(adapted.load_adapter(self._name, "default", **options)):
                raise self._misfit(model, strays)
        return adapted

    def _misfit(self, model: Any, names: list[str]) -> ValueError:
        return ValueError(
            f"The adapter in {self._name} does not fit its base, {model.name_or_path}, so the run would not start from"
            f" it: {len(names)} weights, such as `{min(names)}`, are missing or unused. Correct"
            " `base_model_name_or_path` in its adapter_config.json, or save it again from the unwrapped model."
        )


def add_adapter(model: Any, config: PeftConfig, seed: int, revision: str | None) -> nn.Module:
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


@torch.no_grad()
def _resize(model: Any, size: int | None) -> None:
    """The adapter fills the new rows, or replaces their layer. Until then they are 0, and so alike on every rank."""
    if size not in (None, before := model.get_input_embeddings().num_embeddings):
        model.resize_token_embeddings(size, mean_resizing=False)
        for layer in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
            layer.weight[before:] = 0
