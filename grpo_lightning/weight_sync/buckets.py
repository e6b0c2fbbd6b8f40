"""Streams a model's whole weights in bounded buckets, named as in its checkpoint. The model itself never changes."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from itertools import groupby
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, revert_weight_conversion

from grpo_lightning._common.lora import factors, has_simple_adapter
from grpo_lightning._common.models import causal_lm
from grpo_lightning._common.modes import without_autocast, without_gradients
from grpo_lightning._compat.torch import saved_buffers
from grpo_lightning._compat.transformers import conversions_at_loading
from grpo_lightning.distributed import fsdp
from grpo_lightning.distributed.ranks import Ranks
from grpo_lightning.distributed.weights import gather, held_values, is_sharded, unsharded_copy

Bucket = list[tuple[str, Tensor]]

LAYER = re.compile(r"^.*?\.\d+\.")
# vLLM and the published checkpoints put these towers under `vision_model.`. Checkpoints from transformers 5 do not.
NESTED_TOWERS = ("siglip_vision_model", "clip_vision_model")
FLAT_TOWER = re.compile(r"^(model\.)?vision_tower\.(?!vision_model\.)")


class Buckets:
    """An iterable of buckets that can be repeated. Each iteration streams the weights again."""

    def __init__(self, start: Callable[[], Iterator[Bucket]]) -> None:
        self._start = start

    def __iter__(self) -> Iterator[Bucket]:
        return self._start()


def adapted_modules(model: nn.Module) -> dict[str, Any]:
    """The outermost modules that PEFT has wrapped, by their names in the plain model."""
    found: dict[str, Any] = {}
    inside = None
    for name, module in causal_lm(model).named_modules():
        if isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper) and not (inside and name.startswith(inside)):
            found[name], inside = module, f"{name}."
    return found


def keeps_head_tied(model: nn.Module) -> bool:
    """Whether the head and the embeddings share one weight. An adapter on either of them unties them."""
    base = causal_lm(model)
    ends = (base.get_input_embeddings(), base.get_output_embeddings())
    is_adapted = any(module in ends for module in adapted_modules(model).values())
    return not is_adapted and ends[1] is not None and ends[0].weight is ends[1].weight


def check_finite(trained: Mapping[str, nn.Parameter], dtype: torch.dtype, ranks: Ranks) -> None:
    """Raise if a trained weight is not finite in `dtype`, before any is sent. Every rank must call this."""
    extremes = {name: shard.aminmax() for name, weight in trained.items() if (shard := held_values(weight)).numel()}
    ends = [end for pair in extremes.values() for end in pair]
    # Read all results at once, because each read waits for the GPU.
    fits = (torch.stack(ends).view(-1, 2).float().abs() <= torch.finfo(dtype).max).all(1).tolist() if ends else []
    broken = [name for name, does_fit in zip(extremes, fits, strict=True) if not does_fit]
    if broken := ranks.join(broken):
        raise FloatingPointError(
            f"`{broken[0]}` is not finite in {dtype}, so no weights were sent to vLLM. Resume an earlier checkpoint"
            " with a lower learning rate."
        )


def stream(
    model: nn.Module, *, merge: bool, with_head: bool, dtype: torch.dtype, limit: int, without: Collection[str] = ()
) -> Iterator[Bucket]:
    """Yield buckets of at most `limit` bytes, or of one larger tensor. A bucket is emptied when the next is requested.

    Args:
        model: A transformers model or a PeftModel, sharded or not.
        merge: Whether to merge the adapter into the weights. Otherwise the adapter is left out.
        with_head: Whether to send the head even if it is tied to the embeddings.
        dtype: The dtype to cast the weights to.
        limit: The size of a bucket, in bytes.
        without: The name prefixes of the modules to leave out.
    """
    fsdp.reshard(model)
    base = causal_lm(model)
    skipped = None if with_head or not keeps_head_tied(model) else base.get_output_embeddings()
    is_nested = getattr(getattr(base.config, "vision_config", None), "model_type", None) in NESTED_TOWERS
    bucket: Bucket = []
    size = 0
    weights = _weights(base, "", merge, skipped, dtype, is_sharded(model), without)
    for name, weight in _in_checkpoint_format(base, weights):
        if is_nested:
            name = FLAT_TOWER.sub(r"\g<0>vision_model.", name)
        if bucket and size + weight.nbytes > limit:
            yield bucket
            bucket.clear()
            size = 0
        bucket.append((name, weight))
        size += weight.nbytes
    yield bucket


def checkpoint_name(model: nn.Module, layer: str, shape: tuple[int, int]) -> str:
    """A linear layer's name in the checkpoint, or its own name if the checkpoint stores it split or fused."""
    stored = dict(_in_checkpoint_format(causal_lm(model), [(f"{layer}.weight", torch.empty(shape, device="meta"))]))
    names = [name.removesuffix(".weight") for name in stored]
    return names[0] if len(names) == 1 and names[0].rpartition(".")[2] == layer.rpartition(".")[2] else layer


def _weights(
    module: Any,
    prefix: str,
    merge: bool,
    skipped: nn.Module | None,
    dtype: torch.dtype,
    sharded: bool,
    without: Collection[str],
) -> Iterator[tuple[str, Tensor]]:
    def whole_of(parameter: Tensor) -> Tensor:
        return gather(parameter) if sharded else parameter.detach()

    # PEFT's own merge, on a copy of the layer, takes three times as long.
    if merge and has_simple_adapter(module) and factors(module)[0].dtype == torch.float32:
        *parts, scale = module.weight, *factors(module)
        weight, down, up = (whole_of(part).float() for part in parts)
        with without_autocast(weight.device.type):
            merged = torch.addmm(weight, up, down, alpha=scale)
        yield f"{prefix}weight", merged.to(dtype)
        module = skipped = module.base_layer
    elif isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper):
        module, sharded = (_merged(module), False) if merge else (_unadapted(module), sharded)
    for name, parameter in module.named_parameters(recurse=False):
        if module is not skipped or name != "weight":
            whole = whole_of(parameter)
            yield prefix + name, whole.to(dtype) if whole.is_floating_point() else whole
    for name, buffer in saved_buffers(module):
        yield prefix + name, buffer
    for name, child in module.named_children():
        if (inner := f"{prefix}{name}.") not in without:
            yield from _weights(child, inner, merge, skipped, dtype, sharded, without)


def _unadapted(module: Any) -> nn.Module:
    return module.get_base_layer() if isinstance(module, BaseTunerLayer) else module.original_module


def _merged(module: Any) -> nn.Module:
    """A copy of this layer with its adapter merged by PEFT."""
    layer = unsharded_copy(module)
    with without_gradients(), torch.autocast(next(layer.parameters()).device.type, enabled=False):
        if hasattr(layer, "unload_and_optionally_merge_module"):
            return layer.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
        layer.merge()
    return layer.get_base_layer()


def _in_checkpoint_format(base: Any, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Undo the renaming and fusing that transformers does at loading (of experts, say). vLLM expects the originals."""
    conversions = conversions_at_loading(base)
    if conversions is None:
        conversions = get_model_conversion_mapping(base, add_legacy=False)
    if not conversions:
        yield from weights
        return
    # A checkpoint's tensor may be built from several weights of one layer, which must then be converted together.
    joins = any(isinstance(entry, WeightConverter) and len(entry.target_patterns) > 1 for entry in conversions)
    for _, related in groupby(
        weights, key=lambda item: layer[0] if joins and (layer := LAYER.match(item[0])) else item[0]
    ):
        yield from revert_weight_conversion(base, dict(related)).items()
