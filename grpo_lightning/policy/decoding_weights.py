"""Linear layers set up for decoding, which multiplies the same weights by a few rows again and again."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners import lora
from torch import Tensor, nn

from grpo_lightning.distributed.weights import is_sharded
from grpo_lightning.modes import replaced_forward

# Up to this many rows, a CPU's BLAS is faster with the weights as the left factor.
FEW_ROWS = 64


@contextmanager
def decoding_weights(model: nn.Module, may_copy: bool) -> Iterator[None]:
    """If it `may_copy`, adapters are merged and autocast's casts made once, out of place. The model never changes."""
    with ExitStack() as stack:
        for module in _layers(model, may_copy):
            weight, bias = module.weight, module.bias
            if isinstance(module, lora.Linear):
                weight = _merged(module)
            elif may_copy and (dtype := _autocast_dtype(weight)):
                weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
            elif not _is_cpu_fp32(weight):
                continue
            product = _few_rows_linear if _is_cpu_fp32(weight) else F.linear
            stack.enter_context(replaced_forward(module, partial(product, weight=weight, bias=bias)))
        yield


def copied_bytes(model: nn.Module) -> int:
    """What `decoding_weights` takes if it may copy."""
    total = 0
    for module in _layers(model, may_copy=True):
        if isinstance(module, lora.Linear):
            total += module.weight.nbytes
        elif dtype := _autocast_dtype(module.weight):
            total += module.weight.numel() * dtype.itemsize
    return total


def is_plain_lora(module: Any) -> bool:
    """Whether `module` is a base layer plus one scaled product of two factors, and nothing else."""
    if type(module) is not lora.Linear or module.disable_adapters or module.merged or module.lora_variant:
        return False
    names = module.active_adapters
    return len(names) == 1 and names[0] in module.lora_A and not module.lora_bias[names[0]]


def _layers(model: nn.Module, may_copy: bool) -> Iterator[Any]:
    """Sharded weights are there only while their layer runs."""

    def below(module: nn.Module) -> Iterator[Any]:
        if "forward" in vars(module) and isinstance(module, nn.Linear | lora.Linear):
            return
        if type(module) is nn.Linear or (may_copy and _can_merge(module)):
            yield module
        else:
            for child in module.children():
                yield from below(child)

    return iter(()) if is_sharded(model) else below(model)


def _can_merge(module: Any) -> bool:
    """Only in fp32: in fewer bits a young adapter would round away, and the sampler would not be the policy."""
    if not is_plain_lora(module) or type(base := module.base_layer) is not nn.Linear:
        return False
    is_hooked = base._forward_hooks or base._forward_pre_hooks or "forward" in vars(base)
    return base.weight.dtype == torch.float32 and not _autocast_dtype(base.weight) and not is_hooked


def _merged(module: Any) -> Tensor:
    [name] = module.active_adapters
    up, down = module.lora_B[name].weight.float(), module.lora_A[name].weight.float()
    return torch.addmm(module.weight, up, down, alpha=module.scaling[name])


def _autocast_dtype(weight: Tensor) -> torch.dtype | None:
    """What autocast would turn `weight` into, for every token."""
    device = weight.device.type
    is_cast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_cast and weight.dtype == torch.float32 else None


def _is_cpu_fp32(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32 and not _autocast_dtype(weight)


def _few_rows_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    rows = inputs.reshape(-1, inputs.shape[-1])
    count = len(rows)
    if count > FEW_ROWS:
        return F.linear(inputs, weight, bias)
    outputs = (weight @ rows.T).T.contiguous()
    return (outputs if bias is None else outputs.add_(bias)).view(*inputs.shape[:-1], -1)
