"""Writes a model as a folder that `from_pretrained` loads."""

import copy
import shutil
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from torch import nn

from grpo_lightning._common.models import quantization_of
from grpo_lightning.distributed import fsdp
from grpo_lightning.distributed.weights import unsharded_copy

# An earlier export that was split differently leaves these, and a loader might prefer them to the new files.
WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors")


def check_can_export(model: Any, folder: Path, merge: bool) -> None:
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


def copy_for_export(model: Any, merge: bool, device: str) -> Any:
    """An unsharded copy. Of an adapter's base it has only the embeddings, which PEFT may save too."""
    if merge or not isinstance(model, PeftModel):
        return unsharded_copy(model, device)
    fsdp.reshard(model)
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    needed = {id(parameter) for end in ends if end is not None for parameter in end.parameters()}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad or name.endswith("bias") or model.peft_config.keys() & set(name.split(".")):
            needed.add(id(parameter))
    return unsharded_copy(model, device, needs=lambda parameter: id(parameter) in needed)


def write_export(model: Any, tokenizer: Any, folder: Path, merge: bool) -> None:
    """Merging consumes `model`. An earlier export in `folder` stays whole until all of the new one is on disk."""
    if merge and isinstance(model, PeftModel):
        model = _merged(model)
    draft = folder / ".partial"
    shutil.rmtree(draft, ignore_errors=True)
    try:
        model.save_pretrained(str(draft))
        if tokenizer is not None:
            tokenizer.save_pretrained(str(draft))
        written = {path.relative_to(draft) for path in draft.rglob("*") if path.is_file()}
        for name in written:
            if (
                name.name != "README.md" or not (folder / name).exists()
            ):  # PEFT's blank card must not replace a real one.
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (draft / name).replace(folder / name)
        for stale in [path for pattern in WEIGHT_FILES for path in folder.glob(pattern)]:
            if Path(stale.name) not in written and not isinstance(model, PeftModel):
                stale.unlink()
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _merged(model: Any) -> nn.Module:
    """PEFT merges in place, so an adapter on one of two tied weights would change the other too."""
    base, seen = model.get_base_model(), set()
    # PEFT may untie the config, which a copy shares with the model that is being trained.
    base.config = copy.deepcopy(base.config)
    was_tied = getattr(base.config, "tie_word_embeddings", False)
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            if id(parameter) in seen:
                setattr(module, name, nn.Parameter(parameter.detach().clone(), parameter.requires_grad))
            seen.add(id(parameter))
    merged = model.merge_and_unload()

    head, embeddings = merged.get_output_embeddings(), merged.get_input_embeddings()
    if head is not None and was_tied:
        is_tied = torch.equal(head.weight, embeddings.weight)
        merged.config.tie_word_embeddings = merged.config.get_text_config().tie_word_embeddings = is_tied
        if is_tied:
            head.weight = embeddings.weight
    return merged
