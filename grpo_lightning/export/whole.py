"""All of a model's weights, with any adapter merged in."""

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
    """With no `dtype`, weights stay as they were trained, and merged ones are fp32."""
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
    model.config = copy.deepcopy(model.config)  # Saving notes the dtype there, and the trained model shares it.
    if model.can_generate():  # transformers refuses to save some that it loads. The real one is written afterwards.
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
    """In fp32 or wider: most of what an adapter adds to a weight is below the weight's last bit in bf16."""
    base, seen = model.get_base_model(), set()
    # PEFT may untie the config, which a copy shares with the model that is being trained.
    base.config = copy.deepcopy(base.config)
    was_tied = getattr(base.config, "tie_word_embeddings", False)
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            # PEFT merges in place, so an adapter on one of two tied weights would change the other too.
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
    """Says what that costs, against the adapter's change to the weights `before` or, with none, against the weights."""
    error = size = 0.0
    for weight in filter(torch.is_floating_point, model.parameters()):
        exact, weight.data = weight.data.float(), weight.data.to(dtype)
        if not weight.isfinite().all() and exact.isfinite().all():
            raise ValueError(f"A weight is too large for {dtype}. Export in bfloat16 or float32.")
        change = exact - before[weight] if weight in before else exact * (not before)
        if change.any():
            error, size = error + float((weight - exact).square().sum()), size + float(change.square().sum())
    if error:
        whole = "what the adapter had learned" if before else "the weights, and so any smaller update"
        warnings.warn(
            f"Exporting in {str(dtype).removeprefix('torch.')} adds a rounding error of {(error / size) ** 0.5:.2%} of"
            f" the size of {whole}. Leave `dtype` unset to lose nothing.",
            stacklevel=1,
        )
