"""What GRPOModule changes in Lightning's checkpoints."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_warn
from peft import PeftModel
from torch import Tensor, nn

from grpo_lightning.distributed import fsdp
from grpo_lightning.distributed.weights import held_values, ranks_sharing

KEY = "grpo_lightning"
FORMAT_VERSION = 1
# A sum in int64 first copies its input, at 8 bytes an element.
SUMMED_AT_ONCE = 2**21
OTHER_BASE = (
    "The checkpoint's adapter was trained on other base weights than this model has. If the run's base was merged or"
    " changed in memory, give that same model as `model`."
)


def own_state(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """GRPOModule's part of `checkpoint`, if this release can read it."""
    if KEY not in checkpoint:
        raise ValueError("GRPOModule did not write this checkpoint. To start from other weights, pass them as `model`.")
    if (version := checkpoint[KEY]["format_version"]) > FORMAT_VERSION:
        raise ValueError(
            f"The checkpoint has format {version}, and this release reads up to {FORMAT_VERSION}. Upgrade"
            " grpo-lightning."
        )
    return checkpoint[KEY]


def frozen_weights(model: nn.Module) -> set[str]:
    """By their names in the module."""
    named = model.named_parameters(prefix="model", remove_duplicate=False)
    return {name for name, parameter in named if not parameter.requires_grad}


def base_weights(model: nn.Module) -> set[str]:
    """The frozen weights under an adapter, which no checkpoint holds."""
    return frozen_weights(model) if isinstance(model, PeftModel) else set()


def base_fingerprint(model: nn.Module) -> int | None:
    """The same number for the same base under an adapter, in fp32 or bf16, however it is sharded. None if unknown."""
    if not isinstance(model, PeftModel):
        return None
    if isinstance(getattr(model.active_peft_config, "init_lora_weights", True), str):
        return None  # PiSSA and its like change the base, and not to the last bit alike on every machine.
    fsdp.reshard(model)
    frozen = [parameter for parameter in model.parameters() if not parameter.requires_grad]
    if any(p.dtype not in (torch.float32, torch.bfloat16) or getattr(p, "nvme_swapper", None) for p in frozen):
        return None
    return sum(ranks_sharing(model).gather(sum(map(_sum_of_bits, map(held_values, frozen)))))


def _sum_of_bits(weight: Tensor) -> int:
    parts = weight.flatten().split(SUMMED_AT_ONCE)
    return int(sum(part.bfloat16().view(torch.int16).sum(dtype=torch.int64) for part in parts))


def is_other_base(saved: int | None, current: int | None) -> bool:
    return saved is not None and current is not None and saved != current


def missing_weights(saved: Collection[str], model: nn.Module) -> list[str]:
    """The trainable weights that `saved` lacks. One name is enough for tied weights."""
    named = dict(model.named_parameters(prefix="model", remove_duplicate=False))
    found = {id(parameter) for name, parameter in named.items() if name in saved}
    return [name for name, parameter in named.items() if parameter.requires_grad and id(parameter) not in found]


def check_fits(saved: Collection[str], model: nn.Module) -> None:
    known = {name for name, _ in model.named_parameters("model", remove_duplicate=False)}
    known |= {name for name, _ in model.named_buffers("model", remove_duplicate=False)}
    unknown = [name for name in saved if name.startswith("model.") and name not in known and "_extra_state" not in name]
    for names, fault in ((missing_weights(saved, model), "lacks"), (unknown, "has no place here for")):
        if names:
            raise ValueError(
                f"The checkpoint does not fit this model: it {fault} {len(names)} weights, such as `{names[0]}`. Give"
                " the `model` and `peft_config` that it was trained with."
            )


def warn_of_changes(saved: Mapping[str, Any], current: Mapping[str, Any], loss: str) -> bool:
    """Say which settings differ from the checkpoint's, and return whether any does."""
    changes = [
        f"{name} {saved[name]!r} -> {value!r}" for name, value in current.items() if saved.get(name, value) != value
    ]
    if changes:
        rank_zero_warn(f"Settings differ from the checkpoint's, so this is not {loss}: {'; '.join(changes)}.")
    return bool(changes)


def rewind_to_step(checkpoint: dict[str, Any], steps_per_epoch: int, accumulation: int) -> None:
    """Rewrite the loop's progress to say: `global_step` whole steps are done, and nothing else has begun.

    What Lightning saved depends on the hook that saved it and on the accumulation of the time. Restored as it is, it
    can repeat or skip batches, or train nothing at all.
    """
    step = checkpoint["global_step"]
    epoch, step_in_epoch = divmod(step, steps_per_epoch)

    def counts(done: int, **others: int) -> dict[str, int]:
        return dict.fromkeys(("ready", "started", "processed", "completed"), done) | others

    def batches(steps: int) -> dict[str, int]:
        return counts(steps * accumulation, completed=steps * accumulation - 1)

    # Lightning reads these as "in `on_train_batch_end`, and about to start the epoch". It then runs the hooks of the
    # epoch's start and completes that batch, which is why two counters are one short.
    epochs = counts(epoch, ready=epoch + 1)
    checkpoint["loops"]["fit_loop"] |= {
        "state_dict": {},
        "epoch_progress": {"total": epochs, "current": epochs},
        "epoch_loop.state_dict": {"_batches_that_stepped": step - 1},
        "epoch_loop.batch_progress": {
            "total": batches(step),
            "current": batches(step_in_epoch),
            "is_last_batch": False,
        },
        "epoch_loop.val_loop.batch_progress": {"total": counts(0), "current": counts(0), "is_last_batch": False},
    }
