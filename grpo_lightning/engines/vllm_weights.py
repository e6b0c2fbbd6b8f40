"""Puts whole weights into a vLLM that runs in this process."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import chain
from typing import Any

from torch import Tensor

from grpo_lightning._compat.torch import as_plain_tensors, leaves
from grpo_lightning.distributed.ranks import Ranks
from grpo_lightning.weight_sync.buckets import Buckets


class WeightLoader:
    """Loads weights by copying them into vLLM's parameters where that works, and otherwise with vLLM's reload.

    The reload rebuilds each layer, because some kernels need the weights in a special layout. Most models need no such
    layout, and for them a direct copy is several times as fast. The first push tests this: it copies, then reloads, and
    compares what vLLM samples after each.

    Args:
        ranks: The ranks that call `load` together.
        may_copy: Whether to try copying. vLLM must still have random weights, or an incomplete copy would go unnoticed.
    """

    def __init__(self, ranks: Ranks, may_copy: bool) -> None:
        self._ranks = ranks
        self.copies: bool | None = None if may_copy else False

    def load(self, llm: Any, stream: Buckets, probe: Callable[[], object]) -> None:
        if self.copies is None:
            after_copying = self._try_copying(llm, stream, probe)
            self._reload(llm, stream)
            self.copies = all(self._ranks.gather(probe() == after_copying))
        elif self.copies:
            llm.apply_model(lambda model: model.load_weights(chain.from_iterable(stream)))
        else:
            self._reload(llm, stream)

    def _try_copying(self, llm: Any, stream: Buckets, probe: Callable[[], object]) -> object:
        weights, has_worked = chain.from_iterable(stream), False
        with suppress(Exception):  # Copying into a weight with a special layout can raise any error.
            llm.apply_model(lambda model: model.load_weights(weights))
            has_worked = True
        # Consume the rest of the stream, because the other ranks may still be gathering weights.
        deque(weights, maxlen=0)
        return probe() if all(self._ranks.gather(has_worked)) else None

    def _reload(self, llm: Any, stream: Buckets) -> None:
        unread: set[str] = set()
        weights = (_Watched.pair(name, weight, unread) for bucket in stream for name, weight in bucket)
        try:
            llm.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
        except KeyError as error:
            raise RuntimeError(
                f"vLLM has no parameter for the weight {error}. For some architectures this happens only while LoRA is"
                " on, so try VLLMEngine's `enable_lora=False`. Otherwise use TorchEngine for this architecture."
            ) from error
        # With expert parallelism, each rank reads only its own experts. So a weight is ignored only if no rank read it.
        if ignored := set.intersection(*self._ranks.gather(unread | {name for name, _ in weights})):
            raise RuntimeError(
                f"vLLM ignored {len(ignored)} of the policy's weights, such as `{min(ignored)}`, so it would sample"
                " from another model. Leave `model` out of VLLMEngine, or use TorchEngine for this architecture."
            )


class _Watched(Tensor):
    """A weight that removes its name from the set of unread weights when any operation uses it."""

    _name: str
    _unread: set[str]

    @classmethod
    def pair(cls, name: str, weight: Tensor, unread: set[str]) -> tuple[str, Tensor]:
        watched = weight.as_subclass(cls)
        watched._name, watched._unread = name, unread
        unread.add(name)
        return name, watched

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for value in leaves((args, kwargs)):
            if isinstance(value, cls):
                value._unread.discard(value._name)
        with as_plain_tensors():
            return func(*args, **kwargs or {})
