"""A misspelt model, tokenizer or LoRA target gets a short message with the cause and the fix. Nothing is downloaded."""

import json
import warnings
from pathlib import Path
from unittest import mock

import pytest
from huggingface_hub import constants
from huggingface_hub.errors import GatedRepoError, LocalEntryNotFoundError, RepositoryNotFoundError

from grpo_lightning.policy.adapters import add_adapter
from grpo_lightning.policy.loading import ModelSource
from tests import tiny
from tests.runs import fit, grpo

MOST_CHARACTERS = 5 * 80


@pytest.fixture(autouse=True)
def _no_hub(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(Path("cache").resolve()))


@pytest.fixture
def saved():
    return tiny.saved(tiny.shallow(), "models/my-model")


def message_of(kind, work):
    with pytest.raises(kind) as raised:
        work()
    message = str(raised.value).replace(str(Path.cwd()), "HERE")
    assert len(message) <= MOST_CHARACTERS
    assert "\n" not in message
    return message


def source(name, tokenizer=None, **options):
    return ModelSource(name, tokenizer, options, False)


def hub_answers(monkeypatch, error):
    monkeypatch.setattr("transformers.utils.hub.hf_hub_download", mock.Mock(side_effect=error))


def refusal(kind):
    return kind("Client Error.\n\nMany more lines.", response=mock.Mock(headers={}))


@pytest.mark.usefixtures("saved")
@pytest.mark.parametrize("name", ["./models/my-modl", "./modls/my-model", "models/my-modl", "modls/my_model"])
def test_a_misspelt_folder_gets_the_nearest_one(name):
    message = message_of(OSError, lambda: fit(grpo(name)))
    assert repr(name) in message
    assert "Did you mean the folder `models/my-model`?" in message


@pytest.mark.parametrize("name", ["a/b/c", "my model", "", "./absent"])
def test_a_name_that_cannot_be_a_hub_id_is_a_missing_folder(name):
    message = message_of(FileNotFoundError, lambda: source(name).config)
    assert f"there is no folder {name!r} in HERE. Give the path of an existing folder" in message


@pytest.mark.usefixtures("saved")
@pytest.mark.parametrize("read", [lambda one: one.config, lambda one: one.tokenizer, ModelSource.load])
def test_a_folder_without_a_model(read):
    Path("empty").mkdir()
    assert "no config.json. Give a folder" in message_of(FileNotFoundError, lambda: read(source("empty")))
    assert "Did you mean `models/my-model`?" in message_of(FileNotFoundError, lambda: read(source("models")))


def test_a_checkpoint_is_no_model():
    Path("last.ckpt").touch()
    assert "grpo-lightning export" in message_of(FileNotFoundError, lambda: source("last.ckpt").config)


def test_other_errors_of_a_folder_are_left_alone(saved):
    Path(saved, "config.json").write_text("{")
    for broken in (source(saved), source("models", subfolder="my-model")):
        with pytest.raises(OSError, match="not a valid JSON file"):
            broken.load()


def test_a_misspelt_tokenizer(saved):
    message = message_of(FileNotFoundError, lambda: source(saved, "./models/my-modl").tokenizer)
    assert message.startswith("The tokenizer cannot be loaded")
    assert "`models/my-model`" in message


def test_an_adapter_whose_base_has_moved(saved):
    config = Path(tiny.saved(tiny.trained_adapter(), "adapter"), "adapter_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": "./models/my-modl"}))
    message = message_of(FileNotFoundError, lambda: fit(grpo("adapter")))
    assert message.startswith("The adapter's base model cannot be loaded")
    assert "`models/my-model`" in message


def test_a_misspelt_hub_id(monkeypatch):
    hub_answers(monkeypatch, refusal(RepositoryNotFoundError))
    message = message_of(FileNotFoundError, lambda: fit(grpo("owner/chat-modl")))
    assert "nor a repository on the Hugging Face Hub. Check the spelling. If the repository is private" in message
    Path("cache/models--owner--chat-model").mkdir(parents=True)
    assert "Did you mean `owner/chat-model`?" in message_of(FileNotFoundError, lambda: fit(grpo("owner/chat-modl")))


def test_a_gated_model(monkeypatch):
    hub_answers(monkeypatch, refusal(GatedRepoError))
    message = message_of(PermissionError, lambda: fit(grpo("owner/chat-model")))
    assert f"is gated. Request access at {constants.ENDPOINT}/owner/chat-model. Then run `hf auth login`" in message


def test_offline_mode():
    assert "unset HF_HUB_OFFLINE" in message_of(ConnectionError, lambda: fit(grpo("owner/chat-model")))


@pytest.mark.parametrize(("is_local", "fix"), [(False, "check the network"), (True, "leave out `local_files_only`")])
def test_no_network(is_local, fix, monkeypatch):
    hub_answers(monkeypatch, LocalEntryNotFoundError("Cannot reach the Hub."))
    # Only the explanation sees offline mode as off, so that the libraries still make no request.
    monkeypatch.setattr("grpo_lightning.policy.wrong_names.constants", mock.Mock(HF_HUB_OFFLINE=False, ENDPOINT="hub"))
    assert fix in message_of(ConnectionError, lambda: source("owner/chat-model", local_files_only=is_local).config)


@pytest.mark.parametrize(
    ("targets", "fix"),
    [
        (["up_prj"], "Did you mean `up_proj`? The model's layers are called embed_tokens, q_proj, k_proj,"),
        ("all_linear", "Did you mean `all-linear`?"),
        (["all-linear"], "as a plain string, not in a list"),
        ("q_proj", "Give a list: ['q_proj']"),
        ("q_proj, v_proj", "Give a list: ['q_proj', 'v_proj']"),
        (["c_fc", "wqkv"], 'To adapt every linear layer, use "all-linear"'),
        ("*_proj", "Correct it, or give a list of layer names"),
    ],
)
def test_targets_that_match_no_layer(targets, fix):
    assert fix in message_of(ValueError, lambda: fit(grpo(peft_config=tiny.lora(target_modules=targets))))


def test_one_misspelt_target_among_others_is_a_warning():
    with pytest.warns(UserWarning, match=r"has 'down_prj', but no layer .* Did you mean `down_proj`\?"):
        adapted = add_adapter(tiny.shallow(), tiny.lora(target_modules=["q_proj", "down_prj"]), 0, None)
    assert adapted.targeted_module_names == ["model.layers.0.self_attn.q_proj"]


def test_targets_that_are_excluded_keep_pefts_error():
    with pytest.raises(ValueError, match="excluded"):
        add_adapter(tiny.shallow(), tiny.lora(target_modules=["q_proj"], exclude_modules=["q_proj"]), 0, None)


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("llama", "all-linear"),
        ("llama", None),
        ("llama", r".*\.q_proj"),
        ("llama", ["self_attn.q_proj", "lm_head"]),
        ("mixtral", ["q_proj", "w1", "w2", "w3"]),
    ],
)
def test_targets_that_match_get_no_warning(family, targets):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        add_adapter(tiny.model(family), tiny.lora(target_modules=targets, lora_dropout=0.0), 0, None)
    assert not [warning for warning in caught if "no layer" in str(warning.message)]
