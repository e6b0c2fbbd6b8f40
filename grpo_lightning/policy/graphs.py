"""CUDA graphs of the decoding step, whose thousand kernels take longer to launch one by one than to run."""

import gc
import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from grpo_lightning._common.memory import is_out_of_memory
from grpo_lightning._common.models import causal_lm
from grpo_lightning._compat.torch import leaves, watching_operators
from grpo_lightning.policy.attention import Unsupported
from grpo_lightning.policy.cache import Shape
from grpo_lightning.policy.workspace import Workspace

log = logging.getLogger(__name__)

# Sizes are rounded up to powers of two, so that there are few graphs. Fewer rows or tokens than these save no time.
FEWEST_ROWS = 8
FEWEST_TOKENS = 256
# A long prompt is rounded up to a multiple of this instead, because a power of two would cost too much memory.
MOST_SPARE_TOKENS = 2048
# The relative error allowed in the hidden states. A replay runs the same kernels, so only the order of sums can differ.
TOLERANCES = {torch.float16: 2e-2, torch.bfloat16: 2e-2}
FP32_TOLERANCE = 1e-4


def rounded(count: int, least: int = 1) -> int:
    return max(least, 1 << (count - 1).bit_length())


def rounded_tokens(count: int) -> int:
    return min(rounded(count, FEWEST_TOKENS), count + -count % MOST_SPARE_TOKENS)


@dataclass(eq=False)
class _Graph:
    graph: torch.cuda.CUDAGraph
    output: Tensor
    addresses: list[int]
    is_checked: bool = False


# All graphs of a GPU share one stream and one memory pool. cuBLAS keeps a buffer for each stream, in the pool of the
# graph that first used the stream. With separate pools, a later graph could outlive that buffer.
_alive: WeakSet[_Graph] = WeakSet()
_capture_stream = cache(lambda device: torch.cuda.Stream(device))


class Graphs:
    """The CUDA graphs of one model, which are kept from one generation to the next.

    Attributes:
        copies: The workspace that holds the copies of the weights.
        cache: The workspace that holds the step's tokens, keys and values.
        shapes: Earlier cache shapes that a smaller generation may reuse, because their size does not affect rounding.
        is_on: False once capturing or replaying has failed for this model.
    """

    def __init__(self) -> None:
        self.copies, self.cache, self.is_on = Workspace(), Workspace(), True
        self.shapes: set[Shape] = set()
        self._graphs: dict[Hashable, _Graph] = {}

    def __reduce__(self) -> Any:
        return type(self), ()

    def begin(self, model: nn.Module) -> None:
        """Record the addresses of all tensors that the step reads. Call it at the start of each generation."""
        weights = [tensor.data_ptr() for tensor in (*model.parameters(), *model.buffers())]
        self._addresses = weights + self.copies.addresses + self.cache.addresses
        self._name, self._is_first_replay = type(causal_lm(model)).__name__, True

    def run(self, sizes: Hashable, step: Callable[[], Tensor], carried: Sequence[Tensor] = ()) -> Tensor:
        """Run `step`, from a graph if there is one. The result is valid until the next call.

        `sizes` must include every size that `step` depends on. `step` must be safe to repeat once the `carried` tensors
        have been restored.
        """
        if not self.is_on:
            return step()
        key = sizes, torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
        graph = self._graphs.get(key)
        if graph is None or (graph.addresses is not self._addresses and graph.addresses != self._addresses):
            states = step()  # Libraries set themselves up on first use, which a capture does not allow.
            self._capture(key, step, states.device)
            return states
        graph.addresses = self._addresses
        if graph.is_checked and not self._is_first_replay:
            graph.graph.replay()
            return graph.output
        before = [tensor.clone() for tensor in carried]
        graph.graph.replay()
        for tensor in reversed(carried):
            tensor.copy_(before.pop())
        return self._checked(graph, step)

    def _checked(self, graph: _Graph, step: Callable[[], Tensor]) -> Tensor:
        """Run `step` directly, and compare its result with the replay's.

        The first check comes one token after the capture, to expose any value that the capture froze. Each generation
        checks its first replay too.
        """
        replayed, states = graph.output.float().nan_to_num(), step()
        expected, self._is_first_replay = states.float().nan_to_num(), False
        error = float((replayed - expected).norm() / expected.norm().clamp(min=1e-12))
        dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else states.dtype
        if error <= TOLERANCES.get(dtype, FP32_TOLERANCE):
            graph.is_checked = True
        elif graph.is_checked:  # The graph was correct before, so some Python state, such as a hook, has changed.
            self._graphs.clear()
        else:
            self._give_up(f"a replay differs from running the step directly by {error:.1%}")
        return states

    def _capture(self, key: Hashable, step: Callable[[], Tensor], device: torch.device) -> None:
        graph = torch.cuda.CUDAGraph()
        try:
            with _capturing(graph, device):
                output = step()
            self._graphs[key] = _Graph(graph, output, self._addresses)
            _alive.add(self._graphs[key])
        except Exception as error:  # An architecture that was not written for this can fail in any way.
            if is_out_of_memory(error):
                raise
            trial = f"capturing a graph raised {type(error).__name__}: {' '.join(str(error).split())[:200]}"
            self._give_up(str(error) if isinstance(error, Unsupported) else trial)

    def _give_up(self, reason: str) -> None:
        self.is_on = False
        self._graphs.clear()
        log.warning("%s generates without CUDA graphs, which is slower: %s.", self._name, reason)


@contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, device: torch.device) -> Iterator[None]:
    neighbour = next((other for other in _alive if other.output.device == device), None)
    pool = None if neighbour is None else neighbour.graph.pool()
    with (
        # Destroying an old graph in the middle of this capture would break it.
        _without_garbage_collection(),
        # Autocast's cache of cast weights would go stale at the next optimizer step.
        torch.autocast("cuda", enabled=torch.is_autocast_enabled("cuda"), cache_enabled=False),
        # Restores the current stream, which a failed capture does not.
        torch.cuda.stream(torch.cuda.current_stream()),
        # "thread_local", because NCCL's threads keep making CUDA calls during the capture.
        torch.cuda.graph(graph, pool, _capture_stream(device), capture_error_mode="thread_local"),
        watching_operators(_refuse_waits),
    ):
        yield


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _refuse_waits(operator: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Raise for an operator that would wait for the GPU. CUDA's own error would leave torch's allocator mid-capture."""
    tensors = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    if not any(tensor.is_cuda for tensor in tensors):
        return
    name = operator.overloadpacket.__name__
    if name in ("index", "index_put", "index_put_"):
        waits = any(index is not None and (index.is_cpu or index.dtype == torch.bool) for index in args[1])
    elif name in ("_to_copy", "copy_"):
        waits = any(tensor.is_cpu for tensor in tensors) or kwargs.get("device") == torch.device("cpu")
    else:
        waits = not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.isdisjoint(operator.tags)
    if waits:
        raise Unsupported(f"it waits for the GPU in the middle of a step, in `{name}`")
