"""Who generates the completions."""

from grpo_lightning.engines.sampling import Sampling
from grpo_lightning.engines.torch_engine import TorchEngine

__all__ = ["Sampling", "TorchEngine"]
