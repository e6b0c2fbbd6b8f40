"""Writes an export to a temporary folder, checks it, and only then moves it into place."""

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
from grpo_lightning.export.card import GRPORun
from grpo_lightning.export.manifest import Manifest
from grpo_lightning.export.processor import OWN_TEMPLATE_FILE
from grpo_lightning.export.read_back import ExportError
from grpo_lightning.export.text import write_text_files
from grpo_lightning.export.whole import write_whole

if TYPE_CHECKING:
    from grpo_lightning.checkpoint_io.schema import TextSettings

# An earlier export with another number of shards leaves these files, and a loader might prefer them to the new ones.
WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors")


def dtype_named(name: str | torch.dtype | None) -> torch.dtype | None:
    if name is None:
        return None
    require_choice("dtype", short := str(name).removeprefix("torch."), ("float32", "bfloat16", "float16"))
    return getattr(torch, short)


def adapter_base(model: Any) -> str | None:
    """The hub id or folder of the base model under an adapter. None if `model` has no adapter."""
    return str(getattr(model, "name_or_path", None) or "") if isinstance(model, PeftModel) else None


def source_models(model: Any, run: GRPORun | None) -> list[str]:
    """The hub ids or folders of the base model, of an adapter that training started from, and of a teacher."""
    names = [getattr(causal_lm(model), "name_or_path", None)]
    names += [run.hyperparameters.get("model"), run.settings.get("teacher")] if run else []
    return [name for name in names if isinstance(name, str) and name]


def check_can_export(model: Any, folder: Path, merge: bool, dtype: torch.dtype | None = None) -> None:
    is_adapter = isinstance(model, PeftModel) and not merge
    if any(folder.glob("model*.safetensors" if is_adapter else "adapter_config.json")):
        found, new = ("a whole model", "an adapter") if is_adapter else ("an adapter", "a whole model")
        raise FileExistsError(
            f"{folder} holds {found}, which loaders would mix up with {new}. Export to another folder."
        )
    if (base := adapter_base(model)) and Path(base).resolve() == folder.resolve():
        raise FileExistsError(f"{folder} holds the base model, which the checkpoints need. Export to another folder.")
    if merge and isinstance(model, PeftModel) and quantization_of(model):
        raise ValueError(
            "Merging into quantized weights would round the adapter away. Export the adapter, and merge it into the"
            " unquantized model."
        )
    if is_adapter:
        check_can_undo_split(model)
    if is_adapter and dtype is not None:
        raise ValueError(
            "`dtype` does not apply to an adapter. Leave `dtype` unset, or set `merge` to export all weights."
        )


def copy_for_export(model: Any, merge: bool, device: str) -> Any:
    """An unsharded copy of the model.

    For an adapter, the copy leaves out most base weights. It keeps the embeddings, which PEFT may save, and the layers
    that are compared with the base on disk.
    """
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
    processor: Any,
    sources: list[str],
) -> None:
    """Write everything but the model card. This changes `model` in place, so pass a copy if training goes on.

    An earlier export in `folder` stays intact until the new export is on disk and has been checked.
    """
    is_adapter, base = isinstance(model, PeftModel) and not merge, causal_lm(model)
    draft, generation = folder / ".partial", getattr(base, "generation_config", None)
    base_name = adapter_base(model)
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
            raise ExportError(f"The export differs from the trained model: {error}. It is in {kept}.") from None
        # An adapter is written for the class with the vision tower, even if it was trained without that tower.
        takes_images = is_adapter or hasattr(getattr(base, "config", None), "vision_config")
        write_text_files(base, generation, tokenizer, processor if takes_images else None, text, draft)
        Manifest(_move_in(draft, folder, is_adapter), base_name, sources).write(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _keep_long_frequencies(model: Any, is_adapter: bool) -> None:
    """transformers would use LongRoPE's short frequencies for a short text, but training used only the long ones."""
    model.config = copy.deepcopy(model.config)
    rope = model.config.get_text_config().rope_parameters
    rope["short_factor"] = rope["long_factor"]
    if is_adapter:
        warnings.warn(
            "The adapter was trained with LongRoPE's long frequencies, which vLLM also uses by default. To use it in"
            " transformers, set `short_factor` equal to `long_factor` in the base's config, or export with `merge`.",
            stacklevel=1,
        )


def _move_in(draft: Path, folder: Path, is_adapter: bool) -> list[str]:
    """Returns the names of the files that were moved."""
    (draft / "README.md").unlink(missing_ok=True)  # PEFT's blank model card.
    written = {path.relative_to(draft) for path in draft.rglob("*") if path.is_file()}
    for name in written:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (draft / name).replace(folder / name)
    if Path("processor_config.json") in written and Path(OWN_TEMPLATE_FILE) not in written:
        (folder / OWN_TEMPLATE_FILE).unlink(missing_ok=True)
    for stale in [path for pattern in WEIGHT_FILES for path in folder.glob(pattern)]:
        if Path(stale.name) not in written and not is_adapter:
            stale.unlink()
    return sorted(name.as_posix() for name in written)
