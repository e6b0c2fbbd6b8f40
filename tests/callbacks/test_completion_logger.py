import json
import os
from pathlib import Path

import lightning as L
import pytest
import torch
import wandb
from lightning.pytorch.loggers import TensorBoardLogger, WandbLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html

from grpo_lightning import Objective
from grpo_lightning.callbacks import CompletionLogger
from tests import tiny
from tests.ranks import on_ranks, spread
from tests.runs import Recorder, fit, grpo, prompts, saving, trainer

ACTIVE = "=SUM(A1)\n```\n# Title\n<b>bold</b> [red]red[/red] :smile: \x1b[2J\x1b]0;title\x07\r\u202e $x^2$"


class Writer(L.LightningModule):
    """Somebody else's module."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch):
        rows = [{"prompt": "-5", "completion": ACTIVE, "reward": 1}, {"prompt": "p", "completion": "", "reward": None}]
        return {"loss": self.weight * 1, "completions": rows}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def write(**options):
    trainer(max_steps=1, callbacks=[CompletionLogger("rows.jsonl")], **options).fit(Writer(), [0])


def rows():
    return list(map(json.loads, Path("rows.jsonl").read_text().splitlines()))


def test_the_rows_are_the_steps_own():
    recorder = Recorder()
    fit(grpo(rewards=[recorder]), max_steps=1, callbacks=[CompletionLogger("rows.jsonl")])
    [(_, completion_ids, scores)] = recorder.rollouts
    texts = tiny.tokenizer().batch_decode(completion_ids, skip_special_tokens=True)
    assert [(row["completion"], row["reward"], row["rewards/Recorder"]) for row in rows()] == list(
        zip(texts, scores, scores, strict=True)
    )
    groups = torch.tensor(scores).view(3, 3)
    expected = (groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-4)
    assert [row["advantage"] for row in rows()] == pytest.approx(expected.flatten().tolist(), abs=1e-4)


@pytest.mark.parametrize(("iterations", "steps"), [(1, [0, 3, 6, 7]), (2, [0, 4, 6])])
def test_which_steps_are_logged(iterations, steps):
    module = grpo(objective=Objective(num_iterations=iterations))
    fit(module, max_steps=8, callbacks=[CompletionLogger("rows.jsonl", every_n_steps=3)])
    assert sorted({row["step"] for row in rows()}) == steps


@pytest.mark.parametrize("strategy", [None, "zero3"])
def test_a_resumed_run_leaves_the_unbroken_runs_file(strategy):
    def run(**options):
        options["callbacks"] = [*options.get("callbacks", []), CompletionLogger("rows.jsonl", every_n_steps=2)]
        options |= spread(strategy) if strategy else {}
        fit(grpo(val_every_n_steps=2), prompts(val=["1"]), max_steps=6, **options)

    launch = on_ranks if strategy else lambda work: work()
    launch(lambda: run(**saving(every_n_train_steps=3)))
    unbroken = rows()
    with Path("rows.jsonl").open("a") as file:
        file.write('{"cut short by a ki')
    launch(lambda: run(ckpt_path="saved/3.ckpt"))
    assert rows() == unbroken
    assert {row["split"] for row in unbroken} == {"train", "val"}


def test_a_file_of_the_users_is_never_overwritten():
    Path("rows.jsonl").write_text('{"prompt": "mine"}\n')
    with pytest.raises(ValueError, match=r"did not write rows.jsonl, line 1"):
        write()
    assert rows() == [{"prompt": "mine"}]


def test_text_stays_text_in_the_file_and_the_terminal(capsys):
    os.environ["COLUMNS"] = "200"
    write()
    shown = capsys.readouterr().out
    assert rows()[0]["completion"] == ACTIVE
    assert r"<b>bold</b> [red]red[/red] :smile: \x1b[2J\x1b]0;title\x07\r\u202e" in shown
    assert "\x1b" not in shown + Path("rows.jsonl").read_text()


def test_text_stays_text_in_tensorboard():
    write(logger=(logger := TensorBoardLogger(".")))
    [event] = EventAccumulator(logger.log_dir).Reload().Tensors("completions/text_summary")
    html = markdown_to_safe_html(event.tensor_proto.string_val[0])
    assert "# Title\n&lt;b&gt;bold" in html
    assert html.replace("<pre><code>", "").replace("</code></pre>", "").count("<") == 0


@pytest.mark.usefixtures("offline")
def test_a_wandb_table_holds_no_formula():
    write(logger=WandbLogger())
    wandb.finish()
    table = json.loads(next(Path().glob("wandb/offline-run-*/files/media/table/completions*.json")).read_text())
    assert table == {"columns": ["prompt", "completion", "reward"], "data": [["-5", f"'{ACTIVE}", 1], ["p", "", None]]}


@pytest.mark.usefixtures("offline")
def test_a_resumed_run_continues_its_wandb_run():
    def run_id(logger, **options):
        fit(grpo(), logger=logger, **options)
        found = logger.experiment.id
        wandb.finish()
        return found

    first = run_id(WandbLogger(), **saving(every_n_train_steps=1))
    assert run_id(WandbLogger(), ckpt_path="saved/1.ckpt") == first
    assert {folder.name.split("-")[3] for folder in Path("wandb").glob("offline-run-*")} == {first}
    assert run_id(WandbLogger(id="mine"), ckpt_path="saved/1.ckpt") == "mine"
    assert run_id(WandbLogger()) != first
