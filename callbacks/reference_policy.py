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
from torch.distributed.tensor import DTensor
from torch.utils.hooks import RemovableHandle
from typing_extensions import override

from grpo_lightning._common.arguments import require_integer, require_number
from grpo_lightning._common.modes import evaluating, forbid_inference_mode, without_gradients
from grpo_lightning._compat.lightning import window_is_open
from grpo_lightning._compat.peft import adapters_off
from grpo_lightning._compat.torch import watch_loading
from grpo_lightning.callbacks._model import model_at
from grpo_lightning.distributed import fsdp, zero
from grpo_lightning.distributed.weights import gather, is_sharded, local, ranks_sharing, shard_like, shard_of

# A LoRA layer adds the product of two factors, and one of the two starts at zero.
ZERO_FACTOR = re.compile(r"\.lora_(B|embedding_A)\.")
RANDOM_FACTOR = re.compile(r"\.lora_(A|embedding_B)\.")
SAVED_MODULE = re.compile(r"\.modules_to_save\.[^.]+\.")
MIXUP_ALPHA = 0.6
SYNC_STEPS = 512


class ReferencePolicy(L.Callback):
    """Keeps the model as it was when training began, as the reference for a KL penalty or for DPO.

    With a new LoRA adapter, the reference is the same model with its adapters switched off, which takes no extra
    memory. Otherwise the callback keeps a snapshot of the trainable weights, sharded like the model. The snapshot is
    saved in checkpoints, so a resumed run has the same reference.

    The callback works with any LightningModule. `GRPOModule` adds it when `beta` is above 0.

    Args:
        model_attr: The attribute of the LightningModule that holds the model. It may be a dotted path.
        sync_ref_model: Move the reference towards the policy at regular intervals. The callback then keeps a snapshot
            even for a new LoRA adapter.
        ref_model_mixup_alpha: Each sync sets the reference to `alpha * policy + (1 - alpha) * reference`.
        ref_model_sync_steps: The number of optimizer steps between two syncs.

    Example:
        ```python
        reference = ReferencePolicy()
        trainer = L.Trainer(callbacks=[reference])

        # In training_step:
        with reference.use() as model:
            reference_logits = model(**batch).logits
        ```
    """

    def __init__(
        self,
        model_attr: str = "model",
        sync_ref_model: bool = False,
        ref_model_mixup_alpha: float = MIXUP_ALPHA,
        ref_model_sync_steps: int = SYNC_STEPS,
    ) -> None:
        require_number("ref_model_mixup_alpha", ref_model_mixup_alpha, above=0, maximum=1)
        require_integer("ref_model_sync_steps", ref_model_sync_steps, minimum=1)
        if not sync_ref_model and (ref_model_mixup_alpha, ref_model_sync_steps) != (MIXUP_ALPHA, SYNC_STEPS):
            raise ValueError("`ref_model_mixup_alpha` and `ref_model_sync_steps` need `sync_ref_model=True`.")
        self.model_attr, self.sync_ref_model = model_attr, sync_ref_model
        self.ref_model_mixup_alpha, self.ref_model_sync_steps = ref_model_mixup_alpha, ref_model_sync_steps
        self._model: nn.Module | None = None
        # Empty if switching the adapters off is enough.
        self._snapshot: dict[str, Tensor] = {}
        self._trainable: set[str] = set()
        self._twin: nn.Module | None = None
        self._deepspeed: Any = None
        # Until training begins, the user may still load other starting weights into the model.
        self._is_settled = False
        self._restore_hook: RemovableHandle | None = None

    @contextmanager
    def use(self) -> Iterator[nn.Module]:
        """A context manager that yields the reference model, in eval mode and with gradients off.

        The yielded model may be the policy itself, temporarily changed, so run the policy outside of the block. Under
        ZeRO-3 and FSDP2, every rank must enter the block.
        """
        model = self._model
        if model is None:
            raise RuntimeError("ReferencePolicy has not seen a model. Pass it to `Trainer(callbacks=[...])` first.")
        if unfrozen := _trainable(model).keys() - self._trainable:
            raise RuntimeError(
                f"`{min(unfrozen)}` was unfrozen after the reference was taken, so training it would change the"
                " reference too. Unfreeze all weights that you want to train before training starts."
            )
        with without_gradients():
            if self._snapshot and not is_sharded(model):
                self._twin = self._twin or _twin(model, self._snapshot)
                yield self._twin
            else:
                with self._snapshot_swapped_in(model) if self._snapshot else adapters_off(model), evaluating(model):
                    yield model

    @property
    @override
    def state_key(self) -> str:
        return f"{type(self).__qualname__}{ {'model_attr': self.model_attr} }"

    @override
    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        forbid_inference_mode(trainer)
        self._release()
        if not self._is_settled:
            self._model = None
        # The model may not exist yet, and no Lightning hook runs between its creation and a checkpoint's restore.
        self._restore_hook = watch_loading(pl_module, self._remember, before=True)

    @override
    def on_fit_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._deepspeed = zero.engine_of(trainer)
        self._remember(pl_module)
        self._is_settled |= trainer.state.fn == "fit"

    on_validation_start = on_test_start = on_predict_start = on_fit_start

    @override
    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if self.sync_ref_model and not self._snapshot:
            raise ValueError(
                "`sync_ref_model` cannot be turned on when resuming: the checkpoint's reference is the base model,"
                " which has no adapter to move towards the policy. Resume without `sync_ref_model`, or start a new"
                " run from the exported adapter."
            )

    @override
    def on_train_batch_end(self, trainer: L.Trainer, pl_module: L.LightningModule, *_: Any, **__: Any) -> None:
        if not self.sync_ref_model or window_is_open(trainer) or trainer.global_step % self.ref_model_sync_steps:
            return
        assert self._model is not None
        fsdp.reshard(self._model)
        self._twin, parameters = None, dict(self._model.named_parameters())
        with without_gradients():
            for name, weight in self._snapshot.items():
                self._snapshot[name] = shard_like(weight, parameters[name])
                local(self._snapshot[name]).lerp_(local(shard_of(parameters[name])), self.ref_model_mixup_alpha)

    @override
    def on_load_checkpoint(self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: dict[str, Any]) -> None:
        """Register the model before `load_state_dict` runs. Doing so later would overwrite the restored snapshot."""
        self.on_fit_start(trainer, pl_module)

    @override
    def teardown(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        self._release()

    @override
    def on_exception(self, trainer: L.Trainer, pl_module: L.LightningModule, exception: BaseException) -> None:
        self._release()

    @override
    def state_dict(self) -> dict[str, Any]:
        """The snapshot, for a checkpoint.

        ZeRO-3 saves each rank's shard. FSDP2 saves only rank 0's, so it is gathered.
        """
        device = "meta" if self._model is not None and ranks_sharing(self._model).rank else "cpu"
        whole = {name: gather(part, device) for name, part in self._snapshot.items() if isinstance(part, DTensor)}
        return {"snapshot": self._snapshot | whole}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._snapshot, self._twin, self._is_settled = dict(state_dict["snapshot"]), None, True

    def _remember(self, pl_module: L.LightningModule, *_: Any) -> None:
        model = model_at(pl_module, self.model_attr)
        if model is self._model:
            return
        fsdp.reshard(model)
        trainable = _trainable(model)
        if not trainable:
            raise ValueError(f"Nothing to train in `{self.model_attr}`. Load an adapter with `is_trainable=True`.")
        with without_gradients():
            is_base = not self.sync_ref_model and all(ranks_sharing(model).gather(_is_fresh_lora(model)))
            copied = {} if is_base else trainable
            self._snapshot = {name: shard_of(parameter).clone() for name, parameter in copied.items()}
        self._model, self._trainable, self._twin = model, set(trainable), None

    @contextmanager
    def _snapshot_swapped_in(self, model: nn.Module) -> Iterator[None]:
        """Temporarily load the snapshot into the policy's shards. A second sharded model would need its own engine."""

        def load(weights: dict[str, Tensor]) -> None:
            zero.release(self._deepspeed)  # Any parameter that is still gathered holds the outgoing values.
            fsdp.reshard(model)
            _wait_for_device(model)
            for name, weight in weights.items():
                shard_of(parameters[name]).copy_(weight)
            _wait_for_device(model)

        fsdp.reshard(model)
        parameters = dict(model.named_parameters())
        self._snapshot = {name: shard_like(weight, parameters[name]) for name, weight in self._snapshot.items()}
        trained = {name: shard_of(parameters[name]).clone() for name in self._snapshot}
        try:
            load(self._snapshot)
            yield
        finally:
            load(trained)

    def _release(self) -> None:
        """Remove the hook from the module and free device memory. The snapshot is kept for a later `fit`."""
        if self._restore_hook is not None:
            self._restore_hook.remove()
        self._restore_hook = self._twin = None
        with without_gradients():
            self._snapshot |= {
                name: part.cpu() for name, part in self._snapshot.items() if not isinstance(part, DTensor)
            }


def _wait_for_device(model: nn.Module) -> None:
    """Wait for the device. Gathers run on a separate stream, and could otherwise read half-written shards."""
    if (device := next(model.parameters()).device).type != "cpu":
        torch.accelerator.synchronize(device)


def _trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def _is_fresh_lora(model: nn.Module) -> bool:
    """Whether the adapters change nothing yet, and switching them off undoes everything that will be trained."""
    if not isinstance(model, PeftModel) or not all(type(config) is LoraConfig for config in model.peft_config.values()):
        return False
    parameters = dict(model.named_parameters(remove_duplicate=False))

    def is_unchanged(name: str, parameter: nn.Parameter) -> bool:
        shard = local(shard_of(parameter))
        if ZERO_FACTOR.search(name):
            return not shard.any()
        if SAVED_MODULE.search(name):
            original = parameters[SAVED_MODULE.sub(".original_module.", name)]
            return torch.equal(shard, local(shard_of(original)).to(shard))
        return bool(RANDOM_FACTOR.search(name)) or not parameter.requires_grad

    return all(is_unchanged(name, parameter) for name, parameter in parameters.items())


def _twin(model: nn.Module, snapshot: dict[str, Tensor]) -> nn.Module:
    """A copy of `model` that uses the weights in `snapshot` and shares all other weights with `model`.

    This also moves the tensors in `snapshot` to the model's device.
    """
    substitutes: dict[int, Any] = {}
    for name, parameter in model.named_parameters():
        substitutes[id(parameter)] = parameter
        if name in snapshot:
            snapshot[name] = snapshot[name].to(parameter)
            substitutes[id(parameter)] = nn.Parameter(snapshot[name], requires_grad=False)
    # Share the quantization scales, which bitsandbytes also stores on the layer.
    substitutes |= {id(scales): scales for module in model.modules() if (scales := vars(module).get("quant_state"))}
    # Share each layer's options too: PEFT stores views of tied weights there, and a view cannot be deep-copied.
    substitutes |= {id(options): options for module in model.modules() if (options := vars(module).get("kwargs"))}
    return copy.deepcopy(model, substitutes).eval()
