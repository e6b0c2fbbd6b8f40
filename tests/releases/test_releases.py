"""What each release promised still holds. `record.py` made the folders beside this file."""

import csv
import json
import pkgutil
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file

from grpo_lightning import GRPOModule
from tests import tiny
from tests.releases import record
from tests.runs import TOLERANCE, assert_identical, fit, grpo, hashed, update_error, weights

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/signatures.json"))
EXPORT = "adapter_model.safetensors"

# The base model has moved since the checkpoints were written.
pytestmark = pytest.mark.filterwarnings(r"ignore:Settings differ.*that was saved. model [^;]*$")


@pytest.fixture(autouse=True, params=RELEASES, ids=lambda path: path.name)
def _copy(request):
    shutil.copytree(request.param, ".", dirs_exist_ok=True)


def test_every_call_that_worked_still_does():
    current = record.signatures()
    for name, promised in json.loads(Path("signatures.json").read_text()).items():
        arguments = current[name]
        by_position = [argument for argument in promised if not argument.startswith(("keyword_only", "var_keyword"))]
        kept = [
            argument if argument in promised else argument.partition("=")[0]  # It may have gained a default.
            for argument in arguments
        ]
        assert kept[: len(by_position)] == by_position, name
        assert set(promised) <= set(kept), name
        assert all("=" in new for new, old in zip(arguments, kept, strict=True) if old not in promised), name


def test_the_path_that_servers_are_started_with():
    source = Path(pkgutil.resolve_name("grpo_lightning.engines.server").__path__[0], "gloo_backend.py")
    assert "class Extension" in source.read_text()  # Importing it needs vLLM.


@pytest.mark.parametrize("name", record.RUNS)
def test_a_checkpoint_continues_to_the_releases_own_weights(name):
    loaded = GRPOModule.load_from_checkpoint(f"{name}.ckpt", model="model", rewards=[hashed])
    assert loaded.objective == record.module_of(name).objective
    continued = record.train(name, f"{name}.ckpt")
    assert update_error(weights(loaded.model), continued, load_file(f"{name}.safetensors")) < TOLERANCE


def test_a_run_folder_continues_to_the_releases_own_export(capsys):
    saved = GRPOModule.load_from_checkpoint("run/checkpoints/last.ckpt", model="model", rewards=[hashed])
    start = {name.replace(".default", ""): weight for name, weight in weights(saved.model).items()}
    record.command("fit", "--config", "run.yaml")
    assert "Continuing from" in capsys.readouterr().out
    assert update_error(start, load_file(f"run/model/{EXPORT}"), load_file(f"export/{EXPORT}")) < TOLERANCE
    with Path("run/metrics.csv").open() as file:
        assert [row["step"] for row in csv.DictReader(file) if row["reward"]] == ["0", "1", "2"]


def test_a_run_folders_own_config_continues_it(capsys):
    record.command("fit", "--config", "run/config.yaml")
    assert "Continuing from" in capsys.readouterr().out


def test_a_run_folder_continues_when_options_have_been_added_since(capsys):
    """As if the release had lacked these, each of which has a default other than None."""
    path = Path("run/config.yaml")
    header, config = path.read_text().partition("\n")[0], yaml.safe_load(path.read_text())
    del config["model"]["tool_timeout"], config["model"]["objective"]["epsilon"], config["data"]["shuffle"]
    del config["model"]["engine"]["init_args"]["ds3_gather_for_generation"]
    del config["trainer"]["callbacks"][0]["init_args"]["save_top_k"]
    path.write_text(f"{header}\n{yaml.safe_dump(config)}")
    with pytest.raises(FileExistsError, match=r"\(model.objective.epsilon\)"):
        record.command("fit", "--config", "run.yaml", "--model.objective.epsilon", "0.3")
    record.command("fit", "--config", "run.yaml")
    assert "Continuing from" in capsys.readouterr().out


def test_an_export_loads_and_trains_on():
    module, exported = grpo("export"), AutoPeftModelForCausalLM.from_pretrained("export", is_trainable=True)
    assert_identical(weights(module.model), weights(exported))
    assert module.tokenizer.get_vocab() == tiny.tokenizer().get_vocab()
    fit(module)
    assert not any(map(torch.equal, weights(module.model).values(), weights(exported).values()))
