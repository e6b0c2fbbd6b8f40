"""The quick start, shortened, on its real model."""

import csv
import logging
import math
import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest
from huggingface_hub import hf_hub_download

from grpo_lightning.policy import decoding

SHORTENED = {
    "trainer.accelerator": "cuda",
    "trainer.max_steps": "2",
    "trainer.limit_val_batches": "1",
    "data.prompts_per_step": "2",
    "model.sampling.max_completion_length": "8",
}


@pytest.fixture(scope="module")
def _downloaded():
    try:
        hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors")
    except OSError as error:
        pytest.skip(f"The quick start's model could not be downloaded: {error}")


@pytest.mark.timeout(900)  # A CPU without instructions for bf16 takes minutes.
@pytest.mark.usefixtures("_downloaded")
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_it_trains_on_the_fast_path_with_no_warning(pretend, precision, caplog):
    def train():
        from grpo_lightning.cli import main

        options = [f"--{name}={value}" for name, value in (SHORTENED | {"trainer.precision": precision}).items()]
        sys.argv = ["grpo-lightning", "fit", "--config", "quickstart", *options]
        for library in ("transformers", "lightning.pytorch"):
            logging.getLogger(library).addHandler(caplog.handler)
        with warnings.catch_warnings(record=True) as raised, mock.patch.object(decoding, "Cache", wraps=decoding.Cache):
            # As outside of pytest, which shows what is deprecated too.
            warnings.simplefilter("ignore", DeprecationWarning)
            main()
            is_fast = decoding.Cache.call_count > 2  # The check of the fast path makes at most two.
        logged = [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]
        return is_fast, [str(warning.message) for warning in raised] + logged

    assert pretend.run(train, timeout=850) == (True, [])
    with Path("runs/quickstart/metrics.csv").open() as file:
        norms = [float(row["grad_norm"]) for row in csv.DictReader(file) if row["grad_norm"]]
    assert len(norms) == 2
    assert 0 < max(norms) < math.inf
    assert Path("runs/quickstart/model/adapter_model.safetensors").exists()
