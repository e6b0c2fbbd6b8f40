"""Writes all of a model's weights, with its adapter merged in if it has one."""

import copy
import warnings
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel

from grpo_lightning._common.models import quantization_of
from grpo_lightning.export.read_back import check_placed, check_same, reading_back


def write_whole(model: Any, folder: Path, dtype: torch.dtype | None) -> None:
    """Without a `dtype`, the weights keep the dtype of training, and merged weights are fp32."""
    before: dict[nn.Parameter, Tensor] = {}
    if isinstance(model, PeftModel):
        if dtype is not None:
            before = {weight: weight.detach().clone() for weight in model.parameters() if not weight.requires_grad}
        model = _merged(model)
    if dtype is not None:
        _round(model, dtype, before)
    if not isinstance(model, PreTrainedModel):
        model.save_pretrained(str(folder))
        return
    model.config = copy.deepcopy(model.config)  # Saving writes the dtype into the config, which training shares.
    # transformers refuses to save some generation configs that it loads. `write_text_files` writes the real one.
    if model.can_generate():
        model.generation_config = GenerationConfig()
    model.save_pretrained(str(folder))
    if quantization_of(model):
        return
    with reading_back(folder):
        kind: Any = type(model)
        loaded, report = kind.from_pretrained(folder, dtype="auto", use_kernels=False, output_loading_info=True)
        check_placed({*report["missing_keys"], *report["unexpected_keys"]})
        check_same(model.state_dict(), loaded.state_dict())


def _merged(model: Any) -> nn.Module:
    """Merge in fp32 or wider, because bf16 would round away most of what an adapter adds to a weight."""
    base, seen = model.get_base_model(), set()
    # PEFT may change `tie_word_embeddings` in the config, which this copy shares with the model in training.
    base.config = copy.deepcopy(base.config)
    was_tied = getattr(base.config, "tie_word_embeddings", False)
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            # PEFT merges in place, so an adapter on one of two tied weights would change both.
            if id(parameter) in seen:
                setattr(module, name, nn.Parameter(parameter.detach().clone(), parameter.requires_grad))
            elif parameter.is_floating_point():
                parameter.data = parameter.data.to(torch.promote_types(parameter.dtype, torch.float32))
            seen.add(id(parameter))
    merged = model.merge_and_unload()

    head, embeddings = merged.get_output_embeddings(), merged.get_input_embeddings()
    if head is not None and was_tied:
        is_tied = torch.equal(head.weight, embeddings.weight)
        merged.config.tie_word_embeddings = merged.config.get_text_config().tie_word_embeddings = is_tied
        if is_tied:
            head.weight = embeddings.weight
    return merged


@torch.no_grad()
def _round(model: nn.Module, dtype: torch.dtype, before: dict[nn.Parameter, Tensor]) -> None:
    """Cast the weights to `dtype`, and warn with the size of the rounding error.

    `before` holds the base weights from before a merge. The error is relative to the change that the merge made. If
    `before` is empty, the error is relative to the weights themselves.
    """
    error = size = 0.0
    for weight in filter(torch.is_floating_point, model.parameters()):
        exact, weight.data = weight.data.float(), weight.data.to(dtype)
        if not weight.isfinite().all() and exact.isfinite().all():
            raise ValueError(f"A weight is too large for {dtype}. Export in bfloat16 or float32.")
        change = exact - before[weight] if weight in before else exact * (not before)
        if change.any():
            error, size = error + float((weight - exact).square().sum()), size + float(change.square().sum())
    if error:
        whole = "what the adapter had learned" if before else "the weights"
        warnings.warn(
            f"Exporting in {str(dtype).removeprefix('torch.')} adds a rounding error of {(error / size) ** 0.5:.2%} of"
            f" the size of {whole}. Leave `dtype` unset to export without rounding.",
            stacklevel=1,
        )
