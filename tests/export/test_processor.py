"""An export of a vision-language model reads images as the run did."""

import json
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForImageTextToText, AutoProcessor, AutoTokenizer

from grpo_lightning.callbacks import HFExport
from grpo_lightning.policy.processors import load_processor
from tests import tiny, vision
from tests.callbacks.test_hf_export import export_command
from tests.export.cards import ReadCard
from tests.runs import fit, grpo, prompts

pytestmark = pytest.mark.filterwarnings("error:The export", "error:The base's")

UNSPLIT = {"do_image_splitting": False}
TEXT_ROWS = [tiny.chat(text) for text in tiny.PROMPTS]
CHAT = tiny.chat([{"type": "image"}, {"type": "text", "text": "1+2"}])
TEMPLATE = vision.TEMPLATE.replace("PLACEHOLDER", "<image>")
OTHER_TEMPLATE = TEMPLATE.replace("<bos>", "<bos>777")


def inputs_of(processor):
    text = processor.apply_chat_template(CHAT, add_generation_prompt=True)
    return processor(text=[text], images=[[vision.picture(0)]], add_special_tokens=False, return_tensors="pt")


def loaded(folder):
    if Path(folder, "adapter_config.json").exists():
        base = AutoModelForImageTextToText.from_pretrained("base")
        return PeftModel.from_pretrained(base, folder, strict_adapter_check="error")
    return AutoModelForImageTextToText.from_pretrained(folder)


def train_again(folder):
    module = grpo(folder)
    fit(module, prompts(vision.rows()), max_steps=1)
    return module._models.source.vision


@pytest.mark.parametrize("lora", [None, tiny.lora()], ids=["full", "lora"])
@pytest.mark.parametrize("data", ["text", "images", "images that train the tower"])
def test_it_holds_the_processors_settings_the_template_and_the_tower(lora, data):
    trains_tower, rows = data.endswith("tower"), TEXT_ROWS if data == "text" else vision.rows()
    options = {"peft_config": lora, "processor_kwargs": UNSPLIT, "train_vision_tower": trains_tower}
    module = grpo(vision.saved("idefics3", "base"), **options)
    rows = prompts(rows, chat_template_kwargs={"chat_template": OTHER_TEMPLATE})
    exports = [HFExport("own"), HFExport("merged", merge=True)]
    fit(module, rows, max_steps=1, callbacks=exports).save_checkpoint("a.ckpt")
    export_command("--ckpt_path", "a.ckpt", "--dirpath", "offline")

    inputs = inputs_of(AutoProcessor.from_pretrained("base", chat_template=OTHER_TEMPLATE, **UNSPLIT))
    assert inputs["pixel_values"].shape[:2] == (1, 1)
    for folder in ("own", "merged", "offline"):
        own = inputs_of(AutoProcessor.from_pretrained(folder))
        assert own["input_ids"].tolist() == inputs["input_ids"].tolist()
        assert torch.allclose(loaded(folder)(**own).logits, module.model.eval()(**inputs).logits, atol=2e-4)
    towers = [loaded(folder).model.vision_model.state_dict() for folder in ("base", "merged")]
    assert all(map(torch.equal, *(tower.values() for tower in towers))) != trains_tower
    assert train_again("own").processor.image_processor.do_image_splitting is False


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_5", "gemma3", "gemma4"])
def test_other_families_keep_a_processor_that_was_changed_in_memory(family):
    processor = vision.processor(family)
    processor.image_processor.image_mean = (0.1, 0.2, 0.3)
    module = grpo(vision.saved(family, "base"), tokenizer=processor, peft_config=tiny.lora())
    fit(module, prompts(TEXT_ROWS), max_steps=1, callbacks=[HFExport("out")])
    assert list(train_again("out").processor.image_processor.image_mean) == [0.1, 0.2, 0.3]
    settings = [json.loads(Path(folder, "processor_config.json").read_bytes()) for folder in ("base", "out")]
    assert settings[0].get("video_processor") == settings[1].get("video_processor")


def test_a_run_on_text_keeps_a_template_for_images_that_only_the_processor_has():
    vision.saved("idefics3", "base")
    Path("base/chat_template.jinja").write_text(tiny.CHAT_TEMPLATE)
    Path("base/chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    fit(grpo("base"), prompts(TEXT_ROWS), max_steps=1, callbacks=[HFExport("out")])
    assert AutoTokenizer.from_pretrained("out").chat_template == tiny.CHAT_TEMPLATE
    assert load_processor("out", {}, False, {}).chat_template == TEMPLATE
    assert train_again("out") is not None

    rows = prompts(vision.rows(), chat_template_kwargs={"chat_template": OTHER_TEMPLATE})
    fit(grpo("base"), rows, max_steps=1, callbacks=[HFExport("out")])
    assert AutoProcessor.from_pretrained("out").chat_template == OTHER_TEMPLATE


@pytest.mark.parametrize("family", ["idefics3", "qwen3_5"])
def test_the_code_in_its_model_card_runs(family):
    module = grpo(vision.saved(family, Path("base").resolve()), peft_config=tiny.lora())
    fit(module, prompts(vision.rows()), max_steps=1, callbacks=[HFExport("out"), HFExport("merged", merge=True)])
    for folder in ("out", "merged"):
        names = (card := ReadCard(folder)).run_code(folder)
        assert card.metadata["pipeline_tag"] == "image-text-to-text"
        assert "17+25" in names["tokenizer"].decode(names["inputs"]["input_ids"][0]).replace(" ", "")
        assert torch.allclose(
            names["model"](**names["inputs"]).logits, module.model.eval()(**names["inputs"]).logits, atol=2e-4
        )
