"""Every export has a model card that is true, that leaks nothing, and whose code runs."""

import csv
import shutil
from functools import partial
from pathlib import Path

import lightning as L
import pytest
import torch
import transformers
from peft import get_peft_model
from transformers import AutoModelForCausalLM

from grpo_lightning import Objective, Reward, Sampling
from grpo_lightning.callbacks import HFExport
from tests import tiny
from tests.callbacks.test_hf_export import export_command, logits
from tests.export.cards import MARKDOWN, ReadCard, fit_command, shown
from tests.ranks import on_ranks, spread
from tests.runs import fit, grpo, hashed, prompts, saving, trainer

BEFORE, VAL = "Before training (step 0)", tiny.PROMPTS[:3]


def length(completion_ids):
    return list(map(len, completion_ids))


def metrics_column(name, folder="runs/sums"):
    with Path(folder, "metrics.csv").open() as file:
        return [float(row[name]) for row in csv.DictReader(file) if row[name]]


def test_it_shows_the_rewards_the_settings_and_the_measured_results(model_folder):
    options = {"objective": Objective(beta=0.04, epsilon_high=0.28), "peft_config": tiny.narrow_lora(), "seed": 7}
    options |= {"optimizer": None, "learning_rate": 0.05, "lr_scheduler_type": "cosine", "warmup_ratio": 0.3}
    module, data = grpo(model_folder, [hashed, Reward(length, weight=0.5)], **options), prompts(val={"sums": VAL})
    (run := trainer(max_epochs=1, callbacks=[HFExport("out")])).validate(module, datamodule=data, verbose=False)
    run.fit(module, datamodule=data)
    card, log = ReadCard("out"), run.logger

    assert card.metadata == {
        "library_name": "peft",
        "pipeline_tag": "text-generation",
        "tags": ["grpo", "reinforcement-learning", "grpo-lightning", "lora"],
    }
    assert card.tables["Reward"] == {"hashed": {"Weight": "1"}, "length": {"Weight": "0.5"}}
    names = {"Total reward": "reward", "Reward length": "rewards/length/mean"}
    names["Total reward on the set sums"] = "sums/reward"
    for label, name in names.items():
        before, after = log[f"val/{name}"]
        assert before != after
        assert card.held_out(label) == {BEFORE: shown(before), "These weights (step 3)": shown(after)}
    assert float(card.tables["On training prompts"]["Total reward"]["Batch of step 3"]) == shown(log["reward"][-1])
    expected = {"optimizer": "AdamW", "learning_rate": "0.05", "lr_scheduler_type": "cosine", "warmup_ratio": "0.3"}
    expected |= {"prompts_per_step": "3", "seed": "7", "objective.beta": "0.04", "objective.epsilon_high": "0.28"}
    expected |= {"sampling.num_generations": "3", "peft_config.r": "4"}
    assert card.settings.items() >= (expected | {"peft_config.target_modules": '["down_proj", "v_proj"]'}).items()
    assert f"transformers {transformers.__version__}" in card.text

    run.save_checkpoint("a.ckpt")
    export_command("--ckpt_path", "a.ckpt", "--dirpath", "offline")
    assert ReadCard("offline").text == card.text


def test_a_reward_that_an_agent_returns_is_listed_too():
    def play(policy, prompt):
        return len(policy.generate(prompt).token_ids)

    fit(grpo(agent=play), max_steps=1, callbacks=[HFExport("out")])
    assert ReadCard("out").tables["Reward"] == {"hashed": {"Weight": "1"}, "play": {"Weight": "not recorded"}}


def test_a_users_optimizer_and_scheduler_are_not_shown_as_the_defaults(model_folder):
    module = grpo(model_folder, lr_scheduler=partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5))
    fit(module, callbacks=[HFExport("out")]).save_checkpoint("a.ckpt")
    export_command("--ckpt_path", "a.ckpt", "--dirpath", "offline")
    for card in map(ReadCard, ("out", "offline")):
        assert card.settings.items() >= {("optimizer", "SGD"), ("learning_rate", "0.2")}
        assert (card.settings["lr_scheduler"], card.settings.get("lr_scheduler_type")) == ("ExponentialLR", None)
        assert "No validation was recorded" in card.text


def test_an_earlier_figure_is_never_shown_as_the_final_one():
    module, data = grpo(val_every_n_steps=2), prompts(val=tiny.PROMPTS)
    exports = [HFExport("out", every_n_train_steps=2)]
    run = fit(module, data, max_steps=3, num_sanity_val_steps=2, callbacks=exports)
    earlier = shown(run.logger["val/reward"][0])
    assert ReadCard("out").held_out() == {"Earlier weights (step 2)": earlier}  # The sanity check was partial.
    assert "No validation of these weights (step 3)" in ReadCard("out").text
    assert ReadCard("out/step-2").held_out() == {"These weights (step 2)": earlier}

    run.validate(module, datamodule=prompts(val=VAL), verbose=False)
    assert ReadCard("out").held_out() == {"Earlier weights (step 2)": earlier}
    [final] = run.validate(module, datamodule=data, verbose=False)
    assert ReadCard("out").held_out() == {"These weights (step 3)": shown(final["val/reward"])}


def test_validating_another_checkpoint_leaves_the_card_alone():
    fit(grpo(seed=1), **saving())
    module, data = grpo(), prompts(val=VAL)
    run = fit(module, data, limit_val_batches=0, callbacks=[HFExport("out")])
    before, run.limit_val_batches = ReadCard("out").text, 1.0
    assert run.validate(module, datamodule=data, ckpt_path="saved/2.ckpt", verbose=False)
    assert ReadCard("out").text == before


@pytest.mark.parametrize("strategy", [None, "zero3", "fsdp2"])
def test_the_figure_from_before_training_survives_a_resume(strategy):
    def train(folder, steps, ckpt_path=None):
        options = {"num_sanity_val_steps": -1, "callbacks": [HFExport(folder), HFExport(f"{folder}-too")]}
        options |= spread(strategy) if strategy else {}
        run = fit(grpo(val_every_n_steps=2), prompts(val=VAL), ckpt_path, max_steps=steps, **options)
        run.save_checkpoint(f"{folder}.ckpt")

    for arguments in [("first", 1), ("resumed", 2, "first.ckpt")]:
        on_ranks(partial(train, *arguments)) if strategy else train(*arguments)
    figures = ReadCard("resumed").held_out()
    assert list(figures) == [BEFORE, "These weights (step 2)"]
    assert figures[BEFORE] == ReadCard("first").held_out()[BEFORE]
    assert ReadCard("resumed").settings.items() >= {("optimizer", "SGD"), ("learning_rate", "0.2")}
    assert HFExport("first").state_key == "HFExport"


def test_a_callback_that_is_used_again_forgets_the_earlier_run():
    export = HFExport("out")
    fit(grpo(), prompts(val=VAL), num_sanity_val_steps=-1, callbacks=[export])
    assert BEFORE in ReadCard("out").held_out()
    fit(grpo(), callbacks=[export])
    assert "No validation was recorded" in ReadCard("out").text


def test_the_command_line_has_the_final_validation_in_both_of_its_cards(model_folder):
    fit_command(model_folder)
    export_command("--ckpt_path", "runs/sums", "--dirpath", "offline")
    before, after = metrics_column("val/reward")
    assert ReadCard("offline").held_out() == {BEFORE: shown(before), "These weights (step 3)": shown(after)}
    assert ReadCard("offline").text == ReadCard("runs/sums/model").text


def test_a_checkpoint_from_the_middle_of_a_run_gets_the_figures_of_its_own_step(model_folder):
    saver = {"filename": "{step}", "save_top_k": -1, "every_n_train_steps": 1, "auto_insert_metric_name": False}
    fit_command(model_folder, val_check_interval=1, callbacks=[{"class_path": "ModelCheckpoint", "init_args": saver}])
    export_command("--ckpt_path", "runs/sums/checkpoints/2.ckpt", "--dirpath", "out")
    held_out, card = metrics_column("val/reward"), ReadCard("out")
    assert len(set(held_out)) == 4
    assert card.held_out() == {BEFORE: shown(held_out[0]), "These weights (step 2)": shown(held_out[2])}
    assert float(card.tables["On training prompts"]["Total reward"]["Batch of step 2"]) == shown(
        metrics_column("reward")[1]
    )


def test_a_checkpoint_of_the_last_release_gets_a_card():
    shutil.copytree(Path(__file__).parents[1] / "releases/6f8310d", ".", dirs_exist_ok=True)
    export_command("--ckpt_path", "run", "--dirpath", "export", "--model", "model")
    card = ReadCard("export")
    assert card.held_out("Reward hashed") == {BEFORE: shown(metrics_column("val/rewards/hashed/mean", "run")[0])}
    assert card.tables["Reward"] == {"hashed": {"Weight": "2"}}
    Path("run/metrics.csv").unlink()
    export_command("--ckpt_path", "run", "--dirpath", "export", "--model", "model")
    assert ReadCard("export").held_out() == card.held_out()


@pytest.mark.parametrize("rows", [tiny.PROMPTS, list(map(tiny.chat, tiny.PROMPTS))], ids=["text", "chats"])
@pytest.mark.parametrize("merge", [False, True])
def test_the_code_loads_and_prompts_the_trained_model(model_folder, rows, merge):
    sampling = Sampling(num_generations=3, max_completion_length=8, stop_strings=["e", "\n```\n"])
    words = tiny.tokenizer([token.replace("9", "f") for token in tiny.VOCABULARY])  # Stop strings need "abcdef".
    module = grpo(model_folder, peft_config=tiny.lora(), sampling=sampling, tokenizer=words)
    fit(module, prompts(rows), callbacks=[HFExport("out", merge=merge)])
    names = ReadCard("out").run_code("out")
    assert torch.allclose(logits(names["model"]), logits(module.model), atol=2e-4)
    assert names["tokenizer"].decode(names["inputs"]["input_ids"][0]).endswith("<assistant>") == (rows != tiny.PROMPTS)
    assert names["output"].shape[1] > names["inputs"]["input_ids"].shape[1]


def test_the_code_loads_the_tower_for_an_adapter_that_was_trained_without_it():
    base = AutoModelForCausalLM.from_pretrained(tiny.saved(tiny.with_tower("qwen3_5"), Path("base").resolve()))
    fit(module := grpo(base, peft_config=tiny.narrow_lora()), max_steps=1, callbacks=[HFExport("out")])
    assert torch.allclose(logits(ReadCard("out").run_code("out")["model"]), logits(module.model), atol=2e-4)


def test_the_code_runs_for_an_adapter_with_added_tokens(model_folder):
    base = AutoModelForCausalLM.from_pretrained(model_folder)
    base.resize_token_embeddings(32, mean_resizing=False)
    module = grpo(base, peft_config=tiny.narrow_lora(), tokenizer=tiny.tokenizer([*tiny.VOCABULARY, *"fghijklm"]))
    fit(module, max_steps=1, callbacks=[HFExport("out")])
    assert torch.allclose(logits(ReadCard("out").run_code("out")["model"]), logits(module.model), atol=2e-4)


def test_names_stay_text_and_nothing_private_is_shown(tmp_path):
    name, key = "a | `b` <img src=x> [c](d) \\| e\n# f", "sk-" + "x1" * 12
    base, teacher = (tiny.saved(tiny.shallow(), tmp_path / "private" / one) for one in ("*my*: <b>model", "teacher"))
    options = {"teacher": teacher, "objective": Objective(distillation_coef=0.1), "peft_config": tiny.lora()}
    rewards = [Reward(hashed, name=name), Reward(length, name=f"judge {key}")]
    module = grpo(base, rewards, model_init_kwargs={"token": "sesame-123", "cache_dir": "/private/cache"}, **options)
    fit(module, prompts(val=VAL), max_epochs=1, callbacks=[HFExport(tmp_path / "out")])
    card = ReadCard("out")
    assert [text for text in ("private", str(tmp_path), key, "sesame", *tiny.PROMPTS[:2]) if text in card.text] == []
    assert list(card.tables["Reward"]) == ["a | `b` <img src=x> [c](d) \\\\| e # f", "judge <secret>"]
    page = MARKDOWN.renderer.render(card.tokens, MARKDOWN.options, {})
    assert [tag for tag in ("<img", "<a ", "<b>", "<em>") if tag in page] == []
    assert page.count("<h1>") == 1
    assert "base_model" not in card.metadata
    assert card.held_out("KL divergence from the teacher")


@pytest.mark.parametrize(
    "edit",
    [
        lambda card: "My notes",
        lambda card: card.replace("## Results", "## Findings"),
        lambda card: card.replace("tags:", "license: mit\ntags:"),
        lambda card: card + "\nThanks.\n",
    ],
)
def test_a_readme_that_was_written_or_edited_is_kept(edit):
    readme = Path("out/README.md")
    fit(grpo(), max_steps=1, callbacks=[HFExport("out")])
    readme.write_text(edited := edit(readme.read_text()))
    with pytest.warns(UserWarning, match="README.md was written or edited by hand"):
        fit(grpo(), callbacks=[HFExport("out")])
    assert readme.read_text() == edited


@pytest.mark.parametrize("edit", [("", ""), ("tags:", "license: mit\ntags:"), ("[More Information Needed]", "Me")])
def test_pefts_blank_card_in_an_older_export_is_replaced_unless_it_was_edited(model_folder, edit):
    tiny.trained_adapter(AutoModelForCausalLM.from_pretrained(model_folder)).save_pretrained("out")
    readme = Path("out/README.md")
    readme.write_text(before := readme.read_text().replace(*edit, 1))
    fit(grpo(model_folder, peft_config=tiny.lora()), max_steps=1, callbacks=[HFExport("out")])
    assert (readme.read_text() == before) == bool(edit[0])


class Classifier(L.LightningModule):
    def __init__(self, folder):
        super().__init__()
        base = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
        self.model, self.tokenizer = get_peft_model(base, tiny.lora(task_type="SEQ_CLS")), tiny.tokenizer()
        self.save_hyperparameters()

    def training_step(self, batch):
        return self.model(input_ids=batch).logits.square().mean()

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def test_another_lightning_module_gets_a_plain_card(classifier_folder):
    module, batches = Classifier(classifier_folder), [torch.tensor([[1, 7, 8]])] * 2
    run = trainer(max_epochs=1, num_sanity_val_steps=-1, callbacks=[HFExport()], default_root_dir="run")
    run.fit(module, torch.utils.data.DataLoader(batches, None), torch.utils.data.DataLoader(batches, None))
    card = ReadCard("run/model")
    assert "grpo" not in card.text.lower().replace("grpo-lightning", "")
    assert classifier_folder not in card.text
    assert card.metadata["tags"] == ["pytorch-lightning", "lora"]
    assert float(card.tables["Validation"]["val_loss"]["These weights (step 2)"]) == shown(run.logger["val_loss"][-1])
    assert torch.allclose(logits(card.run_code("run/model")["model"]), logits(module.model), atol=1e-5)
