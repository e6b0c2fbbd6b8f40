"""The starting policy, for KL penalties and for DPO."""

import copy
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import lightning as L
import torch
from peft import LoraConfig, PeftModel
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from typing_extensions import override

from grpo_lightning.callbacks._model import model_at
from grpo_lightning.modes import evaluating, without_gradients

# A LoRA layer adds the product of two factors, and one of the two starts at zero.
ZERO_FACTOR = re.compile(r"\.lora_(B|embedding_A)\.")
RANDOM_FACTOR = re.compile(r"\.lora_(A|embedding_B)\.")
SAVED_MODULE = re.compile(r"\.modules_to_save\.[^.]+\.")


class ReferencePolicy(L.Callback):
    """Remembers the model as it was when training began, at the least cost.

    A fresh LoRA adapter changes nothing yet, so the reference is the model itself with adapters off. Otherwise the
    trainable weights (a trained adapter, or everything) are copied into a twin that shares all frozen ones. That
    snapshot is saved in checkpoints, so a resume has the same reference however the module was built.

    Args:
        model_attr: Where the LightningModule keeps its model.
    """

    def __init__(self, model_attr: str = "model") -> None:
        self.model_attr = model_attr
        self._model: nn.Module | None = None
        # Empty if switching the adapters off is enough.
        self._snapshot: dict[str, Tensor] = {}
        self._trainable: set[str] = set()
        self._twin: nn.Module | None = None
        self._restore_hook: RemovableHandle | None = None

    @contextmanager
    def use(self) -> Iterator[nn.Module]:
        """Yield a model that computes the starting policy, in eval mode and without gradients."""
        if self._model is None:
            raise RuntimeError("ReferencePolicy has not seen a model. Pass it to `Trainer(callbacks=[...])` first.")
        if unfrozen := _trainable(self._model).keys() - self._trainable:
            raise RuntimeError(
                f"`{min(unfrozen)}` was unfrozen after the reference was taken, so the reference would drift with it."
                " Unfreeze everything that will learn before training starts."
            )
        with without_gradients():
            if self._snapshot:
                self._twin = self._twin or _twin(self._model, self._snapshot)
                yield self._twin
            else:
                with _adapters_off(self._model), evaluating(self._model):
                    yield self._model

    @property
    @override
    def state_key(self) -> str:
        return self._generate_state_key(model_attr=self.model_attr)

    @override
    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        self._release()
        # The model may not exist yet, and no Lightning hook runs between its creation and a checkpoint's restore.
        self._restore_hook = pl_module.register_load_state_dict_pre_hook(self._remember)

    @override
    def on_fit_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._remember(pl_module)

    on_validation_start = on_test_start = on_predict_start = on_fit_start

    @override
    def teardown(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        self._release()

    @override
    def on_exception(self, trainer: L.Trainer, pl_module: L.LightningModule, exception: BaseException) -> None:
        self._release()

    @override
    def state_dict(self) -> dict[str, Any]:
        return {"snapshot": self._snapshot}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._snapshot, self._twin = dict(state_dict["snapshot"]), None

    def _remember(self, pl_module: L.LightningModule, *_: Any) -> None:
        model = model_at(pl_module, self.model_attr)
        if model is self._model:
            return
        trainable = _trainable(model)
        if not trainable:
            raise ValueError(f"Nothing to train in `{self.model_attr}`. Load an adapter with `is_trainable=True`.")
        with without_gradients():
            copied = {} if _is_fresh_lora(model) else trainable
            self._snapshot = {name: parameter.detach().clone() for name, parameter in copied.items()}
        self._model, self._trainable, self._twin = model, set(trainable), None

    def _release(self) -> None:
        """Leave the module and the accelerator as they were. The snapshot stays, for a later `fit`."""
        if self._restore_hook is not None:
            self._restore_hook.remove()
        self._restore_hook = self._twin = None
        with without_gradients():
            self._snapshot = {name: weight.cpu() for name, weight in self._snapshot.items()}


def _trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def _is_fresh_lora(model: nn.Module) -> bool:
    """Whether the adapters change nothing yet, and switching them off undoes everything that will be trained."""
    if not isinstance(model, PeftModel) or not all(type(config) is LoraConfig for config in model.peft_config.values()):
        return False

    def is_unchanged(name: str, parameter: nn.Parameter) -> bool:
        if ZERO_FACTOR.search(name):
            return not parameter.any()
        if SAVED_MODULE.search(name):
            original = model.get_parameter(SAVED_MODULE.sub(".original_module.", name))
            return torch.equal(parameter, original.to(parameter.dtype))
        return bool(RANDOM_FACTOR.search(name)) or not parameter.requires_grad

    return all(is_unchanged(name, parameter) for name, parameter in model.named_parameters())


@contextmanager
def _adapters_off(model: Any) -> Iterator[None]:
    """PEFT's own switch comes back with every active adapter unfrozen and in its layer's mode."""
    flags = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    modes = [(module, module.training) for module in model.modules()]
    try:
        with model.disable_adapter():
            yield
    finally:
        for parameter, requires_grad in flags:
            parameter.requires_grad_(requires_grad)
        for module, training in modes:
            module.training = training


def _twin(model: nn.Module, snapshot: dict[str, Tensor]) -> nn.Module:
    """A copy of `model` with the weights in `snapshot`, which it moves to the model's device. The rest is shared."""
    substitutes: dict[int, Any] = {}
    for name, parameter in model.named_parameters():
        if name in snapshot:
            snapshot[name] = snapshot[name].to(parameter)
        substitutes[id(parameter)] = nn.Parameter(snapshot.get(name, parameter.detach()), requires_grad=False)
    return copy.deepcopy(model, substitutes).eval()
