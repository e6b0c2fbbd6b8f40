"""Runs the vision tower on the fast path: once per image in each pass, or once per image in all if it is frozen."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import PIL.Image
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from grpo_lightning._common.devices import to_device
from grpo_lightning._common.models import causal_lm, tower_parameters
from grpo_lightning._compat.torch import leaves
from grpo_lightning.distributed.weights import is_sharded, ranks_sharing
from grpo_lightning.policy.attention import Unsupported
from grpo_lightning.policy.types import Group, PromptImage
from grpo_lightning.policy.vision import SMALL_IMAGE, Vision

# A dummy image for a rank that has fewer images than the others, because all ranks must run a sharded tower together.
IDLE_PICTURE = PIL.Image.new("RGB", SMALL_IMAGE, "red")
# Outputs of the tower to discard. The language model does not read them, and they are far larger than the features.
INNER_STATES = ("last_hidden_state", "hidden_states", "attentions")


class Features(NamedTuple):
    """One image's features. `grid` holds the image's layout, from which the model computes its tokens' positions."""

    output: Any
    grid: dict[str, Tensor]


class Seen(NamedTuple):
    """The features of the images of one pass.

    Attributes:
        features: Each image's features, by the image's digest.
        zero: If the tower is trained, a zero that depends on all of its weights, so that every rank gets gradients.
    """

    model: Any
    vision: Vision
    features: dict[int, Features]
    zero: Tensor | None

    def inputs(self, token_ids: Tensor, images: Sequence[PromptImage]) -> dict[str, Any]:
        """The model's extra inputs for `token_ids`, which contain `images` in that order."""
        outputs = [self.features[image.digest].output for image in images]
        features = {"image": type(outputs[0])(**_joined(outputs))} if outputs else {}
        return {"mm_encoder_outputs": features, **self.vision.token_types(token_ids)}

    def positions(self, group: Group) -> Tensor | None:
        """The prompt's positions, [axes, tokens], if the model numbers an image's tokens by row and column."""
        grids = [self.features[image.digest].grid for image in group.images]
        if not grids or not grids[0]:
            return None
        token_ids = torch.tensor([group.prompt])
        inputs = self.vision.token_types(token_ids) | _joined(grids)
        return self.model.base_model.get_rope_index(token_ids, **inputs)[0][:, 0]

    @contextmanager
    def reaching_the_tower(self) -> Iterator[None]:
        """Add `zero` to the embeddings, where features enter too, so that all ranks run backward in the same order."""
        if (zero := self.zero) is None:
            yield
            return
        with self.model.get_input_embeddings().register_forward_hook(lambda _, __, x: x + zero.to(x.dtype)):
            yield


class Tower:
    """Computes image features. A frozen tower's features are cached while their picture exists: for one rollout.

    The reference model has a separate `Tower`, unless the policy's tower is frozen and so gives the same features.
    """

    def __init__(self, vision: Vision, is_frozen: bool) -> None:
        self.vision, self.is_frozen, self._kept = vision, is_frozen, WeakIdKeyDictionary()

    def __reduce__(self) -> Any:
        return type(self), (self.vision, self.is_frozen)

    def see(self, model: nn.Module, groups: Sequence[Group]) -> Seen:
        """The features of all images in `groups`. With a sharded model, every rank must call this."""
        if "mm_encoder_outputs" not in inspect.signature(causal_lm(model).base_model.forward).parameters:
            raise Unsupported("it cannot be given an image's features in place of its pixels")
        images = [image for group in groups for image in group.images]
        features = {image.digest: self._kept[image.picture] for image in images if image.picture in self._kept}
        missing = {image.digest: image.picture for image in images if image.digest not in features}
        trains = not self.is_frozen and torch.is_grad_enabled()
        calls = max(ranks_sharing(model).maximum(len(missing)), trains and is_sharded(model))
        features |= {digest: self._run(model, picture) for digest, picture in missing.items()}
        idle = [self._run(model, IDLE_PICTURE).output for _ in range(calls - len(missing))]
        for image in images if self.is_frozen else ():
            self._kept[image.picture] = features[image.digest]
        touched = leaves(idle) if is_sharded(model) else tower_parameters(model)
        parts = [one.flatten()[:1].float() for one in touched if one.requires_grad] if trains else []
        return Seen(causal_lm(model), self.vision, features, 0 * torch.cat(parts).sum() if parts else None)

    def _run(self, model: nn.Module, picture: PIL.Image.Image) -> Features:
        whole, pixels = causal_lm(model).base_model, self.vision.pixels([[picture]])
        inputs = on_model(_taken_by(whole.get_image_features, pixels), whole)
        output = whole.get_image_features(**inputs, return_dict=True)
        read = type(output)(**{name: value for name, value in output.items() if name not in INNER_STATES})
        return Features(read, _taken_by(whole.get_rope_index, pixels) if hasattr(whole, "get_rope_index") else {})


def on_model(pixels: Mapping[str, Tensor], model: Any) -> dict[str, Tensor]:
    """Move `pixels` to the model's device, and cast those that are floats to the model's dtype."""
    return {
        name: to_device(x, model.device, model.dtype if x.is_floating_point() else None) for name, x in pixels.items()
    }


def _taken_by(function: Callable[..., Any], inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: value for name, value in inputs.items() if name in inspect.signature(function).parameters}


def _joined(parts: Sequence[Any]) -> Any:
    """Concatenate the tensors of several images, keeping any nesting in lists and dicts."""
    if isinstance(parts[0], Tensor):
        return torch.cat(list(parts))
    if isinstance(parts[0], Mapping):
        return {name: _joined([part[name] for part in parts]) for name in parts[0]}
    return [_joined(alike) for alike in zip(*parts, strict=True)]
