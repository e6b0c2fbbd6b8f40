import random

import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from grpo_lightning._common.modes import replaced_forwards
from grpo_lightning.policy.norms import fused_norms


@pytest.mark.parametrize("seed", range(12))
def test_values_and_gradients_are_the_norms_own(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    norm = LlamaRMSNorm(width := draw.randint(2, 40), eps=draw.choice([1e-6, 0.1]))
    norm.weight.data.normal_()
    norm.requires_grad_(seed % 3 > 0)
    shape = [draw.randint(1, 3) for _ in range(draw.randint(0, 3))]
    inputs, pull = (torch.randn(*shape, 2 * width) + 1).requires_grad_(), torch.randn(*shape, width)

    def results():
        with torch.autocast("cpu", enabled=seed % 2 == 0):
            outputs = norm(inputs[..., ::2])
            with torch.no_grad():
                unrecorded = norm(inputs[..., ::2])
            wanted = [tensor for tensor in (inputs, norm.weight) if tensor.requires_grad]
            return outputs, unrecorded, torch.autograd.grad(outputs, wanted, pull)

    expected, stand_ins = results(), fused_norms(norm)
    assert stand_ins
    with replaced_forwards(stand_ins):
        torch.testing.assert_close(results(), expected)


class OffsetRMSNorm(LlamaRMSNorm):
    def forward(self, inputs):
        return super().forward(inputs) * (1 + self.weight) / self.weight


class OuterEpsilonRMSNorm(LlamaRMSNorm):
    def forward(self, inputs):
        return self.weight * inputs / (inputs.square().mean(-1, keepdim=True).sqrt() + self.variance_epsilon)


class GatedRMSNorm(LlamaRMSNorm):
    def forward(self, inputs, gate):
        return super().forward(inputs * gate)


@pytest.mark.parametrize("norm", [OffsetRMSNorm(8), OuterEpsilonRMSNorm(8), GatedRMSNorm(8), LlamaRMSNorm(8).half()])
def test_any_other_norm_is_left_alone(norm):
    assert not fused_norms(norm)
    assert (norm.weight == 1).all()
