"""How both vLLM engines are given a prompt's images, and the processor's settings."""

import base64
import io
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import PIL.Image
from PIL.Image import Image

from grpo_lightning.engines import vllm_rules as rules
from grpo_lightning.engines.protocol import Request
from grpo_lightning.policy.vision import SMALL_IMAGE, Vision
from grpo_lightning.weight_sync.towers import MODALITIES

# vLLM would otherwise build these towers, and set memory aside for its longest video.
ONLY_IMAGES = {"video": 0, "audio": 0}


def vllm_prompt(request: Request, vision: Vision | None) -> tuple[list[int], list[Image]]:
    """vLLM expands each placeholder itself. It gets pixels alone, because it would act on a picture's metadata."""
    if not request.images:
        return request.prompt, []
    if vision is None:
        raise ValueError("A request has images, which need a processor. Set `engine.vision` before the engine starts.")
    pictures = [image.picture for image in request.images]
    bare = [PIL.Image.frombytes(picture.mode, picture.size, picture.tobytes()) for picture in pictures]
    return vision.collapse(request.prompt, request.images), bare


def as_data(picture: Image) -> str:
    """Lossless, and inside the request, so that the server opens no file and fetches nothing."""
    picture.save(content := io.BytesIO(), "PNG", compress_level=1)
    return f"data:image/png;base64,{base64.b64encode(content.getvalue()).decode()}"


def check_same_prompt(request: Request, in_vllm: Sequence[int]) -> None:
    if request.images and list(in_vllm) != request.prompt:
        pairs = enumerate(zip(request.prompt, in_vllm, strict=False))
        place = next((at for at, (ours, theirs) in pairs if ours != theirs), min(len(request.prompt), len(in_vllm)))
        raise RuntimeError(
            f"vLLM made {len(in_vllm)} tokens of a prompt with images, and the trainer {len(request.prompt)}. They"
            f" differ from token {place} on, so vLLM would sample for another prompt. Give it the trainer's processor"
            " files and, as `mm_processor_kwargs`, the same settings, or use TorchEngine."
        )


def probe(vision: Vision) -> Request:
    """One whose answer depends on the tower too."""
    picture = PIL.Image.radial_gradient("L").resize(SMALL_IMAGE).convert("RGB")
    text = [token for token in range(1, 16) if token not in vision.reserved_tokens][:4]
    prompt = vision.expand([*text[:2], vision.placeholder, *text[2:]], [picture.size])
    return Request(prompt, rules.PROBE.seeds, images=vision.locate(prompt, [picture]))


def modalities(limit_of: Callable[[str], int]) -> frozenset[str]:
    """Those for which vLLM has built a tower, from how many of each it takes in a prompt."""
    return frozenset(kind for kind in MODALITIES if limit_of(kind) or (kind == "image" and limit_of("video")))


def changed_settings(processor: Any, name: str, file_options: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `processor` for images that vLLM would not find in the files of the model `name`."""
    own = settings_of(processor.image_processor)
    try:
        stored = settings_of(type(processor.image_processor).from_pretrained(name, **file_options)) if name else own
    except OSError:  # Only vLLM has the files, so a difference can show only in its prompts and log-probs.
        stored = own
    return {key: value for key, value in own.items() if value != stored.get(key)}


def settings_of(image_processor: Any) -> dict[str, Any]:
    saved = json.loads(image_processor.to_json_string())
    return {key: value for key, value in saved.items() if key in image_processor.valid_kwargs.__annotations__}
