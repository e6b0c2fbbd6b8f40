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
    """vLLM's own reload builds each layer again, because its kernels may want the weights in a form of their own.

    For most models they do not, and copying straight into the parameters is several times as fast. The first push
    finds that out: it copies, then reloads, and compares what vLLM samples after each.

    Args:
        ranks: All of them call `load` together.
        may_copy: Whether to try. vLLM must still have random weights, or a copy that misses something would not show.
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
        with suppress(Exception):  # A weight that is kept in another form can be refused in any way.
            llm.apply_model(lambda model: model.load_weights(weights))
            has_worked = True
        deque(weights, maxlen=0)  # The other ranks may still be gathering them.
        return probe() if all(self._ranks.gather(has_worked)) else None

    def _reload(self, llm: Any, stream: Buckets) -> None:
        unread: set[str] = set()
        weights = (_Watched.pair(name, weight, unread) for bucket in stream for name, weight in bucket)
        try:
            llm.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
        except KeyError as error:
            raise RuntimeError(
                f"vLLM found no place for the weight {error}. Some of its loaders find none while LoRA is on: give"
                " VLLMEngine `enable_lora=False` then. Otherwise use TorchEngine for this architecture."
            ) from error
        # With experts in parallel, each rank reads only its own.
        if ignored := set.intersection(*self._ranks.gather(unread | {name for name, _ in weights})):
            raise RuntimeError(
                f"vLLM ignored {len(ignored)} of the policy's weights, such as `{min(ignored)}`, so it would sample"
                " from another model. Leave `model` out of VLLMEngine, or use TorchEngine for this architecture."
            )


class _Watched(Tensor):
    """Strikes its name off a list when anything reads it."""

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
