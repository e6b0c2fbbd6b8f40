"""What an engine with weights of its own offers to whoever keeps them current."""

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
    """Every rank calls every method, in the same order.

    Attributes:
        is_stale: Whether it needs a push before it next generates.
        takes_adapter: Whether it applies the model's adapter itself. If not, it needs merged weights.
        has_base: Whether it has been sent the weights that the adapter belongs on. A model's name does not prove them.
        ties_head: Whether its output head is its embedding matrix.
        modalities: Those for which it has a tower, if the model has one. The other towers are not sent.
        reads_images: Whether this run gives it any.
        dtype: That of its weights.
        seconds_receiving: The time that all pushes so far have taken.
    """

    is_stale = True
    takes_adapter = has_base = ties_head = reads_images = False
    modalities = MODALITIES
    dtype = torch.float32
    seconds_receiving = 0.0
    _push_if_stale: Callable[[], None] | None = None

    def __deepcopy__(self, memo: object) -> Self:
        """It stands for a running vLLM, which a copy of the LightningModule shares."""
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
        """Get ready for the weights of `model`, which computes in `dtype`, and set the attributes."""

    @abstractmethod
    def load_weights(self, stream: Buckets) -> None:
        """Replace all weights. Producing a bucket can need every rank, so all must stream them alike."""

    @abstractmethod
    def load_adapter(self, adapter: Adapter) -> None:
        """Generate with this adapter from now on."""

    @abstractmethod
    def reset_prefix_cache(self) -> None:
        """Forget what was computed with the old weights."""

    def stop(self) -> None:  # noqa: B027 (optional)
        """The Trainer has finished or failed. Only this rank is known to be here."""
