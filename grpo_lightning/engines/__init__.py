"""The engines that generate completions, and the options for sampling."""

from grpo_lightning.engines.protocol import Completion, Engine, Request
from grpo_lightning.engines.sampling import Sampling
from grpo_lightning.engines.server.engine import VLLMServerEngine
from grpo_lightning.engines.torch_engine import TorchEngine
from grpo_lightning.engines.vllm_engine import VLLMEngine

__all__ = ["Completion", "Engine", "Request", "Sampling", "TorchEngine", "VLLMEngine", "VLLMServerEngine"]
