"""vLLM's private names."""

import sys

from grpo_lightning._compat.library import Library

vllm = Library("vllm")


def keep_process_groups(llm: object) -> None:
    """When `llm` is collected, it would destroy every process group: the trainer's, and a later engine's."""
    vllm.get(llm, "llm_engine.engine_core._finalizer").detach()


def forget_adapter_addresses() -> None:
    """The kernels for adapters keep tables of addresses, which outlive an engine."""
    if kernels := sys.modules.get("vllm.lora.ops.triton_ops.utils"):
        for table in ("_LORA_A_PTR_DICT", "_LORA_B_PTR_DICT"):
            vllm.get(kernels, table).clear()
