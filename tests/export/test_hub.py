"""Pushing, with the real huggingface_hub client and a stand-in for the Hub."""

import os
import shlex
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from transformers import AutoModelForCausalLM

from grpo_lightning import Objective
from grpo_lightning.callbacks import HFExport, hf_export
from grpo_lightning.cli.export import export
from grpo_lightning.export.manifest import Manifest
from grpo_lightning.teachers import Teacher
from tests import hub as stand_in
from tests import tiny
from tests.callbacks.test_hf_export import export_command, logits
from tests.export.cards import ReadCard, fit_command
from tests.ranks import on_ranks, spread
from tests.runs import fit, grpo, prompts

REPO = "my-name/my-model"
TOKENIZER = {"tokenizer.json", "tokenizer_config.json", "chat_template.jinja"}
ALWAYS = {".gitattributes", "README.md", "generation_config.json", *TOKENIZER}
ADAPTER, WHOLE = {"adapter_config.json", "adapter_model.safetensors"}, {"config.json", "model.safetensors"}


@pytest.fixture(autouse=True)
def hub(request):
    return stand_in.for_test(request)


@pytest.fixture
def base(hub, model_folder):
    return hub.add("a-lab/base", model_folder)


def push(module=None, folder="out", **options):
    module = module or grpo()
    fit(module, max_steps=1, callbacks=[HFExport(folder, **{"hub_model_id": REPO} | options)])
    return module


def pushed_card(hub):
    return ReadCard(hub.repos[REPO].files["README.md"])


def assert_the_hub_has(hub, module):
    names = pushed_card(hub).run_code()
    assert names["name"] == REPO
    assert torch.allclose(logits(names["model"]), logits(module.model), atol=2e-4)


def fail():
    raise stand_in.Refusal(500, "Something went wrong", None)


@pytest.mark.parametrize("merge", [False, True])
def test_only_the_export_is_pushed_and_it_loads_from_the_hub(hub, base, merge, capsys, tmp_path):
    for name in ("notes.txt", ".env", "last.ckpt", "results.json", "unverified/model.safetensors"):
        Path("out", name).parent.mkdir(exist_ok=True)
        Path("out", name).write_text("mine")
    options = {"merge": merge, "every_n_train_steps": 1, "hub_model_id": "my-model", "hub_private_repo": True}
    module = push(grpo(base, peft_config=tiny.lora()), **options)
    repo = hub.repos[REPO]
    assert Path("out/step-1").exists()
    assert (repo.files.keys(), repo.private, len(repo.commits)) == (ALWAYS | (WHOLE if merge else ADAPTER), True, 1)
    assert pushed_card(hub).metadata["base_model"] == base
    assert f"Pushed the model to {hub.url}/{REPO}\n" in capsys.readouterr().out
    private = [str(tmp_path.parent), stand_in.WRITE_TOKEN, constants.HF_HUB_CACHE]
    assert [name for name, content in repo.files.items() if any(one.encode() in content for one in private)] == []
    assert_the_hub_has(hub, module)


def test_a_push_deletes_the_stale_model_files_and_no_others(hub, base):
    tiny.model(seed=5).save_pretrained("sharded", max_shard_size="10KB")
    own = {"LICENSE": b"MIT", "onnx/config.json": b"{}", ".gitattributes": b""}
    hub.repos[hub.add(REPO, "sharded")].files |= own | {"added_tokens.json": b"{}"}
    for folder, files in [("whole", WHOLE), ("adapter", ADAPTER), ("merged", WHOLE)]:
        module = push(grpo(base, peft_config=None if folder == "whole" else tiny.lora()), folder, merge=files == WHOLE)
        assert hub.repos[REPO].files.keys() == ALWAYS | files | own.keys()
        assert_the_hub_has(hub, module)


@pytest.mark.parametrize("name", ["", "a/b/c", "my name/model", "https://huggingface.co/me/model", "me/model/", 7])
def test_a_bad_id_is_refused_at_once(name):
    with pytest.raises(ValueError, match="must look like 'my-name/my-model'"):
        HFExport(hub_model_id=name)


def test_privacy_without_an_id_is_refused():
    with pytest.raises(ValueError, match="no effect without `hub_model_id`"):
        HFExport(hub_private_repo=True)
    with pytest.raises(TypeError, match="True, False or None"):
        HFExport(hub_model_id=REPO, hub_private_repo="false")


@pytest.mark.parametrize(
    ("token", "repo_id", "message"),
    [
        ("", REPO, "needs a Hugging Face login. To log in, run `hf auth login`"),
        ("hf_expired", REPO, "may not write to my-name/my-model .Invalid username or password"),
        (stand_in.READ_TOKEN, REPO, "may not write"),
        (stand_in.READ_TOKEN, "my-name/existing", "may not write"),
        (stand_in.WRITE_TOKEN, "a-lab/base", "may not write to a-lab/base"),
    ],
)
def test_without_write_access_training_does_not_start(hub, base, token, repo_id, message):
    hub.add("my-name/existing")
    os.environ["HF_TOKEN"], module = token, grpo()
    with pytest.raises(PermissionError, match=message):
        push(module, hub_model_id=repo_id)
    assert module.global_step == 0


def test_nor_does_it_start_offline(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ConnectionError, match="HF_HUB_OFFLINE, or leave `hub_model_id` out"):
        push(module := grpo())
    assert module.global_step == 0


def test_a_saved_login_is_used(hub):
    del os.environ["HF_TOKEN"]
    Path(constants.HF_TOKEN_PATH).write_text(stand_in.WRITE_TOKEN)
    assert_the_hub_has(hub, push())
    assert not hub.repos[REPO].private


def test_a_private_model_never_goes_to_a_public_repository(hub):
    hub.add(REPO)
    with pytest.raises(ValueError, match="exists and is public"):
        push(hub_private_repo=True)
    assert hub.repos[REPO].commits == []


@pytest.mark.parametrize("role", ["base of an adapter", "fully trained", "starting adapter", "teacher", "Teacher"])
def test_a_push_never_replaces_a_model_that_the_run_loads(hub, base, model_folder, role):
    if role == "starting adapter":
        fit(grpo(base, peft_config=tiny.lora()), max_steps=1, callbacks=[HFExport("sft")])
    hub.add(REPO, "sft" if role == "starting adapter" else model_folder)

    def module():
        if role.lower() == "teacher":
            return grpo(
                base, teacher=Teacher(REPO) if role == "Teacher" else REPO, objective=Objective(distillation_coef=1.0)
            )
        return grpo(REPO, peft_config=tiny.lora() if role == "base of an adapter" else None)

    fit(module(), max_steps=1, callbacks=[HFExport("kept")]).save_checkpoint("a.ckpt")
    for attempt in (
        lambda: push(module()),
        lambda: export(dirpath=Path("kept"), hub_model_id=REPO),
        lambda: export(ckpt_path=Path("a.ckpt"), dirpath=Path("again"), hub_model_id=REPO),
    ):
        with pytest.raises(ValueError, match="holds a model that this run loads"):
            attempt()
    assert hub.repos[REPO].commits == []


def test_an_export_that_lists_no_source_models_still_protects_its_base(hub, model_folder):
    base = hub.add(REPO, model_folder)
    fit(grpo(base, peft_config=tiny.lora()), max_steps=1, callbacks=[HFExport("out")])
    replace(Manifest.read(Path("out")), source_models=[]).write(Path("out"))
    with pytest.raises(ValueError, match="holds a model that this run loads"):
        export(dirpath=Path("out"), hub_model_id=base)


def test_an_adapter_on_a_local_base_gets_a_warning(hub, model_folder):
    with pytest.warns(UserWarning, match="Other people cannot load the adapter.*local folder.*Set `merge`"):
        push(grpo(model_folder, peft_config=tiny.lora()))
    assert model_folder not in pushed_card(hub).text


def test_fast_dev_run_does_not_contact_the_hub(hub):
    fit(grpo(), fast_dev_run=True, callbacks=[HFExport("out", hub_model_id=REPO)])
    assert hub.requests == []


def test_a_failed_push_keeps_every_export_and_gives_a_command_that_works(hub):
    hub.before_commit, module = fail, grpo()
    exports = [HFExport("my model", hub_model_id=REPO, hub_private_repo=True), HFExport("other")]
    with pytest.raises(
        ConnectionError, match=r"failed \(Something went wrong\). The model is safe in my model"
    ) as said:
        fit(module, callbacks=exports)
    for folder in ("my model", "other"):
        assert torch.equal(logits(AutoModelForCausalLM.from_pretrained(folder)), logits(module.model))

    hub.before_commit = lambda: None
    Path("my model/notes.txt").write_text("mine")
    program, subcommand, *arguments = shlex.split(str(said.value).splitlines()[-1])
    assert (program, subcommand) == ("grpo-lightning", "export")
    export_command(*arguments)
    assert hub.repos[REPO].files.keys() == ALWAYS | WHOLE
    assert_the_hub_has(hub, module)


def test_every_rank_raises_and_only_one_pushes(hub, monkeypatch):
    monkeypatch.setattr(hf_export, "UPLOAD_POLL_SECONDS", 0.05)

    def train(repo_id):
        module = grpo()
        try:
            fit(module, max_steps=1, callbacks=[HFExport("out", hub_model_id=repo_id)], **spread("ddp"))
        except Exception as error:
            return module.global_step, str(error)
        return module.global_step, ""

    assert [(step, "may not write" in text) for step, text in on_ranks(lambda: train("a-lab/x"))] == [(0, True)] * 2
    hub.before_commit = fail
    assert [(step, "To try again" in text) for step, text in on_ranks(lambda: train(REPO))] == [(1, True)] * 2
    hub.before_commit = lambda: time.sleep(0.5)
    assert on_ranks(lambda: train(REPO)) == [(1, "")] * 2
    assert len(hub.repos[REPO].commits) == 1
    assert hub.repos[REPO].files["model.safetensors"] == Path("out/model.safetensors").read_bytes()


def test_a_later_validation_pushes_only_the_card(hub):
    module, data = grpo(val_every_n_steps=2), prompts(val=tiny.PROMPTS[:3])
    run = fit(module, data, max_steps=3, callbacks=[HFExport("out", hub_model_id=REPO)])
    assert list(pushed_card(hub).held_out()) == ["Earlier weights (step 2)"]
    for _ in range(2):
        run.validate(module, datamodule=data, verbose=False)
    assert list(pushed_card(hub).held_out()) == ["These weights (step 3)"]
    assert hub.repos[REPO].commits[1:] == [("Update the model card", ["README.md"])]
    assert hub.repos[REPO].files.keys() == ALWAYS | WHOLE


def test_the_command_line_pushes_after_fit_and_from_a_checkpoint(hub, base):
    fit_command(base, callbacks=[{"class_path": "HFExport", "init_args": {"hub_model_id": REPO}}])
    weights = Path("runs/sums/model/adapter_model.safetensors").read_bytes()
    assert hub.repos[REPO].files["adapter_model.safetensors"] == weights
    assert list(pushed_card(hub).held_out()) == ["Before training (step 0)", "These weights (step 3)"]

    options = ["--merge", "true", "--hub_model_id", "my-name/merged", "--hub_private_repo", "true"]
    export_command("--ckpt_path", "runs/sums", "--dirpath", "merged", *options)
    merged = AutoModelForCausalLM.from_pretrained("my-name/merged")
    assert torch.allclose(logits(merged), logits(pushed_card(hub).run_code()["model"]), atol=2e-4)
    assert hub.repos["my-name/merged"].private


def test_repeating_the_command_after_a_failed_push_pushes_the_final_result(hub, base):
    callbacks = [{"class_path": "HFExport", "init_args": {"hub_model_id": REPO}}]
    hub.before_commit = fail
    with pytest.raises(ConnectionError, match="The model is safe"):
        fit_command(base, callbacks=callbacks)
    weights = Path("runs/sums/model/adapter_model.safetensors").read_bytes()
    hub.before_commit = lambda: None
    fit_command(base, callbacks=callbacks)
    assert hub.repos[REPO].files["adapter_model.safetensors"] == weights
    assert list(pushed_card(hub).held_out()) == ["Before training (step 0)", "These weights (step 3)"]


def test_pushing_a_folder_needs_a_whole_export(hub, model_folder):
    with pytest.raises(ValueError, match="Give --ckpt_path"):
        export(dirpath=Path("out"))
    with pytest.raises(ValueError, match="Give --ckpt_path"):
        export(dirpath=Path("out"), hub_model_id=REPO, merge=True)
    with pytest.raises(FileNotFoundError, match="holds no export that can be pushed"):
        export(dirpath=Path(model_folder), hub_model_id=REPO)
    assert hub.requests == []
    fit(grpo(), max_steps=1, callbacks=[HFExport("out")])
    Path("out/model.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"model\.safetensors"):
        export(dirpath=Path("out"), hub_model_id=REPO)
    assert hub.repos[REPO].commits == []


def test_an_edited_card_is_pushed_but_a_projects_readme_is_not(hub):
    fit(grpo(), max_steps=1, callbacks=[HFExport("out")])
    readme = Path("out/README.md")
    card = readme.read_text()
    readme.write_text("# Notes for the team")
    with pytest.warns(UserWarning, match="README.md is not pushed"):
        export_command("--dirpath", "out", "--hub_model_id", REPO)
    assert "Notes for the team" not in pushed_card(hub).text
    assert "Setting" in pushed_card(hub).tables

    readme.write_text(card.replace("tags:", "license: mit\ntags:"))
    export_command("--dirpath", "out", "--hub_model_id", REPO)
    assert pushed_card(hub).metadata["license"] == "mit"
    assert pushed_card(hub).run_code()["name"] == REPO


def test_a_license_or_an_edit_on_the_hub_is_kept(hub):
    hub.add(REPO, files={"README.md": b"---\nlicense: apache-2.0\n---\n"})
    for seed in (1, 2):
        push(grpo(seed=seed))
        assert (pushed_card(hub).metadata["license"], pushed_card(hub).settings["seed"]) == ("apache-2.0", str(seed))
    edited = hub.repos[REPO].files["README.md"] = pushed_card(hub).text.replace("## Results", "## Findings").encode()
    with pytest.warns(UserWarning, match="README.md in my-name/my-model was written or edited by hand"):
        module = push(grpo(seed=3))
    assert hub.repos[REPO].files["README.md"] == edited
    assert_the_hub_has(hub, module)
