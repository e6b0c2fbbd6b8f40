"""Access to a parameter's shard or its full value, with one interface for ZeRO-3, FSDP2 and unsharded models."""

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
    """The unsharded shape. Under ZeRO-3, `parameter.shape` is [0]."""
    return getattr(parameter, "ds_shape", parameter.shape)


def shard_of(parameter: Any) -> Tensor:
    """The tensor that stores this rank's shard of `parameter`. Under FSDP2 it is a DTensor."""
    if not zero.is_partitioned(parameter):
        return parameter.detach()
    if parameter.nvme_swapper is not None or parameter.ds_zero_param_process_group is not None:
        raise ValueError(
            "A reference policy does not work with parameters on NVMe or with `zero_hpz_partition_size`. Offload"
            " parameters to the CPU, use plain ZeRO-3, or train without a reference (`beta=0`)."
        )
    return parameter.ds_tensor


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def held_values(parameter: Tensor) -> Tensor:
    """This rank's shard as a plain tensor, for reading. Unlike `shard_of`, this accepts NVMe and ZeRO++ too."""
    return local(getattr(parameter, "ds_tensor", parameter).detach())


def shard_like(weight: Tensor, parameter: Any) -> Tensor:
    """This rank's shard of `weight`, sharded like `parameter`. If `weight` is already a shard, it is not cut again."""
    shard = shard_of(parameter)
    if isinstance(shard, DTensor) and not isinstance(weight, DTensor):
        weight = weight.to(shard.device, shard.dtype)
        return distribute_tensor(weight, shard.device_mesh, shard.placements, src_data_rank=None).clone()
    if zero.is_partitioned(parameter) and weight.shape == parameter.ds_shape:
        part = weight.flatten()[dist.get_rank() * len(shard) :][: len(shard)]
        weight = F.pad(part, (0, len(shard) - len(part)))
    return weight.to(shard.device, shard.dtype)


def gather(parameter: Any, device: torch.device | str | None = None) -> Tensor:
    """A copy of the full weight. Every rank must call this. A rank that does not need the values passes "meta"."""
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
    """An unsharded copy of `model`, which runs without the other ranks. Every rank must call this.

    Args:
        model: Any module, sharded or not. Changes to the copy do not affect it.
        device: Where to put the copy. By default, the device on which the model computes.
        needs: Returns whether to gather a parameter. The other parameters are left empty, on the meta device.
        keep: Called on each gathered weight. It returns the tensor that the copy stores.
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
