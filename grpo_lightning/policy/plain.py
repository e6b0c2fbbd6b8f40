"""The plain path. It uses only the model's own `forward` and `generate`, so it works for any causal LM."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from grpo_lightning._common.models import causal_lm
from grpo_lightning._common.modes import without_cudnn_attention
from grpo_lightning.distributed.weights import ranks_sharing
from grpo_lightning.policy.head import logprobs_in_chunks
from grpo_lightning.policy.routing import routing_totals
from grpo_lightning.policy.tower import IDLE_PICTURE, Tower, on_model
from grpo_lightning.policy.types import Capacity, Chooser, Group, Summarise, TokenLogprobs


def plain_logprobs(
    model: nn.Module,
    groups: Sequence[Group],
    temperature: float,
    summarise: Summarise = None,
    routing: bool = False,
    tower: Tower | None = None,
) -> TokenLogprobs:
    """Log-probs from one row per completion. Padding is on the right, where it affects no position or state."""
    language_model = causal_lm(model)
    pairs = [(group.prompt, completion) for group in groups for completion in group.completions]
    rows = [torch.tensor(prompt + completion[:-1]) for prompt, completion in pairs]
    pictures = [[image.picture for image in group.images] for group in groups for _ in group.completions]
    if tower and _needs_an_image(model, tower, any(pictures)):
        rows.append(torch.tensor(tower.vision.expand([tower.vision.placeholder], [IDLE_PICTURE.size])))
        pictures.append([IDLE_PICTURE])
    token_ids = pad_sequence(rows, batch_first=True).to(language_model.device)
    mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True).to(token_ids.device)

    skipped = min(len(prompt) for prompt, _ in pairs) - 1
    count, options = token_ids.shape[1] - skipped, _image_inputs(language_model, tower, token_ids, pictures)
    options |= {"output_router_logits": True} if routing else {}
    head, head_inputs = language_model.get_output_embeddings(), []
    is_watched = head is not None and torch.is_grad_enabled()
    with head.register_forward_pre_hook(lambda _, args: head_inputs.extend(args)) if is_watched else nullcontext():
        output = _forward(language_model, token_ids, mask, count, **options)
    written = [group.written_places(member) for group in groups for member in range(len(group.completions))]
    places = [
        (row, len(prompt) - 1 + place - skipped, completion[place])
        for row, (prompt, completion) in enumerate(pairs)
        for place in written[row]
    ]
    row_numbers, columns, targets = torch.tensor(places, device=token_ids.device).T
    logits, *states = (tensor[:, -count:][row_numbers, columns] for tensor in (output.logits, *head_inputs[:1]))
    result = logprobs_in_chunks(lambda chunk: chunk, logits, targets, temperature, logits.shape[-1], summarise)
    counts = mask * (torch.arange(len(rows), device=mask.device) < len(pairs))[:, None]
    totals = routing_totals(model, output.router_logits, counts.flatten()) if routing else None
    return TokenLogprobs(*result, states[0] if states else None, totals)


def _needs_an_image(model: nn.Module, tower: Tower, has_one: bool) -> bool:
    """Whether to add a dummy image, so that the tower gets a gradient or runs in step with the other ranks."""
    runs = any(ranks_sharing(model).gather(has_one)) or (torch.is_grad_enabled() and not tower.is_frozen)
    return runs and not has_one


def _image_inputs(
    language_model: Any, tower: Tower | None, token_ids: Tensor, pictures: list[list[Image]]
) -> dict[str, Any]:
    if tower is None or not any(pictures):
        return {}
    pixels = tower.vision.pixels([own for own in pictures if own])
    return on_model(pixels, language_model) | tower.vision.token_types(token_ids)


def decode_plain(
    model: nn.Module,
    prompts: Sequence[Group],
    counts: Sequence[int],
    chooser: Chooser,
    capacity: Capacity,
    tower: Tower | None = None,
) -> None:
    """Generate `counts[i]` completions of each `prompts[i]`, one prompt at a time so that no padding is needed."""
    language_model = causal_lm(model)
    # `generate` would fill every unset option, such as a repetition penalty, from the checkpoint's generation config.
    checkpoint_options, language_model.generation_config = language_model.generation_config, GenerationConfig()
    try:
        for token_ids, rows, pictures in _batches(model, prompts, counts, capacity):
            _decode_group(
                language_model, token_ids, rows, chooser, _image_inputs(language_model, tower, token_ids, pictures)
            )
    finally:
        language_model.generation_config = checkpoint_options


def decode_uncached(
    model: nn.Module,
    prompts: Sequence[Group],
    counts: Sequence[int],
    chooser: Chooser,
    capacity: Capacity,
    tower: Tower | None = None,
) -> None:
    """Like `decode_plain`, but with a full forward pass per token, for a model whose cache changes its outputs."""
    language_model = causal_lm(model)
    for token_ids, rows, pictures in _batches(model, prompts, counts, capacity):
        for position in range(chooser.max_tokens):
            images = _image_inputs(language_model, tower, token_ids, pictures)
            logits = _forward(language_model, token_ids, torch.ones_like(token_ids), 1, **images).logits[:, -1]
            token_ids = torch.cat([token_ids, chooser.choose(logits, rows, position)[:, None]], dim=1)
            if chooser.finished(rows).all():
                break


@without_cudnn_attention()
def _forward(language_model: Any, token_ids: Tensor, mask: Tensor, count: int, **options: Any) -> Any:
    """The model's output, with the logits of at least the last `count` positions."""
    if "logits_to_keep" in inspect.signature(language_model.forward).parameters:
        options["logits_to_keep"] = count
    return language_model(input_ids=token_ids, attention_mask=mask, use_cache=False, **options)


def _batches(
    model: nn.Module, prompts: Sequence[Group], counts: Sequence[int], capacity: Capacity
) -> Iterator[tuple[Tensor, Tensor, list[list[Image]]]]:
    """Yield the token ids, row numbers and pictures of each prompt's rows, in batches that fit `capacity`."""
    device = causal_lm(model).device
    for group, numbers in zip(prompts, torch.arange(sum(counts), device=device).split(list(counts)), strict=True):
        if len(set(ranks_sharing(model).gather(bool(group.images)))) > 1:
            raise ValueError(
                "On the plain path, a sharded model cannot generate while one rank's prompt has an image and another"
                " rank's has none. Set TorchEngine's `ds3_gather_for_generation=True`."
            )
        for rows in numbers.split(capacity.rows):
            pictures = [[image.picture for image in group.images]] * len(rows)
            yield torch.tensor([group.prompt] * len(rows), device=device), rows, pictures


@without_cudnn_attention()
def _decode_group(language_model: Any, prompts: Tensor, rows: Tensor, chooser: Chooser, images: dict[str, Any]) -> None:
    def allow_only_the_chosen(token_ids: Tensor, logits: Tensor) -> Tensor:
        tokens = chooser.choose(logits, rows, token_ids.shape[1] - prompts.shape[1])
        return torch.full_like(logits, -torch.inf).scatter_(1, tokens[:, None], 0.0)

    language_model.generate(
        input_ids=prompts,
        attention_mask=torch.ones_like(prompts),
        **images,
        generation_config=GenerationConfig(max_new_tokens=chooser.max_tokens, do_sample=False, use_cache=True),
        synced_gpus=False,  # The chooser keeps the ranks of a sharded model in step.
        logits_processor=LogitsProcessorList([allow_only_the_chosen]),
        stopping_criteria=StoppingCriteriaList([lambda *args, **kwargs: chooser.finished(rows)]),
    )
