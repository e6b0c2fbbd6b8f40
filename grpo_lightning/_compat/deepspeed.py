"""DeepSpeed's private names."""

from typing import Any

from torch import Tensor, nn

from grpo_lightning._compat.library import Library
from grpo_lightning._compat.torch import forward_hooks

deepspeed = Library("deepspeed")


def use_gloo_on_cpus() -> None:
    """Makes DeepSpeed use gloo, because its own shared-memory collectives take minutes to compile."""
    deepspeed.load("deepspeed.ops.__compatible_ops__")["deepspeed_shm_comm"] = False


def merge_partitions(by_rank: list[list[Tensor]], layout: list[Any]) -> dict[str, Any]:
    """Turns the flat tensors of all ZeRO-3 ranks into one lazy tensor per parameter.

    Call `contiguous()` on a lazy tensor to assemble the parameter.
    """
    merged: dict[str, Any] = {}
    deepspeed.load("deepspeed.utils.zero_to_fp32._zero3_merge_trainable_params")(merged, len(by_rank), by_rank, layout)
    return merged


def detach_old_engines(root: nn.Module) -> None:
    """Removes the DeepSpeed engine of an earlier stage, such as `validate`, from `root`.

    Lightning leaves the old engine's hooks in place, so they would run beside the hooks of the next engine.
    """
    links = (
        vars(parameter).get(name) for parameter in root.parameters() for name in ("_z3_optimizer", "_zero_optimizer")
    )
    for optimizer in {id(link): link for link in links if link is not None}.values():
        optimizer.destroy()
    for module in root.modules():
        for hooks in forward_hooks(module):
            for key in [key for key, hook in hooks.items() if getattr(hook, "__module__", "").startswith("deepspeed.")]:
                del hooks[key]
        # A new engine would reuse these functions, which call the old engine.
        for name in ("pre_bwd_fn", "post_bwd_fn"):
            vars(module).pop(name, None)


def writing_methods(engine: Any) -> list[tuple[Any, str]]:
    """The (object, method name) pairs with which DeepSpeed writes a checkpoint. Empty for a model without DeepSpeed."""
    if not hasattr(engine, "checkpoint_engine"):
        return []
    return [(engine.checkpoint_engine, "save"), (engine, "_copy_recovery_script")]
