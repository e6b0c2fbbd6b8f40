"""Passes a prompt's images, and the processor's settings, to both vLLM engines."""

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

# Without these limits, vLLM would build video and audio towers, and reserve memory for its longest video.
ONLY_IMAGES = {"video": 0, "audio": 0}


def vllm_prompt(request: Request, vision: Vision | None) -> tuple[list[int], list[Image]]:
    """The prompt with one placeholder per image, which vLLM expands, and the pictures.

    The pictures are stripped of their metadata, because vLLM would act on it.
    """
    if not request.images:
        return request.prompt, []
    if vision is None:
        raise ValueError("A request has images, which need a processor. Set `engine.vision` before the engine starts.")
    pictures = [image.picture for image in request.images]
    bare = [PIL.Image.frombytes(picture.mode, picture.size, picture.tobytes()) for picture in pictures]
    return vision.collapse(request.prompt, request.images), bare


def as_data(picture: Image) -> str:
    """The picture as a lossless data URL, so that the server opens no file and fetches nothing."""
    picture.save(content := io.BytesIO(), "PNG", compress_level=1)
    return f"data:image/png;base64,{base64.b64encode(content.getvalue()).decode()}"


def check_same_prompt(request: Request, in_vllm: Sequence[int]) -> None:
    if request.images and list(in_vllm) != request.prompt:
        pairs = enumerate(zip(request.prompt, in_vllm, strict=False))
        place = next((at for at, (ours, theirs) in pairs if ours != theirs), min(len(request.prompt), len(in_vllm)))
        raise RuntimeError(
            f"vLLM made {len(in_vllm)} tokens of a prompt with images, and the trainer {len(request.prompt)}. They"
            f" differ from token {place} on, so vLLM would sample for a different prompt. Give vLLM the trainer's"
            " processor files, and the same settings as `mm_processor_kwargs`. Or use TorchEngine."
        )


def probe(vision: Vision) -> Request:
    """A test request with an image, so that its answer depends on the vision tower too."""
    picture = PIL.Image.radial_gradient("L").resize(SMALL_IMAGE).convert("RGB")
    text = [token for token in range(1, 16) if token not in vision.reserved_tokens][:4]
    prompt = vision.expand([*text[:2], vision.placeholder, *text[2:]], [picture.size])
    return Request(prompt, rules.PROBE.seeds, images=vision.locate(prompt, [picture]))


def modalities(limit_of: Callable[[str], int]) -> frozenset[str]:
    """The modalities for which vLLM has built a tower. `limit_of` gives vLLM's limit per prompt for a modality."""
    return frozenset(kind for kind in MODALITIES if limit_of(kind) or (kind == "image" and limit_of("video")))


def changed_settings(processor: Any, name: str, file_options: Mapping[str, Any]) -> dict[str, Any]:
    """The image settings of `processor` that differ from those saved with the model `name`, which vLLM reads."""
    own = settings_of(processor.image_processor)
    try:
        stored = settings_of(type(processor.image_processor).from_pretrained(name, **file_options)) if name else own
    # Only vLLM has the files. Any difference is caught later, by the checks of its prompts and log-probs.
    except OSError:
        stored = own
    return {key: value for key, value in own.items() if value != stored.get(key)}


def settings_of(image_processor: Any) -> dict[str, Any]:
    saved = json.loads(image_processor.to_json_string())
    return {key: value for key, value in saved.items() if key in image_processor.valid_kwargs.__annotations__}
