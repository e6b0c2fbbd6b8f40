"""A fit from Python needs none of the libraries that read data sets, command lines or JSON Schemas."""

import subprocess
import sys
from typing import get_args, get_type_hints

import pytest

from grpo_lightning import GRPOModule, PromptDataModule
from grpo_lightning.engines import VLLMServerEngine

FIT = """
import sys

model_folder, libraries = sys.argv[1:]
LAZY = ["datasets", "jsonargparse", "jsonschema", "referencing"]
if libraries == "absent":
    sys.modules.update(dict.fromkeys(LAZY))  # Python then neither finds nor imports them.

import lightning as L

from grpo_lightning import GRPOModule, PromptDataModule, Sampling, callbacks, engines, rewards
from grpo_lightning.data import Addition

engines.VLLMServerEngine(api_key="sesame")
sampling = Sampling(num_generations=2, max_completion_length=2)
for steps, checkpoint in [(1, None), (2, "last.ckpt")]:
    module = GRPOModule(model_folder, [rewards.last_number], sampling=sampling, val_every_n_steps=1)
    data = PromptDataModule([{"prompt": "1+2", "answer": 3}], val=Addition("val"), prompts_per_step=1)
    saver = callbacks.AlignedCheckpoint(".", "last", every_n_train_steps=1, enable_version_counter=False)
    trainer = L.Trainer(accelerator="cpu", max_steps=steps, limit_val_batches=1, callbacks=[saver], logger=False)
    trainer.fit(module, datamodule=data, ckpt_path=checkpoint)
    assert trainer.global_step == steps
    assert "val/reward" in trainer.callback_metrics

imported = [name for name in LAZY if sys.modules.get(name)]
assert not imported, imported
"""


@pytest.mark.parametrize("libraries", ["absent", "installed"])
def test_a_fit_on_a_list_imports_none_of_them(model_folder, libraries):
    result = subprocess.run([sys.executable, "-c", FIT, model_folder, libraries], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_the_annotations_still_name_their_types():
    from datasets import Dataset, IterableDataset
    from jsonargparse.typing import SecretStr
    from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable

    module, data, engine = (get_type_hints(kind.__init__) for kind in (GRPOModule, PromptDataModule, VLLMServerEngine))
    assert module["optimizer"] == OptimizerCallable | None
    assert module["lr_scheduler"] == LRSchedulerCallable | None
    assert {Dataset, IterableDataset} <= set(get_args(data["train"])) & set(get_args(data["val"]))
    assert engine["api_key"] == SecretStr | None
