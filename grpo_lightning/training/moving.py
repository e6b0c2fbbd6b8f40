"""Continues a checkpoint under another strategy, or under ZeRO-3 on another number of ranks."""

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from grpo_lightning import strategies
from grpo_lightning._compat.lightning import read_with
from grpo_lightning.checkpoint_io import files, schema
from grpo_lightning.checkpoint_io.optimizer_states import OptimizerState, read_optimizer_state
from grpo_lightning.checkpoint_io.reading import read_checkpoint, read_header
from grpo_lightning.distributed import fsdp, zero
from grpo_lightning.distributed.weights import shard_like, whole_shape
from grpo_lightning.training.optimizer import default_order


class Move:
    """Loads a checkpoint that was sharded differently. Each rank reads all of it and keeps its own shard."""

    def __init__(self, trainer: Any, path: Path) -> None:
        self._trainer, self._path = trainer, path
        self._optimizer_state: OptimizerState | None = None
        read_with(trainer, self._read)

    @classmethod
    def if_needed(cls, trainer: Any, path: Path | None) -> "Move | None":
        if path is None or getattr(trainer.strategy, "load_full_weights", False):
            return None
        kind, (ranks, is_stage_3) = files.kind_of(path), files.zero_layout(path)
        if kind == strategies.checkpoint_kind(trainer) and not (is_stage_3 and ranks != trainer.world_size):
            return None
        if (kind == files.DEEPSPEED and not is_stage_3) or (
            zero.is_deepspeed(trainer) and not zero.is_stage_3(trainer)
        ):
            raise ValueError(
                f"The checkpoint was written with {kind}, in a layout that this run cannot load: ZeRO-1 and ZeRO-2"
                " continue only their own checkpoints, on the same number of ranks. Use the strategy that wrote it,"
                " or run `grpo-lightning export` and start a new run from the exported model."
            )
        return cls(trainer, path)

    def _read(self) -> dict[str, Any]:
        trainer, checkpoint = self._trainer, read_checkpoint(self._path)
        module, saved = trainer.lightning_module, schema.read(checkpoint)
        fsdp.reshard(module)
        self._parameters = {name: one for name, one in module.named_parameters() if one.requires_grad}
        if strategies.checkpoint_kind(trainer) != files.UNSHARDED:  # Lightning loads an unsharded module itself.
            strategies.load_whole_weights(trainer, checkpoint["state_dict"])
        if trainer.state.fn != "fit":
            return checkpoint
        if "lr_schedulers" not in checkpoint:
            raise ValueError(
                f"{self._path} holds only weights, so training cannot resume from it. Run `grpo-lightning export` and"
                " start a new run from the exported model."
            )
        self._join_references(checkpoint)
        names = saved["optimizer_order"] or default_order(module, len(saved["optimizer_settings"]["groups"]))  # type: ignore[index]
        self._optimizer_state = read_optimizer_state(self._path, checkpoint, names)
        if (engine := zero.engine_of(trainer)) is not None:
            for flat, group in _flat_groups(engine):
                flat.data.copy_(self._flattened(group, checkpoint["state_dict"].__getitem__))
        return checkpoint | {"optimizer_states": []}

    def restore_optimizer(self) -> None:
        """Load the optimizer's state.

        Call this when training starts: by then every strategy has built its optimizer.
        """
        if (saved := self._optimizer_state) is None:
            return
        self._optimizer_state, engine = None, zero.engine_of(self._trainer)
        optimizer = self._trainer.optimizers[0] if engine is None else engine.basic_optimizer
        for group, rate in zip(optimizer.param_groups, saved.rates, strict=True):
            group.update({} if rate is None else {"lr": rate})
        states: dict[Tensor, dict[str, Any]] = {}
        if engine is None:
            for name, parameter in self._parameters.items():
                own = saved.of(name).items()
                states[parameter] = {key: self._cut(name, x) if _is_by_weight(x) else x for key, x in own}
        for flat, group in _flat_groups(engine) if engine is not None else ():
            states[flat] = self._flat_state(group, saved)
        on_device = any(group.get("fused") or group.get("capturable") for group in optimizer.param_groups)
        for parameter, state in states.items():
            for key, value in state.items():
                if isinstance(value, Tensor) and (value.ndim or on_device):
                    value = value.to(parameter.device)
                optimizer.state[parameter][key] = value.clone() if isinstance(value, Tensor) else value

    def _cut(self, name: str, value: Tensor) -> Tensor:
        return shard_like(self._checked(name, value), self._parameters[name])

    def _checked(self, name: str, value: Tensor) -> Tensor:
        if value.shape != whole_shape(self._parameters[name]):
            raise ValueError(
                f"The optimizer's state for `{name}` does not have that weight's shape, so it cannot be sharded"
                " differently. Continue with the strategy and the number of ranks that wrote the checkpoint."
            )
        return value

    def _flat_state(self, group: list[Any], saved: OptimizerState) -> dict[str, Any]:
        """The flat state that ZeRO-3 keeps for a group of parameters. A parameter with no saved state gets zeros."""
        first = next(filter(None, (saved.of(name) for name in self._names(group))), {})

        def moment(key: str) -> Tensor:
            def of(name: str) -> Tensor:
                own = saved.of(name).get(key)
                return torch.zeros(whole_shape(self._parameters[name])) if own is None else own

            return self._flattened(group, of)

        return {key: moment(key) if _is_by_weight(value) else value for key, value in first.items()}

    def _flattened(self, group: list[Any], whole: Any) -> Tensor:
        """This rank's shard of each parameter's tensor, concatenated, in fp32."""
        parts = []
        for name, parameter in zip(self._names(group), group, strict=True):
            size = parameter.ds_tensor.ds_numel
            part = self._checked(name, whole(name)).detach().flatten()[dist.get_rank() * size :][:size]
            parts.append(F.pad(part.float(), (0, size - len(part))))
        return torch.cat(parts)

    def _names(self, group: list[Any]) -> list[str]:
        names = {id(parameter): name for name, parameter in self._parameters.items()}
        return [names[id(parameter)] for parameter in group]

    def _join_references(self, checkpoint: dict[str, Any]) -> None:
        """Reassemble the reference's weights. Under ZeRO-3, each rank saved only its own shard of them."""
        ranks, _ = files.zero_layout(self._path)
        by_rank = [read_header(self._path, rank)["callbacks"] for rank in range(ranks)]
        for key, state in checkpoint["callbacks"].items() if by_rank else ():
            for name, part in dict(state.get("snapshot", {}) if "ReferencePolicy" in key else {}).items():
                owner = key.partition("'model_attr': '")[2].partition("'")[0]
                if part.shape != (shape := whole_shape(self._parameters[f"{owner}.{name}"])):
                    parts = [own[key]["snapshot"][name] for own in by_rank]
                    state["snapshot"][name] = torch.cat(parts)[: shape.numel()].view(shape)


def _is_by_weight(value: object) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0


def _flat_groups(engine: Any) -> list[tuple[Tensor, list[Any]]]:
    """Each flat fp32 tensor that ZeRO-3's optimizer updates, with the parameters that it holds."""
    return list(zip(engine.optimizer.fp32_partitioned_groups_flat, engine.optimizer.fp16_groups, strict=True))
