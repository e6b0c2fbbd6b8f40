"""Chooses the fast or the plain path, by comparing each with the model's own forward on a few probe sequences."""

import logging
import random
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import PIL.Image
import torch
from lightning.pytorch.utilities import rank_zero_only
from torch import Tensor, nn
from transformers.cache_utils import CacheLayerMixin
from typing_extensions import override

from grpo_lightning._common.models import causal_lm, vocabulary_size
from grpo_lightning._common.modes import evaluating, without_gradients
from grpo_lightning._compat.transformers import is_stateful
from grpo_lightning.distributed.weights import is_sharded, ranks_sharing
from grpo_lightning.distributed.zero import forget_aborted_forward
from grpo_lightning.policy.attention import Attention, Unsupported
from grpo_lightning.policy.capacity import default_gigabytes
from grpo_lightning.policy.decoding import decode_shared
from grpo_lightning.policy.head import tempered_logprobs
from grpo_lightning.policy.history import History
from grpo_lightning.policy.linears import copied_bytes
from grpo_lightning.policy.loading import context_length
from grpo_lightning.policy.packed import PackedRow, packed_logprobs
from grpo_lightning.policy.plain import decode_plain, decode_uncached, plain_logprobs
from grpo_lightning.policy.recomputation import repeated_layers
from grpo_lightning.policy.recurrent import Mixer, recurrent_layers
from grpo_lightning.policy.split import SplitModel
from grpo_lightning.policy.tower import Tower
from grpo_lightning.policy.types import Capacity, Chooser, Group, Summarise, TokenLogprobs

log = logging.getLogger(__name__)

# The allowed root-mean-square difference in log-probs, relative to their standard deviation. Each tolerance is several
# times the error that rounding alone causes.
FP32_TOLERANCE = 2e-4
TF32_TOLERANCE = 2e-2
HALF_TOLERANCE = 0.15
# A gradient's relative error may be this many times the tolerance above, but at most 0.5.
GRADIENT_SLACK = 10
# Limits the check's memory: each probed weight holds two gradients.
MOST_PROBED_WEIGHTS = 16

# Layers of these kinds treat each token separately.
TOKENWISE_KINDS = ("mlp", "moe")

PROBE_PROMPT_LENGTH = 16
PROBE_COMPLETION_LENGTH = 6
PROBE_IMAGE_SIZE = 96, 64
# The probe is longer than any sliding window up to this size. Every window is also compared with the config's.
LONGEST_PROBED_WINDOW = 256


Logprobs = Callable[[nn.Module, Sequence[Group], float, Summarise, bool, Tower | None], TokenLogprobs]
Decoder = Callable[[nn.Module, Sequence[Group], Sequence[int], Chooser, Capacity, Tower | None], None]


class Path(NamedTuple):
    logprobs: Logprobs
    decode: Decoder


FAST = Path(packed_logprobs, decode_shared)
PLAIN = Path(plain_logprobs, decode_plain)
UNCACHED = Path(plain_logprobs, decode_uncached)


def choose_path(model: nn.Module, try_fast: bool = True, tower: Tower | None = None) -> Path:
    """The fastest path that agrees with the model's forward. Logs a warning if it has to fall back to a slower path."""
    language_model = causal_lm(model)
    groups = _probe_groups(model, tower.vision.reserved_tokens if tower else ())

    def obstacle_to(path: Path) -> str | None:
        in_text = _obstacle(path, model, groups)
        return in_text or (_obstacle(path, model, _with_an_image(groups, tower), tower) if tower else None)

    with evaluating(model), without_gradients():
        with _widest_precision(model, groups):
            obstacle = obstacle_to(FAST) if try_fast else None
        if try_fast and not obstacle and torch.is_autocast_enabled(language_model.device.type):
            obstacle = _obstacle(FAST, model, groups)  # Check under autocast too, which uses other kernels.
        if try_fast and not obstacle:
            return FAST
        with _widest_precision(model, groups):
            cache_obstacle = obstacle_to(PLAIN)

    name = type(language_model).__name__
    warn = rank_zero_only(log.warning)
    if cache_obstacle:
        warn("%s takes the plain path and generates with no cache, which is far slower: %s.", name, cache_obstacle)
    elif obstacle:
        warn("%s takes the slower plain path: %s.", name, obstacle)
    return UNCACHED if cache_obstacle else PLAIN


def can_continue(model: nn.Module, tower: Tower | None) -> bool:
    """Whether a model on the fast path may decode from the keys of earlier turns. Logs one line if not."""
    groups = _probe_groups(model, tower.vision.reserved_tokens if tower else ())
    path = Path(plain_logprobs, _decode_second_turn)
    with evaluating(model), without_gradients(), _widest_precision(model, groups):
        obstacle = _obstacle(path, model, _with_an_image(groups, tower) if tower else groups, tower)
    if obstacle:
        name = type(causal_lm(model)).__name__
        rank_zero_only(log.warning)(
            "%s computes all earlier turns again in each turn, which is slower: %s.", name, obstacle
        )
    return not obstacle


def _decode_second_turn(
    model: nn.Module,
    prompts: Sequence[Group],
    counts: Sequence[int],
    chooser: Chooser,
    capacity: Capacity,
    tower: Tower | None,
) -> None:
    """Decode `prompts` as second turns, after first turns that generated the last two tokens of each prompt."""
    decode = partial(decode_shared, history=History(sys.maxsize))
    first_turns = [replace(one, prompt=one.prompt[:-2], completions=[one.prompt[-2:]]) for one in prompts]
    _replay(decode, model, first_turns, tower)
    decode(model, prompts, counts, chooser, capacity, tower)


def _widest_precision(model: nn.Module, groups: list[Group]) -> AbstractContextManager[Any]:
    """Turn autocast off for a sharper comparison, unless the model needs it, as flash attention does with fp32."""
    device = causal_lm(model).device.type
    if torch.is_autocast_enabled(device):
        try:
            with torch.autocast(device, enabled=False):
                plain_logprobs(model, groups[-1:], 1.0)
        except (RuntimeError, ValueError):
            forget_aborted_forward(model)
            return nullcontext()
    return torch.autocast(device, enabled=False)


def _obstacle(path: Path, model: nn.Module, groups: list[Group], tower: Tower | None = None) -> str | None:
    """The reason why `model` cannot take `path`, or None if it can."""
    expected, results = plain_logprobs(model, groups, 1.0, tower=tower).logprobs, {}
    gradient_error = 0.0
    try:
        if path is FAST:
            _check_layers(model)
            results["packed"] = path.logprobs(model, groups, 1.0, None, False, tower).logprobs
            gradient_error = 0.0 if tower else _gradient_error(model, groups)
        results["decoded"] = _replay(path.decode, model, groups, tower)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # An architecture that was not written for this can fail in any way.
        forget_aborted_forward(model)
        if isinstance(error, Unsupported):
            return str(error)
        return f"a trial raised {type(error).__name__}: {' '.join(str(error).split())[:200]}"

    allowed = _tolerance(model) * expected.std() + 10 * torch.finfo(torch.float32).eps
    for name, logprobs in results.items():
        difference = (logprobs - expected).square().mean().sqrt()
        if not all(ranks_sharing(model).gather(bool(difference <= allowed))):
            return (
                f"its {name} log-probs{' with an image' if tower else ''} differ from its forward's by {difference:.2g}"
            )
    if not all(ranks_sharing(model).gather(gradient_error <= min(GRADIENT_SLACK * _tolerance(model), 0.5))):
        return f"its packed gradient differs from its forward's by {gradient_error:.0%}"
    return None


@torch.enable_grad()
def _gradient_error(model: nn.Module, groups: list[Group]) -> float:
    """The fast path's relative gradient error in the first trainable layer, which depends on all later layers."""
    if is_sharded(model):
        return _attention_gradient_error(model, groups)
    layers = repeated_layers(causal_lm(model).get_decoder())
    trained = [[one for one in part.parameters() if one.requires_grad] for part in (*layers, model)]
    if not (weights := next(filter(None, trained), [])[:MOST_PROBED_WEIGHTS]):
        return 0.0
    totals = (path.logprobs(model, groups, 1.0, None, False, None).logprobs.sum() for path in (FAST, PLAIN))
    return _relative_error(*(torch.autograd.grad(total, weights, materialize_grads=True) for total in totals))


def _attention_gradient_error(model: nn.Module, groups: list[Group]) -> float:
    """The gradient error of attention alone, because a sharded model allows no backward pass outside a step."""
    row = _Recorder(groups, causal_lm(model).device)
    with torch.no_grad():
        row.run(SplitModel(model), None)
    *tensors, how = row.first_call
    query, key, value = inputs = [tensor.detach().requires_grad_() for tensor in tensors]
    with torch.autocast(row.token_ids.device.type, enabled=False):
        outputs = [attend(query, key, value, how) for attend in (row.attention.attend, row.attention.by_sequence)]
    return _relative_error(*(torch.autograd.grad(output.square().sum(), inputs) for output in outputs))


def _relative_error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    differences = [one.float() - other.float() for one, other in zip(actual, expected, strict=True)]
    return float(nn.utils.get_total_norm(differences) / nn.utils.get_total_norm(expected).float().clamp(min=1e-12))


def state_bytes(model: nn.Module) -> int:
    """The size of one sequence's recurrent states, for a model on the fast path."""
    if not recurrent_layers(causal_lm(model).config.get_text_config()):
        return 0
    row = _Recorder([Group([0, 0], [])], causal_lm(model).device)
    with evaluating(model), without_gradients():
        row.run(SplitModel(model), None)
    return row.state_bytes


def _check_layers(model: nn.Module) -> None:
    """Confirm that every layer is recurrent, or attention with the window that the config gives it."""
    language_model = causal_lm(model)
    config = language_model.config.get_text_config()
    window = getattr(config, "sliding_window", None)
    windows = {"full_attention": None, "sliding_attention": window}
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    recurrent, split = recurrent_layers(config), SplitModel(model)
    # A recurrent layer may attend as well.
    kinds = [
        "full_attention" if number in recurrent else kind
        for number, kind in enumerate(kinds)
        if kind not in TOKENWISE_KINDS and (number not in recurrent or isinstance(recurrent[number], CacheLayerMixin))
    ]
    if other_kinds := sorted(set(kinds) - windows.keys()):
        raise Unsupported(f"it has {' and '.join(other_kinds)} layers")
    if ((is_stateful(language_model) or recurrent) and not split.mixers) or getattr(
        config, "attention_chunk_size", None
    ):
        raise Unsupported("its layers mix tokens by other means than causal attention")

    row = _Recorder([Group([0, 0], [])], language_model.device)
    row.run(split, None)
    if not row.windows:
        raise Unsupported("it does not use transformers' attention interface")
    if row.windows != [windows[kind] for kind in kinds]:
        raise Unsupported("its attention layers or their sliding windows do not match its config")


class _Recorder(PackedRow):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.windows: list[int | None] = []
        self.state_bytes = 0

    @override
    def attend(self, query: Tensor, key: Tensor, value: Tensor, how: Attention) -> Tensor:
        if not self.windows:
            # A copy, because a sharded weight is released after its layer has run.
            sinks = None if how.sinks is None else how.sinks.detach().clone()
            self.first_call: tuple[Any, ...] = query, key, value, how._replace(sinks=sinks)
        self.windows.append(how.window)
        return super().attend(query, key, value, how)

    @override
    def mix(self, mixer: Mixer, inputs: Tensor) -> Tensor:
        outputs, state = self.segments(mixer).run(mixer, inputs, {})
        self.state_bytes += sum(tensor[0].numel() * tensor.element_size() for tensor in state.values())
        return outputs


def _probe_groups(model: nn.Module, reserved: Sequence[int]) -> list[Group]:
    """Two groups of random tokens, with prompts of unequal length."""
    config = causal_lm(model).config.get_text_config()
    window = getattr(config, "sliding_window", None) or 0
    length = PROBE_PROMPT_LENGTH + (window if window <= LONGEST_PROBED_WINDOW else 0)
    if limit := context_length(config):
        length = min(length, limit - PROBE_COMPLETION_LENGTH)
    generator, vocabulary = (
        random.Random(0),
        [token for token in range(vocabulary_size(model)) if token not in reserved],
    )
    return [
        Group(
            generator.choices(vocabulary, k=prompt_length),
            [generator.choices(vocabulary, k=PROBE_COMPLETION_LENGTH) for _ in range(2)],
        )
        for prompt_length in (length, 3)
    ]


def _with_an_image(groups: list[Group], tower: Tower) -> list[Group]:
    """The groups with an image added. Each keeps one completion, because the plain path runs the tower for each."""
    vision, (first, second) = tower.vision, groups
    pixels = random.Random(0).randbytes(3 * PROBE_IMAGE_SIZE[0] * PROBE_IMAGE_SIZE[1])
    picture = PIL.Image.frombytes("RGB", PROBE_IMAGE_SIZE, pixels)
    prompt = vision.expand([*first.prompt[:2], vision.placeholder, *first.prompt[-2:]], [picture.size])
    with_image = Group(prompt, first.completions[:1], images=vision.locate(prompt, [picture]))
    return [with_image, Group(second.prompt, second.completions[:1])]


def _replay(decode: Decoder, model: nn.Module, groups: list[Group], tower: Tower | None) -> Tensor:
    """The log-probs that `decode` gives the groups' completions."""
    completions = [completion for group in groups for completion in group.completions]
    replay = _Replay(torch.tensor(completions, device=causal_lm(model).device))
    can_copy = copied_bytes(model) <= default_gigabytes(causal_lm(model).device) * 1e9 / 2
    capacity = Capacity(len(completions), len(groups), len(groups), can_copy)
    decode(model, groups, [len(group.completions) for group in groups], replay, capacity, tower)
    return replay.logprobs.flatten()


class _Replay:
    """A `Chooser` that picks the given tokens [rows, length], and records their log-probs."""

    def __init__(self, tokens: Tensor) -> None:
        self._tokens = tokens
        self.max_tokens = tokens.shape[1]
        self.logprobs = torch.zeros_like(tokens, dtype=torch.float32)

    def choose(self, logits: Tensor, rows: Tensor, position: Tensor | int) -> Tensor:
        tokens = self._tokens[rows, position]
        self.logprobs[rows, position] = tempered_logprobs(logits, 1.0).gather(1, tokens[:, None])[:, 0]
        return tokens

    def finished(self, rows: Tensor) -> Tensor:
        return torch.zeros_like(rows, dtype=torch.bool)


def _tolerance(model: nn.Module) -> float:
    device = causal_lm(model).device.type
    if torch.is_autocast_enabled(device) or any(parameter.element_size() < 4 for parameter in model.parameters()):
        return HALF_TOLERANCE
    backend = torch.backends.cuda if device == "cuda" else torch.backends.mkldnn
    return {"tf32": TF32_TOLERANCE, "bf16": HALF_TOLERANCE}.get(backend.matmul.fp32_precision, FP32_TOLERANCE)
