"""Sharding a Hugging Face model with FSDP2, and running it in parts."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, distribute_tensor

from grpo_lightning._common.modes import replaced_forwards
from grpo_lightning._compat.torch import parameter_table

T = TypeVar("T")

# These have no `forward`, so FSDP2 has no call around which to gather their parameters.
CONTAINERS = nn.ModuleList | nn.ModuleDict | nn.ParameterList | nn.ParameterDict


def shard(model: nn.Module, layers: Iterable[nn.Module], mesh: DeviceMesh) -> None:
    """Shard `model`. A layer is gathered only while it runs, and the embeddings and the head for a whole pass."""
    if not isinstance(model, FSDPModule):
        # FSDP2 needs contiguous parameters, and those of a tied or PiSSA adapter may not be.
        for parameter in model.parameters():
            parameter.data = parameter.data.contiguous()
        for module in (*layers, model):
            fully_shard(module, mesh=mesh)


def shard_the_rest(root: nn.Module, mesh: DeviceMesh) -> None:
    """Shard each trainable module below `root` that is not sharded yet. Any other trainable parameter is replicated."""
    for name, parameter in root.named_parameters(recurse=False):
        if parameter.requires_grad and not isinstance(parameter, DTensor):
            root.register_parameter(name, nn.Parameter(distribute_tensor(parameter.detach(), mesh, [Replicate()])))
    for child in root.children():
        if isinstance(child, CONTAINERS):
            shard_the_rest(child, mesh)
        elif not isinstance(child, FSDPModule) and any(parameter.requires_grad for parameter in child.parameters()):
            fully_shard(child, mesh=mesh, reshard_after_forward=True)


@contextmanager
def replicas_as_tensors(root: nn.Module) -> Iterator[None]:
    """Expose the parameters that `shard_the_rest` replicated as plain tensors. Gradients are averaged over ranks."""
    with ExitStack() as stack:
        for name, parameter in list((table := parameter_table(root)).items()):
            if isinstance(parameter, DTensor):
                stack.callback(table.update, {name: parameter})
                table[name] = parameter.full_tensor(grad_placements=[Partial("avg")])
        for child in root.children():
            if isinstance(child, CONTAINERS):
                stack.enter_context(replicas_as_tensors(child))
        yield


def reshard(model: nn.Module) -> None:
    """Shard `model` again. After a pass with no backward it stays gathered, and `parameters()` yields copies."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def as_one_pass(model: Any, work: Callable[[], T]) -> T:
    """Run `work`, which calls parts of `model`, so that FSDP2 sees one forward pass of the whole."""
    if not isinstance(model, FSDPModule):
        return work()
    root: Any = model
    with ExitStack() as stack:

        def forward(_: None) -> T:
            stack.close()
            return work()

        stack.enter_context(replaced_forwards({root: forward}))
        try:
            return root(None)
        finally:
            if not torch.is_grad_enabled():
                reshard(root)


def blank_optimizer_state(strategy: Any, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """The state to save for an optimizer that has not stepped yet.

    Loading needs every key to exist, so this returns placeholders, which the resumed run must clear. torch creates the
    placeholders by taking a step of size 0. It does so only if there are no gradients, and that step stays counted.
    """
    gradients = {parameter: parameter.grad for group in optimizer.param_groups for parameter in group["params"]}
    optimizer.zero_grad()
    state = strategy.optimizer_state(optimizer)
    optimizer.state.clear()
    for parameter, gradient in gradients.items():
        parameter.grad = gradient
    return state
