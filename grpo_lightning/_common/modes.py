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
    """Eval mode, which alone switches off every kind of dropout, layer drop and router noise."""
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
    """No gradients, and no inference mode either: tensors made in it would break later training passes."""
    with torch.inference_mode(False), torch.no_grad():
        yield


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """torch prefers it on an H100, but it builds a plan for each new shape, and our shapes hardly ever repeat."""
    was_on = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_on)


def without_autocast(device: str) -> AbstractContextManager[Any]:
    """For every layer of every token, where entering torch's own for nothing would be noticed."""
    return torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext()


def autocast_dtype(weight: Tensor) -> torch.dtype | None:
    """What autocast would turn `weight` into, if anything."""
    device = weight.device.type
    is_on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_on and weight.dtype == torch.float32 else None


def forbid_inference_mode(trainer: Any) -> None:
    """Lightning enters it for `validate`, `test` and `predict`. Weights gathered or cast in it can never be trained."""
    for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
        loop.inference_mode = False


def is_altered(module: nn.Module) -> bool:
    """Whether calling `module` may do something other than its class's `forward` on its present weights."""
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
    """Undo any narrowing of rotary frequencies, as `from_pretrained` avoids it: in 16 bits, far positions go astray."""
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
