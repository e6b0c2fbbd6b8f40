"""Temporary changes to a model, each undone on exit."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from grpo_lightning._compat.torch import forward_hooks

Forwards = dict[nn.Module, Callable[..., Any]]


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Sets eval mode, the only switch that turns off every kind of dropout, layer drop and router noise."""
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


@contextmanager
def without_gradients() -> Iterator[None]:
    """`torch.no_grad`, with inference mode off. Tensors made in inference mode would break later training passes."""
    with torch.inference_mode(False), torch.no_grad():
        yield


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """Switches off cuDNN's attention, which torch prefers on an H100.

    cuDNN builds a plan for each new tensor shape, and our shapes hardly ever repeat.
    """
    was_on = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_on)


def without_autocast(device: str) -> AbstractContextManager[Any]:
    """Switches autocast off if it is on. This runs for every layer and token, so it avoids a needless context."""
    return torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext()


def autocast_dtype(weight: Tensor) -> torch.dtype | None:
    """The dtype that autocast would cast `weight` to, or None if autocast is off or the weight is not fp32."""
    device = weight.device.type
    is_on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_on and weight.dtype == torch.float32 else None


def forbid_inference_mode(trainer: Any) -> None:
    """Keeps Lightning from using inference mode in `validate`, `test` and `predict`.

    Weights that are gathered or cast in inference mode can never be trained again.
    """
    for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
        loop.inference_mode = False


def is_altered(module: nn.Module) -> bool:
    """Whether `module` has a replaced `forward` or a forward pre-hook. Either may change what a call computes."""
    return "forward" in vars(module) or bool(forward_hooks(module)[0])


@contextmanager
def replaced_forwards(forwards: Forwards) -> Iterator[None]:
    """Run each function in place of its module's own `forward`. The module's hooks still fire."""
    previous = {module: vars(module).get("forward") for module in forwards}
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module, own in previous.items():
            if own is None:
                del module.forward
            else:
                module.forward = own


@contextmanager
def keeping_rotary_precision(model: nn.Module) -> Iterator[None]:
    """Restores the rotary frequencies if the block casts them to a lower precision.

    In 16 bits, they encode large positions wrongly. `from_pretrained` avoids that cast too.
    """
    frequencies = [
        (module, name, buffer)
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name.endswith("inv_freq") and not buffer.is_meta
    ]
    yield
    for module, name, before in frequencies:
        after = getattr(module, name)
        if after.element_size() < before.element_size():
            setattr(module, name, before.to(after.device))
