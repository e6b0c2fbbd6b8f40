"""The plain path: only the model's own `forward` and `generate`, so it holds for any causal LM."""

import inspect
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from grpo_lightning._common.models import causal_lm
from grpo_lightning._common.modes import without_cudnn_attention
from grpo_lightning.policy.head import logprobs_in_chunks
from grpo_lightning.policy.routing import routing_totals
from grpo_lightning.policy.types import Capacity, Chooser, Group, Summarise, TokenLogprobs


def plain_logprobs(
    model: nn.Module, groups: Sequence[Group], temperature: float, summarise: Summarise = None, routing: bool = False
) -> TokenLogprobs:
    """One row per completion, padded on the right, where padding can move no position and enter no state."""
    language_model = causal_lm(model)
    pairs = [(group.prompt, completion) for group in groups for completion in group.completions]
    rows = [torch.tensor(prompt + completion[:-1]) for prompt, completion in pairs]
    token_ids = pad_sequence(rows, batch_first=True).to(language_model.device)
    mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True).to(token_ids.device)

    skipped = min(len(prompt) for prompt, _ in pairs) - 1
    count, options = token_ids.shape[1] - skipped, {"output_router_logits": True} if routing else {}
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
    totals = routing_totals(model, output.router_logits, mask.flatten()) if routing else None
    return TokenLogprobs(*result, states[0] if states else None, totals)


def decode_plain(
    model: nn.Module, prompts: Sequence[list[int]], counts: Sequence[int], chooser: Chooser, capacity: Capacity
) -> None:
    """Feed `chooser` the logits of `counts[i]` completions of each `prompts[i]`. A group at a time needs no padding."""
    language_model = causal_lm(model)
    # `generate` fills every unset option from the checkpoint's own, a repetition penalty for one.
    checkpoint_options, language_model.generation_config = language_model.generation_config, GenerationConfig()
    try:
        for prompt, rows in _batches(prompts, counts, capacity, language_model.device):
            _decode_group(language_model, prompt, rows, chooser)
    finally:
        language_model.generation_config = checkpoint_options


def decode_uncached(
    model: nn.Module, prompts: Sequence[list[int]], counts: Sequence[int], chooser: Chooser, capacity: Capacity
) -> None:
    """The same with a whole forward pass per token, for a model whose cache changes its answers."""
    language_model = causal_lm(model)
    for prompt, rows in _batches(prompts, counts, capacity, language_model.device):
        token_ids = torch.tensor([prompt] * len(rows), device=rows.device)
        for position in range(chooser.max_tokens):
            logits = _forward(language_model, token_ids, torch.ones_like(token_ids), 1).logits[:, -1]
            token_ids = torch.cat([token_ids, chooser.choose(logits, rows, position)[:, None]], dim=1)
            if chooser.finished(rows).all():
                break


@without_cudnn_attention()
def _forward(language_model: Any, token_ids: Tensor, mask: Tensor, count: int, **options: Any) -> Any:
    """With the logits of at least the last `count` positions."""
    if "logits_to_keep" in inspect.signature(language_model.forward).parameters:
        options["logits_to_keep"] = count
    return language_model(input_ids=token_ids, attention_mask=mask, use_cache=False, **options)


def _batches(
    prompts: Sequence[list[int]], counts: Sequence[int], capacity: Capacity, device: torch.device
) -> list[tuple[list[int], Tensor]]:
    """Each prompt with the numbers of its rows, in as many parts as `capacity` needs."""
    groups = zip(prompts, torch.arange(sum(counts), device=device).split(list(counts)), strict=True)
    return [(prompt, part) for prompt, rows in groups for part in rows.split(capacity.rows)]


@without_cudnn_attention()
def _decode_group(language_model: Any, prompt: list[int], rows: Tensor, chooser: Chooser) -> None:
    def allow_only_the_chosen(token_ids: Tensor, logits: Tensor) -> Tensor:
        tokens = chooser.choose(logits, rows, token_ids.shape[1] - len(prompt))
        return torch.full_like(logits, -torch.inf).scatter_(1, tokens[:, None], 0.0)

    token_ids = torch.tensor([prompt] * len(rows), device=rows.device)
    language_model.generate(
        input_ids=token_ids,
        attention_mask=torch.ones_like(token_ids),
        generation_config=GenerationConfig(max_new_tokens=chooser.max_tokens, do_sample=False, use_cache=True),
        synced_gpus=False,  # The chooser keeps the ranks of a sharded model together.
        logits_processor=LogitsProcessorList([allow_only_the_chosen]),
        stopping_criteria=StoppingCriteriaList([lambda *args, **kwargs: chooser.finished(rows)]),
    )
