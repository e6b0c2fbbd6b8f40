"""The interface through which `VLLMWeightSync` updates an engine that holds its own copy of the weights."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Self

import torch
from torch import nn

from grpo_lightning.distributed.ranks import Ranks
from grpo_lightning.weight_sync.adapter import Adapter
from grpo_lightning.weight_sync.buckets import Buckets
from grpo_lightning.weight_sync.towers import MODALITIES


class WeightReceiver(ABC):
    """An engine that receives pushed weights. Every rank calls every method, in the same order.

    Attributes:
        is_stale: Whether the engine needs a push before it next generates.
        takes_adapter: Whether the engine applies the model's adapter itself. If not, it needs merged weights.
        has_base: Whether the base weights have been pushed. An equal model name does not prove equal weights.
        ties_head: Whether the engine's output head is tied to its embeddings.
        modalities: The modalities for which the engine has a tower. The model's other towers are not sent.
        reads_images: Whether this run gives the engine images.
        dtype: The dtype of the engine's weights.
        seconds_receiving: The total time of all pushes so far.
    """

    is_stale = True
    takes_adapter = has_base = ties_head = reads_images = False
    modalities = MODALITIES
    dtype = torch.float32
    seconds_receiving = 0.0
    _push_if_stale: Callable[[], None] | None = None

    def __deepcopy__(self, memo: object) -> Self:
        """Return the same object, so that a copy of the LightningModule shares the running vLLM."""
        return self

    def subscribe(self, push_if_stale: Callable[[], None] | None) -> None:
        """Have `push_if_stale` called before each generation."""
        self._push_if_stale = push_if_stale

    def refresh(self) -> None:
        if self._push_if_stale is None:
            raise RuntimeError(
                f"{type(self).__name__} would generate from stale weights. Give the Trainer `VLLMWeightSync(engine)`,"
                " and generate while that Trainer runs."
            )
        start = time.perf_counter()
        self._push_if_stale()
        self.seconds_receiving += time.perf_counter() - start

    @abstractmethod
    def start(self, model: nn.Module, dtype: torch.dtype, ranks: Ranks) -> None:
        """Prepare to receive the weights of `model`, which computes in `dtype`, and set the attributes above."""

    @abstractmethod
    def load_weights(self, stream: Buckets) -> None:
        """Replace all weights. Every rank must iterate over all of `stream`, because it gathers sharded weights."""

    @abstractmethod
    def load_adapter(self, adapter: Adapter) -> None:
        """Generate with this adapter from now on."""

    @abstractmethod
    def reset_prefix_cache(self) -> None:
        """Clear the keys and values that were cached with the old weights."""

    def stop(self) -> None:  # noqa: B027 (optional)
        """Clean up after the Trainer has finished or failed. Other ranks may not call this, so use no collectives."""
