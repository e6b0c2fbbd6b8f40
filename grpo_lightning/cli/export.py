"""`grpo-lightning export`: turns a checkpoint into a Hugging Face folder, and pushes that folder to the Hub."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from grpo_lightning.checkpoint_io import schema
from grpo_lightning.checkpoint_io.reading import read_header
from grpo_lightning.cli.metrics_file import MetricsFile
from grpo_lightning.cli.run_folder import RunFolder, checkpoint_at
from grpo_lightning.engines import Sampling
from grpo_lightning.export import hub
from grpo_lightning.export.card import Card, GRPORun, Optimizer
from grpo_lightning.export.folder import adapter_base, check_can_export, dtype_named, source_models, write_export
from grpo_lightning.export.manifest import Manifest
from grpo_lightning.export.processor import processor_of
from grpo_lightning.export.readme import write_card
from grpo_lightning.export.results import Results
from grpo_lightning.export.usage import Usage
from grpo_lightning.module import GRPOModule
from grpo_lightning.objective import Objective
from grpo_lightning.policy.chat_template import ChatTemplate
from grpo_lightning.policy.tokens import stop_token_ids
from grpo_lightning.training.hyperparameters import CODE
from grpo_lightning.training.metrics import TEACHER_GAP


def export(
    *,
    ckpt_path: Path | None = None,
    dirpath: Path,
    merge: bool = False,
    model: str | None = None,
    tokenizer: str | None = None,
    trust_remote_code: bool = False,
    dtype: str | None = None,
    hub_model_id: str | None = None,
    hub_private_repo: bool | None = None,
) -> None:
    """Turn a checkpoint into a folder that from_pretrained and vLLM can load, and optionally push it to the Hub.

    Args:
        ckpt_path: A checkpoint, sharded or not, or a run's folder to use its newest checkpoint. Leave it out to push
            the export that is already in --dirpath.
        dirpath: The folder to write.
        merge: Merge the adapter into the base model and save all weights.
        model: The new hub id or folder of the model that the run started from, if that model has moved.
        tokenizer: The new hub id or folder of the tokenizer and the processor, if they have moved.
        trust_remote_code: Run Python code that comes with the model or tokenizer.
        dtype: The dtype of the saved weights, such as bfloat16. The default is the dtype of training, or fp32 after a
            merge. It does not apply to an adapter.
        hub_model_id: Push the export to this repository on the Hugging Face Hub, such as my-name/my-model. The token
            comes from HF_TOKEN or `hf auth login`.
        hub_private_repo: Whether a new repository is private. With true, an existing public repository is refused.
    """
    hub.check_options(hub_model_id, hub_private_repo)
    precision, dirpath = dtype_named(dtype), dirpath.expanduser()
    moved: dict[str, Any] = {name: value for name, value in {"model": model, "tokenizer": tokenizer}.items() if value}
    if ckpt_path is None:
        if hub_model_id is None or merge or moved or dtype:
            raise ValueError(
                "Give --ckpt_path, the checkpoint or run folder to export. You can leave it out only to push an"
                " existing export unchanged, with --dirpath and --hub_model_id."
            )
        manifest = Manifest.read(dirpath)
        options = hub_private_repo, manifest.adapter_base, "adapter_config.json" in manifest.files
        hub.push(dirpath, hub.prepare_repository(hub_model_id, *options, manifest.source_models), hub_private_repo)
        return

    ckpt_path = checkpoint_at(ckpt_path.expanduser())
    module = GRPOModule.load_from_checkpoint(ckpt_path, trust_remote_code=trust_remote_code, **_no_code(), **moved)
    check_can_export(module.model, dirpath, merge, precision)
    header, processor = read_header(ckpt_path), processor_of(module._models.source)
    saved, usage = schema.read(header), Usage.of(module.model, merge, module.tokenizer)
    options = hub_private_repo, adapter_base(module.model), usage.is_adapter
    run = GRPORun(header["hyper_parameters"] | {"model": module.hparams_initial["model"]}, saved["settings"])
    sources = source_models(module.model, run)
    repo_id = hub_model_id and hub.prepare_repository(hub_model_id, *options, sources)

    card = Card.of(module.model, usage, header["global_step"], _optimizer(saved["optimizer_settings"]), run)
    if (text := saved["text"]) is None:  # Checkpoints of format 1 do not record the template and the stop tokens.
        template = ChatTemplate(module.tokenizer)
        stop_ids = stop_token_ids(module.model, template, chat=template.exists)
        text = schema.TextSettings(chat_template=None, stop_token_ids=sorted(stop_ids), long_rope=False)
    write_export(module.model, module.tokenizer, text, dirpath, merge, precision, processor, sources)
    write_card(dirpath, card.text(_results(header, ckpt_path)))
    print(f"Exported {ckpt_path} to {dirpath}")
    if repo_id:
        hub.push(dirpath, repo_id, hub_private_repo)


def _no_code() -> dict[str, Any]:
    """Placeholders for the arguments that a checkpoint cannot hold, such as functions. An export uses none of them."""
    stand_ins = {"rewards": [lambda completions: [None] * len(completions)], "objective": Objective()}
    return stand_ins | {"sampling": Sampling(), "val_sampling": None, **dict.fromkeys(CODE)}


def _optimizer(settings: Mapping[str, Any] | None) -> Optimizer | None:
    """A checkpoint holds the `repr` of each of the optimizer's settings, and of the scheduler's name and state."""
    if not settings:
        return None
    group, rate = settings["groups"][0], None
    with suppress(TypeError, ValueError):  # Some optimizers have no learning rate.
        rate = float(group.get("initial_lr", group.get("lr")))
    scheduler = re.match(r"\('(?!NoneType')(\w+)'", settings["schedule"])
    return Optimizer(settings["class"], rate, scheduler[1] if scheduler else None)


def _results(header: Mapping[str, Any], ckpt_path: Path) -> Results:
    """The figures in the checkpoint, and those in the metrics.csv of its run.

    A checkpoint is often saved just before the validation of its step, which is then only in metrics.csv. A validation
    row's `step` column does not say exactly which weights were validated, so the training rows before it are counted.
    """
    results, folder = Results.saved_in(header), RunFolder(ckpt_path.resolve().parent.parent)
    is_in_run = ckpt_path.resolve().parent == folder.checkpoints and "RunRecord" in header.get("callbacks", {})
    steps = 0
    for row in MetricsFile(folder.metrics).rows() if is_in_run else ():
        figures = {name: float(cell) for name, cell in row.items() if re.fullmatch(r"-?[\d.]+(e.?\d+)?", cell or "")}
        is_validation = figures.keys() & {"val/reward", f"val/{TEACHER_GAP}"}
        if figures.keys() & {"reward", TEACHER_GAP}:
            if figures["step"] != steps or steps == header["global_step"]:  # A step was not logged, or this is the end.
                break
            steps += 1
            results.add_training(steps, figures)
        elif is_validation and figures["step"] <= steps and (steps or "epoch" not in figures):
            results.add_validation(steps, figures)
    return results
