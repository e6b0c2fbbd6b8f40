"""`grpo-lightning export`."""

from pathlib import Path
from typing import Any

from grpo_lightning.checkpoint_io import schema
from grpo_lightning.checkpoint_io.files import kind_of, newest
from grpo_lightning.checkpoint_io.reading import read_header
from grpo_lightning.cli.run_folder import RunFolder
from grpo_lightning.engines import Sampling
from grpo_lightning.export.folder import check_can_export, dtype_named, write_export
from grpo_lightning.export.processor import processor_of
from grpo_lightning.module import GRPOModule
from grpo_lightning.objective import Objective
from grpo_lightning.policy.chat_template import ChatTemplate
from grpo_lightning.policy.tokens import stop_token_ids
from grpo_lightning.training.hyperparameters import CODE


def export(
    ckpt_path: Path,
    dirpath: Path,
    merge: bool = False,
    model: str | None = None,
    tokenizer: str | None = None,
    trust_remote_code: bool = False,
    dtype: str | None = None,
) -> None:
    """Turn a checkpoint, sharded or not, into a folder that from_pretrained and vLLM load.

    Args:
        ckpt_path: A checkpoint, or a run's folder to take its newest.
        dirpath: The folder to write.
        merge: Write whole weights with the adapter merged in.
        model: The hub id or folder of the model that the run started from, if it has moved.
        tokenizer: The hub id or folder of its tokenizer, and of any processor, if that has moved.
        trust_remote_code: Run Python code that comes with the model or tokenizer.
        dtype: That of whole weights, such as bfloat16. By default the trained one, or fp32 after a merge.
    """
    precision = dtype_named(dtype)
    ckpt_path, dirpath = ckpt_path.expanduser(), dirpath.expanduser()
    if ckpt_path.is_dir() and not kind_of(ckpt_path):
        ckpt_path = newest([RunFolder(ckpt_path).checkpoints, ckpt_path]) or ckpt_path
    moved: dict[str, Any] = {name: value for name, value in {"model": model, "tokenizer": tokenizer}.items() if value}
    module = GRPOModule.load_from_checkpoint(ckpt_path, trust_remote_code=trust_remote_code, **_no_code(), **moved)
    check_can_export(module.model, dirpath, merge, precision)
    if (text := schema.read(read_header(ckpt_path))["text"]) is None:  # Format 1 does not say what training used.
        template = ChatTemplate(module.tokenizer)
        stop_ids = stop_token_ids(module.model, template, chat=template.exists)
        text = schema.TextSettings(chat_template=None, stop_token_ids=sorted(stop_ids), long_rope=False)
    write_export(module.model, module.tokenizer, text, dirpath, merge, precision, processor_of(module._models.source))
    print(f"Exported {ckpt_path} to {dirpath}")


def _no_code() -> dict[str, Any]:
    """Stands in for the arguments that a checkpoint cannot hold, and those that go with them. Exporting reads none."""
    stand_ins = {"rewards": [lambda completions: [None] * len(completions)], "objective": Objective()}
    return stand_ins | {"sampling": Sampling(), "val_sampling": None, **dict.fromkeys(CODE)}
