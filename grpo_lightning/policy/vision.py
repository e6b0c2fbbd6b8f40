"""Converts between images and their tokens in a prompt, with the model's processor."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

import PIL.Image
from PIL.Image import Image
from torch import Tensor

from grpo_lightning.policy.types import PromptImage

Size = tuple[int, int]

# The tokens of this many image sizes are counted exactly before estimates are used. Each count processes one image.
MEASURED_SIZES = 64
SMALL_IMAGE = 64, 64
PER_TOKEN_INPUTS = ("token_type_ids", "mm_token_type_ids")


class Expansion(NamedTuple):
    """What the processor replaces an image's placeholder with: tokens, and any whitespace before and after them.

    Attributes:
        features: The indices in `token_ids` that the model fills with the image's features.
    """

    before: str
    token_ids: list[int]
    after: str
    features: list[int]


class Vision:
    """Expands the chat template's one placeholder for each image into as many tokens as the image's size needs.

    Attributes:
        options: The user's options for the processor.
        placeholder: The token id that the template writes for an image.
        feature_token: The token id that the model replaces with one of an image's features.
        reserved_tokens: All token ids for images, video and audio. The model cannot score a completion that has one.
    """

    def __init__(self, processor: Any, config: Any, options: Mapping[str, Any]) -> None:
        self.processor, self.options, self._tokenizer = processor, dict(options), processor.tokenizer
        self._text = str(processor.image_token)
        self.placeholder, self.feature_token = self._tokenizer.convert_tokens_to_ids(self._text), config.image_token_id
        others = (getattr(config, f"{kind}_token_id", None) for kind in ("video", "audio"))
        reserved: set[Any] = {self.placeholder, self.feature_token, *others}
        self.reserved_tokens = sorted(one for one in reserved if one in range(config.get_text_config().vocab_size))
        self._expansions: dict[Size, Expansion] = {}

        text, sizes = f"a\n{self._text}{self._text}\nb", [SMALL_IMAGE] * 2
        inputs = self._process([text], [[_blank(size) for size in sizes]])
        self._types_name = next((name for name in PER_TOKEN_INPUTS if name in inputs), None)
        if self.expand(self._encode(text), sizes) != inputs["input_ids"][0].tolist():
            raise ValueError(
                f"{type(processor).__name__} tokenizes an image differently inside a text than alone, which is not"
                " supported. Use another model, or other `processor_kwargs`"
            )

    def expand(self, token_ids: list[int], sizes: Sequence[Size]) -> list[int]:
        """Replace each image's placeholder in `token_ids` with the tokens that the processor gives for its size."""
        places = [place for place, token in enumerate(token_ids) if token == self.placeholder]
        if len(places) > len(sizes):
            raise ValueError(
                f"its text holds {self._text}, which is the model's placeholder for an image. Remove the placeholder,"
                f' and use the content part {{"type": "image"}} to say where an image goes'
            )
        if len(places) < len(sizes):
            raise ValueError(
                f"the chat template shows {len(places)} of its {len(sizes)} images. Put them in a user's message, or"
                ' give another template as `chat_template_kwargs={"chat_template": ...}`'
            )
        expansions = list(map(self._expansion, sizes))
        spans, tokens = [range(place, place + 1) for place in places], [one.token_ids for one in expansions]
        return self._replaced(token_ids, spans, tokens, expansions, lambda x, add: add + x, lambda x, add: x + add)

    def collapse(self, token_ids: list[int], images: Sequence[PromptImage]) -> list[int]:
        """The reverse of `expand`, for an engine that expands placeholders itself."""
        sizes = [image.picture.size for image in images]
        spans, tokens = self.spans(token_ids, sizes), [[self.placeholder]] * len(images)
        expansions = list(map(self._expansion, sizes))
        return self._replaced(token_ids, spans, tokens, expansions, str.removeprefix, str.removesuffix)

    def spans(self, token_ids: list[int], sizes: Sequence[Size]) -> list[range]:
        """The range of each image's tokens. Images that truncation removed from the prompt's start are left out."""
        places = [place for place, token in enumerate(token_ids) if token == self.feature_token]
        spans: list[range] = []
        for expansion in map(self._expansion, reversed(sizes)):
            if len(places) >= (count := len(expansion.features)):
                start = places[-count] - expansion.features[0]
                spans.insert(0, range(start, start + len(expansion.token_ids)))
                del places[-count:]
            else:
                break
        if places:
            raise ValueError(
                "A prompt's image tokens do not match the images in its row. If your `generate` changes the images,"
                " change them in `prompts.rows` before calling `super().generate`."
            )
        return spans

    def locate(self, token_ids: list[int], pictures: Sequence[Image]) -> tuple[PromptImage, ...]:
        """Find the pictures' tokens in an expanded prompt."""
        spans = self.spans(token_ids, [picture.size for picture in pictures])
        return tuple(
            PromptImage(picture, _digest(picture), [span[at] for at in self._expansion(picture.size).features])
            for picture, span in zip(pictures[len(pictures) - len(spans) :], spans, strict=True)
        )

    def most_tokens(self, size: Size) -> int | None:
        """A generous estimate of the most tokens for an image of this size. None until enough sizes were measured."""
        if len(self._expansions) < MEASURED_SIZES:
            return None
        growth = max(1, size[0] * size[1] / max(width * height for width, height in self._expansions))
        return int(2 * growth * max(len(one.token_ids) for one in self._expansions.values()))

    def pixels(self, pictures: Sequence[Sequence[Image]]) -> dict[str, Tensor]:
        """The model's image inputs, such as `pixel_values`, given one list of pictures for each sequence."""
        inputs = self._process([self._text * len(own) for own in pictures], [list(own) for own in pictures])
        return {name: x for name, x in inputs.items() if name not in ("input_ids", "attention_mask", *PER_TOKEN_INPUTS)}

    def token_types(self, token_ids: Tensor) -> dict[str, Tensor]:
        """The token type ids that mark image tokens, if the model takes them."""
        return {self._types_name: (token_ids == self.feature_token).long()} if self._types_name else {}

    def _expansion(self, size: Size) -> Expansion:
        if size not in self._expansions:
            ids = self._process([self._text], [[_blank(size)]])["input_ids"][0].tolist()
            before, ids, after = self._split_spaces(ids)
            features = [place for place, token in enumerate(ids) if token == self.feature_token]
            if not features:
                raise ValueError(f"an image of {size[0]} by {size[1]} pixels is too small to get a token. Enlarge it")
            self._expansions[size] = Expansion(before, ids, after, features)
        return self._expansions[size]

    def _replaced(
        self,
        token_ids: list[int],
        spans: Sequence[range],
        replacements: Sequence[list[int]],
        expansions: Sequence[Expansion],
        at_start: Callable[[str, str], str],
        at_end: Callable[[str, str], str],
    ) -> list[int]:
        """Replace each span. Whitespace next to a span is edited as text, because it can merge with the prompt's."""
        starts, stops = [0, *(span.stop for span in spans)], [*(span.start for span in spans), len(token_ids)]
        firsts, lasts = ["", *(one.after for one in expansions)], [*(one.before for one in expansions), ""]
        result: list[int] = []
        for start, stop, first, last, tokens in zip(starts, stops, firsts, lasts, [*replacements, []], strict=True):
            text = token_ids[start:stop]
            if first or last:
                head, body, tail = self._split_spaces(text)
                edited = (
                    (at_start(head, first), at_end(tail, last)) if body else (at_end(at_start(head, first), last), "")
                )
                text = self._encode(edited[0]) + body + self._encode(edited[1])
            result += text + tokens
        return result

    def _split_spaces(self, token_ids: list[int]) -> tuple[str, list[int], str]:
        def count(tokens: Sequence[int]) -> int:
            return len(list(takewhile(lambda token: self._decode([token]).isspace(), tokens)))

        start = count(token_ids)
        stop = len(token_ids) - count(token_ids[start:][::-1])
        return self._decode(token_ids[:start]), token_ids[start:stop], self._decode(token_ids[stop:])

    def _process(self, texts: list[str], pictures: list[list[Image]]) -> Any:
        fixed = {"add_special_tokens": False, "padding": len(texts) > 1, "return_tensors": "pt"}
        return self.processor(text=texts, images=pictures, **self.options | fixed)

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)

    def _decode(self, token_ids: list[int]) -> str:
        return self._tokenizer.decode(token_ids, clean_up_tokenization_spaces=False)


def _blank(size: Size) -> Image:
    return PIL.Image.new("RGB", size, "gray")


def _digest(picture: Image) -> int:
    content = hashlib.blake2b(picture.tobytes(), digest_size=7, salt=str(picture.size).encode()[:16])
    return 1 + int.from_bytes(content.digest())
