"""What both vLLM engines ask for and check, so that they sample as TorchEngine does."""

from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn

from grpo_lightning.engines.ending import Ending
from grpo_lightning.engines.protocol import Completion, Request
from grpo_lightning.engines.sampling import Sampling
from grpo_lightning.policy.quantization import quantization_of

ADAPTER_NAME = "grpo-lightning"
# vLLM's server refuses more. What it writes beyond any of the others is cut off afterwards.
MOST_STOP_STRINGS = 4
# Scored with and without an adapter, to see that vLLM applies it.
PROBE = Request(prompt=[1, 2, 3, 4], seeds=[0])
PROBE_SAMPLING = Sampling(max_completion_length=2)
PROBE_ENDING = Ending(frozenset(), PROBE_SAMPLING)


def sampling_parameters(request: Request, seed: int, sampling: Sampling, ending: Ending) -> dict[str, Any]:
    """All are spelled out, because vLLM fills the gaps from the checkpoint's generation config."""
    return {
        "seed": seed,
        "max_tokens": request.max_tokens(sampling),
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k,
        "min_p": sampling.min_p or 0.0,
        "repetition_penalty": 1.0,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "ignore_eos": True,
        "stop_token_ids": sorted(ending.stop_ids),
        "stop": ending.strings[:MOST_STOP_STRINGS],
        "skip_special_tokens": False,
        "spaces_between_special_tokens": False,
        "logprobs": 0,
    }


def check_length(needed: int, limit: int) -> None:
    if needed > limit:
        raise ValueError(
            f"A prompt and a whole completion take {needed} tokens, and vLLM's `max_model_len` is {limit}. Raise it, or"
            " lower `max_completion_length`. With environments, which can add to a prompt, set `max_prompt_length`."
        )


def check_can_reload(model: nn.Module, on_cpu: bool) -> None:
    if on_cpu and any("experts" in name for name, _ in model.named_parameters()):
        raise ValueError("On a CPU, vLLM scrambles a mixture of experts when it reloads one. Use TorchEngine there.")


def check_can_quantize(model: nn.Module) -> None:
    if quantization_of(model).get("quant_method") == "bitsandbytes" and find_spec("vllm_bnb_plugin") is None:
        raise ImportError("vLLM needs a plugin for a 4-bit base. Install it with `pip install vllm-bnb-plugin`.")


def file_options(base_options: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `from_pretrained`, under vLLM's names."""
    if base_options.get("subfolder"):
        raise ValueError("vLLM cannot load a model from a `subfolder`. Download it, and give that folder as `model`.")
    names = {"revision": "revision", "cache_dir": "download_dir", "trust_remote_code": "trust_remote_code"}
    given = {own: base_options[name] for name, own in names.items() if name in base_options}
    return {name: value if value is True else str(value) for name, value in given.items()}


def engine_dtype(model: nn.Module, dtype: torch.dtype) -> torch.dtype:
    """The trainer's `dtype`, except that vLLM's 4-bit layers cannot load in fp32."""
    is_4_bit = quantization_of(model).get("load_in_4bit")
    return torch.bfloat16 if is_4_bit and dtype == torch.float32 else dtype


def longest(requests: Sequence[Request], sampling: Sampling) -> int:
    return max((len(request.prompt) + request.max_tokens(sampling) for request in requests), default=0)


def completion(
    request: Request, token_ids: list[int], logprobs: list[float], sampling: Sampling, ending: Ending
) -> Completion:
    result = ending.completion(request.prompt, token_ids, logprobs)
    if result.truncated and len(token_ids) < request.max_tokens(sampling):
        raise RuntimeError(
            f"vLLM ended a completion after {len(token_ids)} tokens with no stop token. It is probably following the"
            " checkpoint's generation config. Start it with `--generation-config vllm`, and the policy's tokenizer."
        )
    return result


def check_adapter_applied(without: Sequence[Completion], with_adapter: Sequence[Completion]) -> None:
    """vLLM skips adapter weights whose names match none of its modules, and says nothing."""
    if list(without) == list(with_adapter):
        raise RuntimeError(
            "vLLM ignores this adapter: its names match none of vLLM's modules. Send merged weights instead, with"
            " `enable_lora=False` for VLLMEngine, or a server without `--enable-lora`."
        )
