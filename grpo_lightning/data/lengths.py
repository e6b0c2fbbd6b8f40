"""Tokenizes prompts, and refuses, drops or truncates the prompts that are too long."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from lightning.pytorch.utilities import rank_zero_warn
from PIL.Image import Image

from grpo_lightning._common.messages import Prompt, readable
from grpo_lightning.data.pictures import pictures_of
from grpo_lightning.data.prompts import UNKNOWN_SIZE, Prompts
from grpo_lightning.policy.chat_template import ChatTemplate
from grpo_lightning.policy.tokens import encode_prompt
from grpo_lightning.policy.types import PromptImage
from grpo_lightning.policy.vision import SMALL_IMAGE, Size, Vision

LongPrompts = Literal["refuse", "drop", "truncate"]
# In a larger data set, only the prompts that might be too long are tokenized before training.
MOST_PROMPTS_ALL_MEASURED = 10_000


@dataclass(frozen=True)
class PromptEncoder:
    """Checks the prompts before training, and tokenizes each prompt when a step uses it.

    Attributes:
        limit: The maximum number of tokens in a prompt, if there is a limit.
        why: A clause for messages that says where the limit comes from.
        vocabulary_size: The number of tokens that the model has embeddings for.
        exact_beyond: A prompt that might be longer than this is tokenized, because the caller needs its exact length.
        use_vision: Returns the model's processor, which is loaded only for data with images.
        has_images: Whether the run has images. If so, no prompt's text may contain the image placeholder token.
    """

    template: ChatTemplate
    long_prompts: LongPrompts
    limit: int | None
    why: str
    vocabulary_size: int
    exact_beyond: int = UNKNOWN_SIZE
    use_vision: Callable[[], Vision] | None = None
    has_images: bool = False

    def __call__(self, prompt: Prompt, sizes: Sequence[Size] = ()) -> list[int]:
        """The prompt's token ids, given its images' `sizes`. Truncation keeps the end, where the question is."""
        token_ids = self.whole(prompt, sizes)
        start = max(0, len(token_ids) - self.limit) if self.limit and self.long_prompts == "truncate" else 0
        if sizes and len(token_ids) - start > (self.limit or UNKNOWN_SIZE):
            raise ValueError(
                f"A prompt with its images has {len(token_ids)} tokens, and {self.why}: {readable(prompt)!r:.200}. Use"
                ' `processor_kwargs` to lower the tokens per image, or set `long_prompts` to "drop" or "truncate".'
            )
        for span in self._vision.spans(token_ids, sizes) if sizes else ():
            start = span.stop if span.start < start < span.stop else start
        return token_ids[start:]

    def whole(self, prompt: Prompt, sizes: Sequence[Size] = ()) -> list[int]:
        if sizes:
            _ = self._vision  # Loading the processor may replace the tokenizer's chat template.
        return self.expanded(self.checked(encode_prompt(self.template, prompt)), sizes)

    def expanded(self, token_ids: list[int], sizes: Sequence[Size]) -> list[int]:
        return self._vision.expand(token_ids, sizes) if sizes or self.has_images else token_ids

    def locate(self, token_ids: list[int], pictures: Sequence[Image]) -> tuple[PromptImage, ...]:
        return self._vision.locate(token_ids, pictures) if pictures else ()

    @property
    def _vision(self) -> Vision:
        assert self.use_vision is not None
        return self.use_vision()

    def checked(self, token_ids: list[int]) -> list[int]:
        if (last := max(token_ids, default=0)) >= self.vocabulary_size:
            raise ValueError(
                f"the token {self.template.tokenizer.convert_ids_to_tokens(last)!r} has the id {last}, and the model"
                f" has embeddings for only {self.vocabulary_size} tokens. Use the model's own tokenizer, or call"
                " `model.resize_token_embeddings(len(tokenizer))` and train the new embeddings"
            )
        return token_ids

    def with_tools(self, schemas: list[dict[str, Any]]) -> "PromptEncoder":
        if not schemas:
            return self
        if "tools" in self.template.options:
            raise ValueError(
                "The module already passes its `tools` to the chat template. Take `tools` out of"
                " `chat_template_kwargs`."
            )
        return replace(self, template=ChatTemplate(self.template.tokenizer, self.template.options | {"tools": schemas}))

    def admit(self, prompts: Prompts) -> tuple[Prompts, int]:
        """Applies `long_prompts`. Returns the remaining prompts, and an upper bound on their length in tokens."""
        if prompts.has_images and not self.has_images:
            # Check a row with images first, so that the error for a text-only model names such a row.
            self._length(prompts, next(index for index, row in enumerate(prompts) if pictures_of(row)))
            return replace(self, has_images=True).admit(prompts)
        lengths = self._lengths(prompts)
        is_long = lengths > (self.limit or UNKNOWN_SIZE)
        if self.limit is None or not is_long.any():
            return prompts, int(lengths.max())
        first = int(is_long.argmax())
        found = (
            f"{prompts.describe(first)} has a prompt that is too long: it has {lengths[first]} tokens, and {self.why}."
        )
        count = f"{is_long.sum():,} of {len(prompts):,} prompts"
        if self.long_prompts == "refuse":
            raise ValueError(f'{found} In all, {count} are too long. Set `long_prompts` to "drop" or "truncate".')
        if self.long_prompts == "truncate":
            images = " An image that would be cut is removed completely." * prompts.has_images
            rank_zero_warn(f"{found} {count} lose their start.{images}")
            return prompts, self.limit
        rank_zero_warn(f"{found} {count} are dropped.")
        return prompts.select(~is_long), int(lengths[~is_long].max(initial=0))

    def _lengths(self, prompts: Prompts) -> np.ndarray:
        """Each prompt's length in tokens, or an upper bound on it that is within the limit.

        The bound holds because a token covers at least one byte, and chats with the same roles get the same markup.
        """
        unsure = np.arange(len(prompts))
        lengths = np.zeros_like(unsure)
        if len(prompts) > MOST_PROMPTS_ALL_MEASURED:
            _, examples, shapes = np.unique(prompts.shapes, return_index=True, return_inverse=True)
            lengths = prompts.sizes + np.array([self._length(prompts, index) for index in examples.tolist()])[shapes]
            unsure = np.flatnonzero(lengths > min(self.limit or UNKNOWN_SIZE, self.exact_beyond))
        lengths[unsure] = [self._length(prompts, index) for index in unsure.tolist()]
        return lengths

    def _bound(self, prompt: Prompt, sizes: Sequence[Size]) -> int | None:
        """An upper bound on the length, if it is within the limit. Measuring every new image size would be slow."""
        if not sizes or None in (bounds := list(map(self._vision.most_tokens, sizes))):
            return None
        bound = len(self.whole(prompt, [SMALL_IMAGE] * len(sizes))) + sum(filter(None, bounds))
        return bound if bound <= min(self.limit or UNKNOWN_SIZE, self.exact_beyond) else None

    def _length(self, prompts: Prompts, index: int) -> int:
        row = prompts[index]
        pictures = pictures_of(row) if prompts.has_images else []
        # Only "drop" must download every image before training. Otherwise the limit applies when a step uses the row.
        is_unknown = self.long_prompts != "drop" and any(picture.is_fetched for picture in pictures)
        sizes = [SMALL_IMAGE if is_unknown else picture.size() for picture in pictures]
        try:
            length = self._bound(row["prompt"], sizes) or len(self.whole(row["prompt"], sizes))
        except ImportError:
            raise
        except Exception as error:
            raise ValueError(f"{prompts.describe(index)} has a prompt that is unusable: {error}.") from error
        if not length:
            raise ValueError(
                f"{prompts.describe(index)} has a prompt with no tokens. Remove it, or check that the tokenizer's"
                " files are there."
            )
        return (self.limit or length) if is_unknown else length
