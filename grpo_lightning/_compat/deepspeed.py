"""DeepSpeed's private names."""

from typing import Any

from torch import Tensor, nn

from grpo_lightning._compat.library import Library
from grpo_lightning._compat.torch import forward_hooks

deepspeed = Library("deepspeed")


def use_gloo_on_cpus() -> None:
    """Its shared-memory collectives take minutes to compile, and gloo does the same job."""
    deepspeed.load("deepspeed.ops.__compatible_ops__")["deepspeed_shm_comm"] = False


def merge_partitions(by_rank: list[list[Tensor]], layout: list[Any]) -> dict[str, Any]:
    """From each rank's flat tensors under ZeRO-3 to one for each parameter, which `contiguous()` puts together."""
    merged: dict[str, Any] = {}
    deepspeed.load("deepspeed.utils.zero_to_fp32._zero3_merge_trainable_params")(merged, len(by_rank), by_rank, layout)
    return merged


def detach_old_engines(root: nn.Module) -> None:
    """Take an earlier stage's engine off `root`. Lightning leaves its hooks on, to run beside the next engine's."""
    links = (
        vars(parameter).get(name) for parameter in root.parameters() for name in ("_z3_optimizer", "_zero_optimizer")
    )
    for optimizer in {id(link): link for link in links if link is not None}.values():
        optimizer.destroy()
    for module in root.modules():
        for hooks in forward_hooks(module):
            for key in [key for key, hook in hooks.items() if getattr(hook, "__module__", "").startswith("deepspeed.")]:
                del hooks[key]
        # A new engine would keep these, and they call into the old one.
        for name in ("pre_bwd_fn", "post_bwd_fn"):
            vars(module).pop(name, None)


def writing_methods(engine: Any) -> list[tuple[Any, str]]:
    """Those through which an engine writes a checkpoint's files, each with its object. None for anything else."""
    if not hasattr(engine, "checkpoint_engine"):
        return []
    return [(engine.checkpoint_engine, "save"), (engine, "_copy_recovery_script")]
