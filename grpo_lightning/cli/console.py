"""Keeps other libraries' routine messages out of the command's output."""

import logging
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from tqdm import tqdm
from transformers.utils.logging import set_tqdm_hook

from grpo_lightning.training.noise import LIGHTNING_LOGGERS, MessageFilter

# These log messages are hidden. The command prints the same information itself where it matters.
ROUTINE_MESSAGES = MessageFilter(
    r"(\[rank: \d+\] )?Seed set to",
    "[GT]PU available",
    r"LOCAL_RANK: \d+ - CUDA_VISIBLE_DEVICES",
    "Restor(ing|ed all) states from the checkpoint",
    "Loaded model weights from the checkpoint",
    "`Trainer.fit` stopped: `max_",
    "[Ii]nitializing (deepspeed )?distributed",
    "Setting (ds_)?accelerator to",
    "-+\ndistributed_backend=",
    # PEFT imports bitsandbytes, which on some CPUs looks for an optional 4-bit kernel even if nothing is quantized.
    "Failed to load CPU gemm_4bit_forward",
    "Skipping publisher trust check for 'kernels-community/quantization-bitsandbytes'",
)
UNACTIONABLE_WARNINGS = (
    # The parser causes this warning when it fills in LoraConfig's defaults.
    "`loftq_config` specified but will be ignored",
    # A run's folder holds checkpoints whenever the run is continued, and a continued run is exact.
    "Checkpoint directory .* exists and is not empty",
    "You're resuming from a checkpoint that ended before the epoch ended",
    # `validate`, `test` and `predict` need none of the callbacks of `fit`.
    "Be aware that when using `ckpt_path`, callbacks used to create the checkpoint",
    # This warning recommends Lightning's tool for merging shards, but `export` merges them itself.
    "When saving the DeepSpeed Stage 3 checkpoint",
)
# A FutureWarning from one of these libraries is about how they call each other, so the user cannot fix it.
LIBRARIES = r"(torch|lightning|deepspeed|transformers|peft|bitsandbytes|datasets)(\.|$)"
LOGGERS = (
    *LIGHTNING_LOGGERS,
    *("lightning.pytorch.strategies.deepspeed", "DeepSpeed"),
    *("bitsandbytes.backends.cpu.ops", "kernels._internals.hf_hub"),
)
# Loading or saving weights shows a bar only if it takes longer than this.
BAR_DELAY_SECONDS = 5


@contextmanager
def quiet_libraries() -> Iterator[None]:
    os.environ.setdefault("JSONARGPARSE_DEPRECATION_WARNINGS", "off")
    for message in UNACTIONABLE_WARNINGS:
        warnings.filterwarnings("ignore", message=message)
    warnings.filterwarnings("ignore", category=FutureWarning, module=LIBRARIES)
    with ExitStack() as undo:
        for logger in map(logging.getLogger, LOGGERS):
            logger.addFilter(ROUTINE_MESSAGES)
            undo.callback(logger.removeFilter, ROUTINE_MESSAGES)
        undo.callback(set_tqdm_hook, set_tqdm_hook(_delayed_bar))
        undo.callback(setattr, warnings, "formatwarning", warnings.formatwarning)
        undo.callback(setattr, warnings, "showwarning", warnings.showwarning)
        warnings.formatwarning = _format_warning
        warnings.showwarning = partial(_above_the_bar, warnings.showwarning)
        yield


def _delayed_bar(make_bar: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    return make_bar(*args, **options | {"delay": BAR_DELAY_SECONDS, "leave": False})


def _format_warning(message: Any, *_: Any, **__: Any) -> str:
    return f"warning: {message}\n"


def _above_the_bar(show: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Print a warning above the progress bar. It would otherwise start in the middle of the bar's line."""
    with tqdm.external_write_mode():
        show(*args, **kwargs)
