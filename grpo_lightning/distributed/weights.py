"""A parameter's shard and its whole, the same way under ZeRO-3, FSDP2 and no sharding at all."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, distribute_tensor

from grpo_lightning._common.modes import without_gradients
from grpo_lightning._compat.torch import bare_copy
from grpo_lightning.distributed import fsdp, zero
from grpo_lightning.distributed.ranks import Ranks

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def is_sharded(model: nn.Module) -> bool:
    return any(isinstance(module, FSDPModule) for module in model.modules()) or any(
        zero.is_partitioned(parameter) or isinstance(parameter, DTensor) for parameter in model.parameters()
    )


def ranks_sharing(model: nn.Module) -> Ranks:
    """The ranks that must all run `model` whenever one of them does."""
    return Ranks(dist.get_rank(), dist.get_world_size()) if is_sharded(model) else Ranks()


def whole_shape(parameter: Tensor) -> torch.Size:
    """Under ZeRO-3 a parameter's own shape is [0]."""
    return getattr(parameter, "ds_shape", parameter.shape)


def shard_of(parameter: Any) -> Tensor:
    """The storage of this rank's part. Under FSDP2 it is a DTensor."""
    if not zero.is_partitioned(parameter):
        return parameter.detach()
    if parameter.nvme_swapper is not None or parameter.ds_zero_param_process_group is not None:
        raise ValueError(
            "A reference policy cannot be kept with parameters on NVMe or with `zero_hpz_partition_size`. Offload"
            " parameters to the CPU, use plain ZeRO-3, or train with no reference (`beta=0`)."
        )
    return parameter.ds_tensor


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def held_values(parameter: Tensor) -> Tensor:
    """This rank's part as a plain tensor, for reading. Unlike `shard_of`, it refuses no layout."""
    return local(getattr(parameter, "ds_tensor", parameter).detach())


def shard_like(weight: Tensor, parameter: Any) -> Tensor:
    """This rank's part of `weight`, cut as `parameter` is. A `weight` that is already such a part stays as it is."""
    shard = shard_of(parameter)
    if isinstance(shard, DTensor) and not isinstance(weight, DTensor):
        weight = weight.to(shard.device, shard.dtype)
        return distribute_tensor(weight, shard.device_mesh, shard.placements, src_data_rank=None).clone()
    if zero.is_partitioned(parameter) and weight.shape == parameter.ds_shape:
        part = weight.flatten()[dist.get_rank() * len(shard) :][: len(shard)]
        weight = F.pad(part, (0, len(shard) - len(part)))
    return weight.to(shard.device, shard.dtype)


def gather(parameter: Any, device: torch.device | str | None = None) -> Tensor:
    """A new tensor with the whole weight. Every rank must ask; one that has no use for it asks for "meta"."""
    with without_gradients():
        if zero.is_partitioned(parameter):
            from deepspeed.runtime.zero import GatheredParameters

            with GatheredParameters([parameter]):
                return parameter.detach().to(device or parameter.device, copy=True)
        whole = parameter.full_tensor() if isinstance(parameter, DTensor) else parameter
        return whole.detach().to(device or whole.device, copy=True)


def unsharded_copy(
    model: ModuleT,
    device: torch.device | str | None = None,
    needs: Callable[[nn.Parameter], bool] = lambda parameter: True,
    keep: Callable[[Tensor], Tensor] = lambda weight: weight,
) -> ModuleT:
    """A plain model with copies of the weights, which runs without the other ranks. Every rank must ask for it.

    Args:
        model: Any module, sharded or not. Nothing done to the copy changes it.
        device: Where the copy lives. By default, where the model computes.
        needs: Which weights to gather. The others are left empty.
        keep: Puts each weight where it is to stay.
    """
    fsdp.reshard(model)
    copies: dict[int, Any] = {}

    def copy_parameter(parameter: nn.Parameter) -> nn.Parameter:
        if id(parameter) not in copies:
            weight = (
                gather(parameter, device) if needs(parameter) else torch.empty(whole_shape(parameter), device="meta")
            )
            copies[id(parameter)] = nn.Parameter(keep(weight.to(parameter.dtype)), parameter.requires_grad)
        return copies[id(parameter)]

    def copy_module(module: nn.Module) -> Any:
        if id(module) not in copies:
            copies[id(module)] = bare_copy(
                module, parameters=copy_parameter, buffers=lambda buffer: buffer.to(device), modules=copy_module
            )
        return copies[id(module)]

    try:
        with without_gradients():
            return copy_module(model)
    finally:
        copies.clear()  # `copy_module` refers to itself, so the weights would otherwise wait for a garbage collection.
