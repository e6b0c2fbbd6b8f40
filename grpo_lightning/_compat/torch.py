"""torch's private names: the internals of `nn.Module`, and a few kernels."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from typing import Any

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.utils.hooks import RemovableHandle

from grpo_lightning._compat.library import Library

torch = Library("torch")
_load = cache(torch.load)

SHARDING_LIBRARIES = ("deepspeed.", "torch.distributed.")
SHARDING_NOTES = ("__composable_api", "ds_", "_is_fsdp_managed", "_original_param")

module_casts = torch.overriding(_cast="_apply")


def forward_hooks(module: nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    """The hooks that run before the module's `forward`, and the hooks that run after it."""
    return torch.get(module, "_forward_pre_hooks"), torch.get(module, "_forward_hooks")


def default_store() -> Any:
    """The key-value store through which the ranks found each other."""
    return _load("torch.distributed.distributed_c10d._get_default_store")()


def collectives_begun() -> int:
    """The number of collective operations that this rank has started, in all process groups.

    Each backend keeps its own count. A backend that is written in Python has no count, and is left out.
    """
    total = 0
    for group in list(_load("torch.distributed.distributed_c10d._world").pg_map):
        for device in torch.get(group, "_device_types"):
            with suppress(RuntimeError):
                total += torch.get(torch.get(group, "_get_backend")(device), "_get_sequence_number_for_group")()
    return total


def parameter_table(module: nn.Module) -> dict[str, Any]:
    """The module's own dict of parameters. Unlike `setattr`, the dict accepts a plain tensor as a parameter."""
    return torch.get(module, "_parameters")


def saved_buffers(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    unsaved = torch.get(module, "_non_persistent_buffers_set")
    return ((name, buffer) for name, buffer in module.named_buffers(recurse=False) if name not in unsaved)


def watch_loading(module: nn.Module, hook: Callable[..., None], *, before: bool) -> RemovableHandle:
    """Call `hook` before or after each `load_state_dict`. A copy or a pickle of `module` omits the hook."""
    table = torch.get(module, "_load_state_dict_pre_hooks" if before else "_load_state_dict_post_hooks")
    table.__reduce_ex__ = lambda _: (OrderedDict, (), None, None, _hooks_not_from(("grpo_lightning.",), table))
    return (module.register_load_state_dict_pre_hook if before else module.register_load_state_dict_post_hook)(hook)


def _hooks_not_from(packages: tuple[str, ...], hooks: dict[int, Any]) -> Iterator[tuple[int, Any]]:
    return ((key, hook) for key, hook in hooks.items() if not getattr(hook, "__module__", "").startswith(packages))


def bare_copy(module: nn.Module, **copiers: Callable[[Any], Any]) -> Any:
    """A copy without the class, hooks and attributes that sharding added. `deepcopy` fails on sharded models.

    `copiers` are the functions that copy its `parameters`, its `buffers` and its child `modules`.
    """
    twin = object.__new__(next(base for base in type(module).__mro__ if not issubclass(base, FSDPModule)))
    for name, value in vars(module).items():
        if name.endswith("_hooks") and isinstance(value, dict):
            value = OrderedDict(_hooks_not_from(SHARDING_LIBRARIES, value))
        elif type(value) in (list, dict, set):
            value = copy.copy(value)
        if name != "forward" and not name.startswith(SHARDING_NOTES):
            vars(twin)[name] = value
    for kind, copier in copiers.items():
        members = torch.get(module, f"_{kind}").items()
        vars(twin)[f"_{kind}"] = {name: None if member is None else copier(member) for name, member in members}
    return twin


def leave_unscaling_to_the_trainer(optimizer: object) -> None:
    """Stops a fused optimizer from undoing fp16's loss scale itself.

    If the optimizer offers to do that, Lightning skips its own unscaling and refuses to clip the gradients.
    """
    vars(optimizer).pop("_step_supports_amp_scaling", None)


def signal_when_parent_dies(number: int) -> None:
    _load("torch.multiprocessing._prctl_pr_set_pdeathsig")(number)


def leaves(nested: object) -> list[Any]:
    return _load("torch.utils._pytree.tree_leaves")(nested)


def as_plain_tensors() -> Any:
    """A context in which operations skip a subclass's `__torch_function__`."""
    return _load("torch._C.DisableTorchFunctionSubclass")()


def onednn_layout(weight: Tensor, rows: int) -> Tensor:
    """A copy of `weight` that only `onednn_linear` can use, laid out for inputs of about `rows` rows."""
    return _load("torch:ops.mkldnn._reorder_linear_weight")(weight, rows)


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A linear layer computed by oneDNN. It does not support gradients."""
    return _load("torch:ops.mkldnn._linear_pointwise.default")(inputs, weight, bias, "none", [], "")


def cpu_attention(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    """The kernel behind `scaled_dot_product_attention`. It also returns the log of each softmax's denominator."""
    return _load("torch:ops.aten._scaled_dot_product_flash_attention_for_cpu.default")(*args, **kwargs)


def cpu_attention_backward(*args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    return _load("torch:ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default")(*args, **kwargs)


def flash_attention(*args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    """The kernel behind `varlen_attn`."""
    return _load("torch:ops.aten._flash_attention_forward.default")(*args, **kwargs)


@cache
def has_fused_rms_norm(device: str) -> bool:
    """Whether `torch.rms_norm` is one kernel on that type of device. Otherwise it takes up to eight kernels."""
    return _load("torch._C._dispatch_has_kernel_for_dispatch_key")("aten::_fused_rms_norm", device.upper())


def watching_operators(watch: Callable[[Any, Any, dict[str, Any]], None]) -> Any:
    """A context in which `watch` gets each operator of this thread, with its arguments, before it runs."""

    def dispatch(self: object, operator: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        watch(operator, args, kwargs or {})
        return operator(*args, **kwargs or {})

    base = _load("torch.utils._python_dispatch.TorchDispatchMode")
    return type("Watcher", (base,), {"__torch_dispatch__": dispatch})()
