"""Splits a causal LM into its trunk (the embeddings and layers) and its output head."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from grpo_lightning._common.models import causal_lm
from grpo_lightning._common.modes import replaced_forwards
from grpo_lightning._compat.transformers import attention_implementation
from grpo_lightning.policy.attention import IMPLEMENTATION, WITH_MASKS, Layout
from grpo_lightning.policy.recurrent import Mixer, find_mixers


class SplitModel:
    """Runs the layers on all tokens and the output head on only those that need it."""

    def __init__(self, model: nn.Module) -> None:
        self._model = causal_lm(model)
        self._trunk, self.mixers = self._model.get_decoder(), find_mixers(model)
        self._output_type: type = dict

    def states(self, token_ids: Tensor, positions: Tensor, layout: Layout, **options: Any) -> Tensor:
        """The final hidden states [batch * tokens, width] of `token_ids` [batch, tokens]."""
        return self.run_trunk(token_ids, positions, layout, **options).last_hidden_state.flatten(0, 1)

    def run_trunk(self, token_ids: Tensor, positions: Tensor, layout: Layout, **options: Any) -> Any:
        """Run the trunk. If `options` hold image features, run the multimodal base model, which inserts them."""

        def mix(mixer: Mixer, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            return layout.mix(mixer, hidden_states)

        trunk, implementation = self._trunk, IMPLEMENTATION
        if "mm_encoder_outputs" in options:
            trunk, implementation = self._model.base_model, WITH_MASKS
            # With no mask, transformers would detect packed sequences, and change its mask function.
            options["attention_mask"] = torch.ones_like(token_ids)
        with (
            attention_implementation(self._trunk.config, implementation),
            attention_implementation(self._model.config.get_text_config(), implementation),
            replaced_forwards({mixer.module: partial(mix, mixer) for mixer in self.mixers}),
        ):
            output = trunk(input_ids=token_ids, position_ids=positions, use_cache=False, layout=layout, **options)
        self._output_type = type(output)
        return output

    def logits(self, states: Tensor) -> Tensor:
        """The logits [tokens, vocabulary] for the given hidden states.

        This runs the model's own forward, with the trunk replaced by a function that returns `states`. So any scale,
        soft cap or adapter on the head applies, without code for each architecture.
        """
        output = self._output_type(last_hidden_state=states[None])
        unread_ids = torch.zeros(1, len(states), dtype=torch.long, device=states.device)
        with replaced_forwards({self._trunk: lambda *args, **kwargs: output}):
            return self._model(input_ids=unread_ids, use_cache=False).logits[0]
