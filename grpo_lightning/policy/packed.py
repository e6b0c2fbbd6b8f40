"""The fast path's training pass: a micro-batch as one row with no padding, in which shared text is computed once.

The row is the prefix tree of all sequences, each of which is a prompt and one completion. A completion's last token is
left out, because no trained token is predicted from it.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from typing_extensions import override

from grpo_lightning._common.devices import to_device
from grpo_lightning._common.models import causal_lm, vocabulary_size
from grpo_lightning._common.modes import evaluating, replaced_forwards
from grpo_lightning.distributed.weights import ranks_sharing
from grpo_lightning.policy.attention import Attention, Layout
from grpo_lightning.policy.head import logprobs_in_chunks
from grpo_lightning.policy.linears import training_linears
from grpo_lightning.policy.norms import fused_norms
from grpo_lightning.policy.prefix_tree import PrefixTree
from grpo_lightning.policy.recurrent import Mixer
from grpo_lightning.policy.routing import routing_totals
from grpo_lightning.policy.segments import Segments
from grpo_lightning.policy.split import SplitModel
from grpo_lightning.policy.tower import Seen, Tower
from grpo_lightning.policy.tree_attention import TreeAttention
from grpo_lightning.policy.types import Group, Summarise, TokenLogprobs


def packed_logprobs(
    model: nn.Module,
    groups: Sequence[Group],
    temperature: float,
    summarise: Summarise = None,
    routing: bool = False,
    tower: Tower | None = None,
) -> TokenLogprobs:
    split, linears = SplitModel(model), training_linears(model)
    row = PackedRow(groups, causal_lm(model).device)
    with replaced_forwards(linears | fused_norms(model)):
        seen = tower.see(model, groups) if tower else None
        output = row.run(split, seen, **{"output_router_logits": True} if routing else {})
    states = output.last_hidden_state[0, row.predictors]

    def to_logits(chunk: Tensor) -> Tensor:
        # The backward pass calls this again, after the caller has left eval mode.
        with evaluating(model), replaced_forwards(linears):
            return split.logits(chunk)

    result = logprobs_in_chunks(
        to_logits, states, row.targets, temperature, vocabulary_size(model), summarise, ranks_sharing(model)
    )
    totals = routing_totals(model, output.router_logits, row.counts()) if routing else None
    return TokenLogprobs(*result, states if torch.is_grad_enabled() else None, totals)


class PackedRow(Layout):
    """The layout in which each token attends only to the earlier tokens of its own sequence.

    A group with no completions counts as one sequence: its prompt.

    Attributes:
        token_ids: The row, [1, tokens].
        positions: Each token's position in its own sequence, [1, tokens].
        next_positions: For each sequence, the position of the token after its prompt.
        targets: Every token that the model wrote.
        predictors: For each target, the index in the row of the token before it.
    """

    def __init__(self, groups: Sequence[Group], device: torch.device) -> None:
        members = [(group, member) for group in groups for member in range(len(group.completions) or 1)]
        keys = [(group.keys, group.completions or [[]]) for group in groups]
        self.tree = PrefixTree([prompt + own[:-1] for prompt, completions in keys for own in completions])
        self._groups, self._device = [group for group, _ in members], device
        self.next_positions = [len(group.prompt) for group in self._groups]
        self._segments: Segments | None = None
        self._paths, self._prompt_lengths = self.tree.paths, list(self.next_positions)
        token_ids, images = np.array(self.tree.token_ids), {}
        targets: list[int] = []
        predictors: list[int] = []
        for (group, member), path in zip(members, self.tree.paths, strict=True):
            before = path[len(group.prompt) - 1 :].tolist()
            for place in group.written_places(member) if group.completions else ():
                predictors.append(before[place])
                targets.append(group.completions[member][place])
            for image in group.images:
                token_ids[path[image.places]] = group.prompt[image.places[0]]
                images[path[image.places[0]]] = image
        self._images = dict(sorted(images.items()))
        self.attention = TreeAttention(self.tree, device)
        self.token_ids, self.positions = to_device(np.array([[token_ids], [self.tree.positions]]), device)
        self.targets, self.predictors = to_device([targets, predictors], device, torch.long)

    def counts(self) -> Tensor:
        """For each token of the row, the number of sequences that share it."""
        return to_device(np.bincount(np.concatenate(self.tree.paths)), self._device)

    def run(self, split: SplitModel, seen: Seen | None, **options: Any) -> Any:
        """Run the model's layers, without the head, on the row. `seen` holds the features of its images."""
        if seen is None:
            return split.run_trunk(self.token_ids, self.positions, self, **options)
        options |= seen.inputs(self.token_ids, list(self._images.values()))
        positions = self.image_positions(seen)
        with seen.reaching_the_tower():
            return split.run_trunk(self.token_ids, self.positions if positions is None else positions, self, **options)

    def image_positions(self, seen: Seen) -> Tensor | None:
        """Position ids for models that number an image's tokens by row and column, or None for other models.

        The completion's positions continue from the largest position in the prompt.
        """
        positions, known = None, {}
        for number, (group, path) in enumerate(zip(self._groups, self.tree.paths, strict=True)):
            if id(group) not in known:
                known[id(group)] = seen.positions(group)
            if (prompt := known[id(group)]) is not None:
                if positions is None:
                    positions = np.tile(self.tree.positions, (len(prompt), 1))
                start = self.next_positions[number] = int(prompt.max()) + 1
                positions[:, path[: len(group.prompt)]] = prompt.numpy()
                positions[:, path[len(group.prompt) :]] = start + np.arange(len(path) - len(group.prompt))
        return None if positions is None else to_device(positions[:, None], self._device)

    @override
    def attend(self, query: Tensor, key: Tensor, value: Tensor, how: Attention) -> Tensor:
        return self.attention.attend(query, key, value, how)

    @override
    def mix(self, mixer: Mixer, inputs: Tensor) -> Tensor:
        return self.segments(mixer).run(mixer, inputs, {})[0]

    def segments(self, mixer: Mixer) -> Segments:
        if self._segments is None:
            self._segments = Segments(self._paths, self._prompt_lengths, self._device, mixer.ranks)
        return self._segments
