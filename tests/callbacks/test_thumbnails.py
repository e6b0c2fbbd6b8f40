import base64
import json
import re
from pathlib import Path

import lightning as L
import pytest
import torch
import wandb
from lightning.pytorch.loggers import WandbLogger
from PIL import Image

from grpo_lightning.callbacks import CompletionLogger, _thumbnails
from grpo_lightning.cli.predictions import PredictionFile
from grpo_lightning.cli.report import report
from grpo_lightning.data.pictures import opened
from grpo_lightning.data.prompt_format import PromptFormat
from grpo_lightning.data.prompts import Prompts
from tests.runs import trainer

WHITE = 255


def grey(level):
    return Image.new("RGB", (1024, 512), (level,) * 3)


def level_of(path):
    with Image.open(path) as image:
        assert image.size == (256, 128)
        return image.getpixel((0, 0))[0]


class Shower(L.LightningModule):
    """Each step has an image of its own, and one that all steps have."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch):
        own = grey(10 * self.global_step)
        cells = [[], [own], [own, grey(WHITE)]]
        rows = [{"prompt": "p", "completion": "c", "reward": len(cell), "images": cell} for cell in cells]
        return {"loss": self.weight * 1, "completions": rows}

    def validation_step(self, batch):
        return {"completions": [{"prompt": "p", "completion": "c"} | ({"images": [grey(WHITE)]} if batch else {})]}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def show(steps, **options):
    logger = CompletionLogger("completions.jsonl", every_n_steps=1)
    trainer(max_steps=steps, callbacks=[logger], **options).fit(Shower(), [0] * steps, [0, 1])
    return list(map(json.loads, Path("completions.jsonl").read_text().splitlines()))


def test_each_image_is_stored_once(capsys):
    levels = [list(map(level_of, row["images"] or ())) for row in show(2)]
    assert levels == [[], [0], [0, WHITE], [], [10], [10, WHITE], [], [WHITE]]
    assert sorted(map(level_of, Path("completions_images").iterdir())) == [0, 10, WHITE]
    assert "PIL" not in capsys.readouterr().out


def test_a_full_folder_keeps_the_first_step_and_the_latest(monkeypatch):
    monkeypatch.setattr(_thumbnails, "MOST_BYTES", 1)
    show(4, limit_val_batches=0)
    assert sorted(map(level_of, Path("completions_images").iterdir())) == [0, 30, WHITE]


@pytest.mark.usefixtures("offline")
def test_a_wandb_table_shows_them():
    show(2, logger=WandbLogger())
    wandb.finish()
    [files] = Path().glob("wandb/offline-run-*/files")
    tables = [json.loads(path.read_text()) for path in sorted(files.glob("media/table/completions*.json"))]
    assert [[len(row[3]) for row in table["data"]] for table in tables] == [[0, 1, 2]] * 2
    staged = [path for path in Path().glob("**/staging/*") if path.read_bytes().startswith(b"\xff\xd8")]
    assert set(map(level_of, staged)) == {0, 10, WHITE}


def test_the_report_holds_each_once():
    rows = show(2)
    Path("metrics.csv").write_text("step,reward\n0,1\n")
    Path(rows[4]["images"][0]).unlink()
    report(Path())
    page = Path("report.html").read_text()
    held = dict(re.findall(r"\.picture-(\w+) { background-image: url\(data:image/jpeg;base64,(.*?)\)", page))
    assert sorted(map(base64.b64decode, held.values())) == sorted(Path(one).read_bytes() for one in rows[2]["images"])
    first, white = (Path(one).stem for one in rows[2]["images"])
    assert re.findall(r'class="picture picture-(\w+)', page) == [first, white, first, first, white]
    assert page.count("Image 1 is no longer") == 3


def test_predictions_name_them():
    grey(0).save("a.png")
    images = opened(Prompts([{"prompt": "p", "images": ["a.png", grey(0)]}], "", PromptFormat(chat=True))[0])["images"]
    file, own = PredictionFile(Path("out.jsonl")), trainer()
    file.on_predict_start(own, None)
    file.on_predict_batch_end(own, None, [{"images": images}])
    file.on_predict_end(own, None)
    named = [str(Path("a.png").absolute()), "<image of 1024 x 512 pixels>"]
    assert json.loads(Path("out.jsonl").read_text()) == {"images": named}
