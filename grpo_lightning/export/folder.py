"""Writes an export, reads it back, and only then puts it in place."""

import copy
import shutil
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from peft import PeftModel

from grpo_lightning._common.arguments import require_choice
from grpo_lightning._common.models import causal_lm, quantization_of
from grpo_lightning.distributed import fsdp
from grpo_lightning.distributed.weights import unsharded_copy
from grpo_lightning.export.adapter import check_can_undo_split, compared_layers, write_adapter
from grpo_lightning.export.processor import OWN_TEMPLATE_FILE
from grpo_lightning.export.read_back import ExportError
from grpo_lightning.export.text import write_text_files
from grpo_lightning.export.whole import write_whole

if TYPE_CHECKING:
    from grpo_lightning.checkpoint_io.schema import TextSettings

# An earlier export that was split differently leaves these, and a loader might prefer them to the new files.
WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors")


def dtype_named(name: str | torch.dtype | None) -> torch.dtype | None:
    if name is None:
        return None
    require_choice("dtype", short := str(name).removeprefix("torch."), ("float32", "bfloat16", "float16"))
    return getattr(torch, short)


def check_can_export(model: Any, folder: Path, merge: bool, dtype: torch.dtype | None = None) -> None:
    is_adapter = isinstance(model, PeftModel) and not merge
    if any(folder.glob("model*.safetensors" if is_adapter else "adapter_config.json")):
        found, new = ("a whole model", "an adapter") if is_adapter else ("an adapter", "a whole model")
        raise FileExistsError(
            f"{folder} holds {found}, which loaders would mix up with {new}. Export to another folder."
        )
    base = model.name_or_path if isinstance(model, PeftModel) else ""
    if base and Path(str(base)).resolve() == folder.resolve():
        raise FileExistsError(f"{folder} holds the base that this run's checkpoints need. Export to another folder.")
    if merge and isinstance(model, PeftModel) and quantization_of(model):
        raise ValueError(
            "Merging into quantized weights would round the adapter away. Export the adapter, and merge it into the"
            " unquantized model."
        )
    if is_adapter:
        check_can_undo_split(model)
    if is_adapter and dtype is not None:
        raise ValueError("`dtype` applies to whole weights, and an adapter is small. Leave it unset, or set `merge`.")


def copy_for_export(model: Any, merge: bool, device: str) -> Any:
    """An unsharded copy. Of an adapter's base it has only the embeddings, which PEFT may save, and a few layers."""
    if merge or not isinstance(model, PeftModel):
        return unsharded_copy(model, device)
    fsdp.reshard(model)
    parts = (model.get_input_embeddings(), model.get_output_embeddings(), *compared_layers(model).values())
    needed = {id(parameter) for part in parts if part is not None for parameter in part.parameters()}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad or name.endswith("bias") or model.peft_config.keys() & set(name.split(".")):
            needed.add(id(parameter))
    return unsharded_copy(model, device, needs=lambda parameter: id(parameter) in needed)


def write_export(
    model: Any,
    tokenizer: Any,
    text: "TextSettings | None",
    folder: Path,
    merge: bool,
    dtype: torch.dtype | None,
    processor: Any = None,
) -> None:
    """It consumes `model`. An earlier export in `folder` stays whole until the new one is on disk and checked."""
    is_adapter, base = isinstance(model, PeftModel) and not merge, causal_lm(model)
    draft, generation = folder / ".partial", getattr(base, "generation_config", None)
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    if text and text["long_rope"]:
        _keep_long_frequencies(base, is_adapter)
    try:
        try:
            if is_adapter:
                write_adapter(model, draft)
            else:
                write_whole(model, draft, dtype)
        except ExportError as error:
            shutil.rmtree(kept := folder / "unverified", ignore_errors=True)
            draft.rename(kept)
            raise ExportError(f"The export is not the model that was trained: {error}. It is in {kept}.") from None
        # An adapter is written for the class with the tower, even if it was trained on the language model alone.
        takes_images = is_adapter or hasattr(getattr(base, "config", None), "vision_config")
        write_text_files(base, generation, tokenizer, processor if takes_images else None, text, draft)
        _move_in(draft, folder, is_adapter)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _keep_long_frequencies(model: Any, is_adapter: bool) -> None:
    """transformers would give a short text LongRoPE's short ones, with which the model was not trained."""
    model.config = copy.deepcopy(model.config)
    rope = model.config.get_text_config().rope_parameters
    rope["short_factor"] = rope["long_factor"]
    if is_adapter:
        warnings.warn(
            "The adapter was trained with LongRoPE's long frequencies, as vLLM serves it by default. To load it in"
            " transformers, set its base's `short_factor` to the `long_factor`, or export it with `merge`.",
            stacklevel=1,
        )


def _move_in(draft: Path, folder: Path, is_adapter: bool) -> None:
    written = {path.relative_to(draft) for path in draft.rglob("*") if path.is_file()}
    for name in written:
        # PEFT's blank card must not replace a real one.
        if name.name != "README.md" or not (folder / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).replace(folder / name)
    if Path("processor_config.json") in written and Path(OWN_TEMPLATE_FILE) not in written:
        (folder / OWN_TEMPLATE_FILE).unlink(missing_ok=True)
    for stale in [path for pattern in WEIGHT_FILES for path in folder.glob(pattern)]:
        if Path(stale.name) not in written and not is_adapter:
            stale.unlink()
