"""Tiny random vision-language models with their real processors, and pictures for them."""

import random
import sys
from contextlib import nullcontext
from importlib import import_module

import PIL.Image
import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast
from transformers.utils import is_torchvision_available

from grpo_lightning._compat.transformers import SavedSettings, accepting_saved_settings
from tests import tiny

TILES = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
MARKUP = ["<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *TILES, "<boi>", "<eoi>", "<break>"]
MEDIA = ["<image>", "<|video|>", "<audio>"]
# A run of line breaks is one token, as in Gemma's vocabulary.
VOCABULARY = [*tiny.VOCABULARY, *("\n" * count for count in range(1, 6)), *MARKUP, *MEDIA]
IMAGE, VIDEO, AUDIO, BEGIN, FINISH = map(VOCABULARY.index, [*MEDIA, "<boi>", "<eoi>"])
TEMPLATE = (
    "<bos>{% for m in messages %}<{{ m.role }}>{{ '\\n' }}{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ 'PLACEHOLDER' if part.type == 'image' else part.text }}{% endfor %}{% endif %}<end>"
    "{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)
TEXT = tiny.LLAMA | {"vocab_size": len(VOCABULARY), "head_dim": 8, "max_position_embeddings": 256}
TEXT |= {"pad_token_id": tiny.PAD, "bos_token_id": tiny.BOS, "eos_token_id": tiny.EOS}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 8}
QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "patch_size": 8}
QWEN = {"image_token_id": IMAGE, "video_token_id": VIDEO, "vision_start_token_id": BEGIN, "vision_end_token_id": FINISH}
QWEN_PIXELS = {"patch_size": 8, "size": {"shortest_edge": 256, "longest_edge": 2048}}
ROWS_AND_COLUMNS = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}}
GEMMA = {"image_token_id": IMAGE, "boi_token_id": BEGIN, "eoi_token_id": FINISH}
GEMMA_4_TEXT = tiny.FAMILIES["gemma4_text"] | {
    "max_position_embeddings": 256,
    "vocab_size_per_layer_input": len(VOCABULARY),
}

# Each has the options of its text model, of its tower and of the whole.
CONFIGS = {
    "idefics3": ({"model_type": "llama"}, TOWER | {"image_size": 32}, {"image_token_id": IMAGE, "pad_token_id": 0}),
    "qwen2_5_vl": (ROWS_AND_COLUMNS, QWEN_TOWER | {"out_hidden_size": 32, "window_size": 32}, QWEN),
    "qwen3_vl": (
        ROWS_AND_COLUMNS,
        QWEN_TOWER | {"out_hidden_size": 32, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]},
        QWEN,
    ),
    "qwen3_5": (
        tiny.FAMILIES["qwen3_5_text"] | ROWS_AND_COLUMNS,
        QWEN_TOWER | {"out_hidden_size": 32, "num_position_embeddings": 16},
        QWEN,
    ),
    "gemma3": (
        tiny.WINDOW | {"sliding_window": 3},  # Shorter than an image.
        TOWER | {"image_size": 32, "vision_use_head": False},
        {"image_token_index": IMAGE, "boi_token_index": BEGIN, "eoi_token_index": FINISH, "mm_tokens_per_image": 4},
    ),
    "gemma4": (
        GEMMA_4_TEXT | {"use_bidirectional_attention": "vision"},
        TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 128, "pooling_kernel_size": 2},
        GEMMA | {"video_token_id": VIDEO, "audio_token_id": AUDIO},
    ),
    "mistral3": (
        {"model_type": "mistral"},
        TOWER | {"model_type": "pixtral", "head_dim": 8, "image_size": 48},
        {"image_token_index": IMAGE},
    ),
}
FAMILIES = list(CONFIGS)


def tokenizer(placeholder="<image>", vocabulary=VOCABULARY):
    backend = Tokenizer(models.WordLevel({token: index for index, token in enumerate(vocabulary)}, unk_token="?"))
    backend.pre_tokenizer = pre_tokenizers.Split(Regex("\n+|."), "isolated")
    backend.decoder = decoders.Fuse()
    backend.add_special_tokens([*tiny.SPECIAL, *MARKUP, *MEDIA])
    named = {"image_token": "<image>", "video_token": "<|video|>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
    named |= {"audio_token": "<audio>", "boa_token": "<boi>", "eoa_token": "<eoi>"}
    usual = {"pad_token": "<pad>", "bos_token": "<bos>", "eos_token": "<eos>", "extra_special_tokens": named}
    template = TEMPLATE.replace("PLACEHOLDER", placeholder)
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **usual)


def _pixtral_processor():
    """It needs torchvision for one import of a function, which its image processor for PIL has too."""
    package = "transformers.models.pixtral"
    if not is_torchvision_available():
        sys.modules[f"{package}.image_processing_pixtral"] = import_module(f"{package}.image_processing_pil_pixtral")
    return import_module(f"{package}.processing_pixtral").PixtralProcessor


def processor(family):
    def video(name):
        has_one = is_torchvision_available()
        return getattr(transformers, name)() if has_one else SavedSettings({"video_processor_type": name})

    if family == "idefics3":
        sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
        return transformers.Idefics3Processor(transformers.Idefics3ImageProcessorPil(**sizes), tokenizer(), 4)
    if family == "gemma3":
        pixels = transformers.Gemma3ImageProcessorPil(size={"height": 32, "width": 32})
        return transformers.Gemma3Processor(pixels, tokenizer("<boi>"), image_seq_length=4)
    if family == "mistral3":
        pixels = transformers.PixtralImageProcessorPil(size={"longest_edge": 48}, patch_size=16)
        names = {"image_token": "<image>", "image_break_token": "<break>", "image_end_token": "<eoi>"}
        return _pixtral_processor()(pixels, tokenizer(), patch_size=8, spatial_merge_size=2, **names)
    with nullcontext() if is_torchvision_available() else accepting_saved_settings():
        if family == "gemma4":
            pixels = transformers.Gemma4ImageProcessorPil(patch_size=8, max_soft_tokens=70, pooling_kernel_size=2)
            audio = transformers.Gemma4AudioFeatureExtractor()
            return transformers.Gemma4Processor(audio, pixels, tokenizer(), video("Gemma4VideoProcessor"))
        kind = transformers.Qwen2_5_VLProcessor if family == "qwen2_5_vl" else transformers.Qwen3VLProcessor
        pixels = transformers.Qwen2VLImageProcessorPil(**QWEN_PIXELS)
        return kind(pixels, tokenizer("<boi><image><eoi>"), video("Qwen2VLVideoProcessor"))


def model(family="idefics3", **text_options):
    text, tower, whole = CONFIGS[family]
    config = AutoConfig.for_model(family, text_config=TEXT | text | text_options, vision_config=dict(tower), **whole)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        built = tiny.with_large_weights(AutoModelForImageTextToText.from_config(config))
    built.generation_config.eos_token_id = [tiny.EOS, tiny.END]
    return built


def saved(family, folder):
    model(family).save_pretrained(folder)
    processor(family).save_pretrained(folder)
    return str(folder)


def picture(seed, size=(40, 24)):
    return PIL.Image.frombytes("RGB", size, random.Random(seed).randbytes(3 * size[0] * size[1]))


def rows():
    """With one image, none, two, and the first row's text with another image of the same size."""
    parts = [{"type": "text", "text": "ab\n"}, {"type": "image"}, {"type": "image"}, {"type": "text", "text": "7"}]
    return [
        {"prompt": tiny.chat("1+2"), "images": [picture(0)]},
        {"prompt": tiny.chat("abc de"), "images": []},
        {"prompt": tiny.chat(parts), "images": [picture(1, (32, 50)), picture(0)]},
        {"prompt": tiny.chat("1+2"), "images": [picture(2)]},
    ]
