"""A prompt's tokens are those that the processor itself gives, and its images are found again among them."""

import random
from dataclasses import replace

import pytest

from grpo_lightning import PromptDataModule
from grpo_lightning.data.prompts import Prompts
from grpo_lightning.policy.loading import ModelSource
from grpo_lightning.policy.vision import MEASURED_SIZES, Vision
from tests import tiny, vision


def vision_of(family):
    return Vision(vision.processor(family), vision.model(family).config, {})


def encoder_for(own, **options):
    encoder = PromptDataModule(**options).encoder(own.processor.tokenizer, None, 1)
    return replace(encoder, use_vision=lambda: own)


def random_prompt(draw):
    pictures = [vision.picture(draw.random(), (draw.randint(16, 70), draw.randint(16, 70))) for _ in range(3)]
    texts = [{"type": "text", "text": text} for text in draw.choices(["a", "\n", "b\n", "\nc", " "], k=3)]
    return tiny.chat(draw.sample(texts + [{"type": "image"}] * 3, 6)), pictures


@pytest.mark.parametrize("family", vision.FAMILIES)
def test_expanding_gives_the_processors_ids_and_collapsing_undoes_it(family):
    own, draw = vision_of(family), random.Random(0)
    tokenizer = own.processor.tokenizer
    for _ in range(8):
        chat, pictures = random_prompt(draw)
        text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        expected = list(own.processor(text=[text], images=[pictures], add_special_tokens=False)["input_ids"][0])
        token_ids = encoder_for(own)(chat, [picture.size for picture in pictures])
        assert token_ids == expected
        images = own.locate(token_ids, pictures)
        places = [place for place, token in enumerate(token_ids) if token == vision.IMAGE]
        assert [place for image in images for place in image.places] == places
        assert own.collapse(token_ids, images) == tokenizer.encode(text, add_special_tokens=False)


@pytest.mark.parametrize("family", ["idefics3", "mistral3"])
def test_truncation_keeps_or_drops_each_image_whole(family):
    own, (chat, pictures) = vision_of(family), random_prompt(random.Random(1))
    sizes, kept = [picture.size for picture in pictures], set()
    whole = encoder_for(own)(chat, sizes)
    counts = [len(image.places) for image in own.locate(whole, pictures)]
    for limit in range(2, len(whole)):
        token_ids = encoder_for(own, max_prompt_length=limit, long_prompts="truncate")(chat, sizes)
        assert len(token_ids) <= limit
        assert token_ids == whole[-len(token_ids) :]
        kept.add(token_ids.count(vision.IMAGE))
    assert kept == {sum(counts[at:]) for at in range(4)}


def test_images_of_ever_new_sizes_are_measured_only_near_the_limit():
    own = vision_of("qwen3_vl")
    rows = [{"prompt": tiny.chat("a"), "image": vision.picture(0, (20 + at, 30))} for at in range(2 * MEASURED_SIZES)]
    lengths = [len(encoder_for(vision_of("qwen3_vl"))(tiny.chat([{"type": "image"}, "a"]), [(147, 30)]))]
    assert encoder_for(own, max_prompt_length=100).admit(Prompts(rows, "rows"))[1] >= lengths[0]
    assert len(own._expansions) == MEASURED_SIZES
    with pytest.raises(ValueError, match="has a prompt that is too long"):
        encoder_for(own, max_prompt_length=lengths[0] - 1).admit(Prompts(rows, "rows"))


def test_the_processors_chat_template_is_taken_if_the_tokenizers_shows_no_image():
    processor = vision.processor("idefics3")
    processor.chat_template, processor.tokenizer.chat_template = processor.tokenizer.chat_template, tiny.CHAT_TEMPLATE
    source = ModelSource(vision.model(), processor, {}, False)
    source.use_vision()
    assert source.tokenizer.chat_template == processor.chat_template
