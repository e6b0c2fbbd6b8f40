"""What both vLLM engines ask for and check, so that they sample as TorchEngine does."""

from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn

from grpo_lightning._common.models import causal_lm, quantization_of
from grpo_lightning.engines.ending import Ending
from grpo_lightning.engines.protocol import Completion, Request
from grpo_lightning.engines.sampling import Sampling
from grpo_lightning.weight_sync.adapter import MERGE_INSTEAD, Adapter

ADAPTER_NAME = "grpo-lightning"
# vLLM's server refuses more. What it writes beyond any of the others is cut off afterwards.
MOST_STOP_STRINGS = 4
# vLLM has no ban on tokens, only a bias on their logits. Its server limits the bias, and its GPU sampler their number.
SUPPRESSING_BIAS = -100.0
MOST_SUPPRESSED_TOKENS = 1024
# vLLM refuses bf16 on a GPU whose compute capability is lower, such as a T4.
OLDEST_WITH_BF16 = (8, 0)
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
        "logit_bias": dict.fromkeys(sampling.suppress_tokens or (), SUPPRESSING_BIAS) or None,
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


def check_can_suppress(sampling: Sampling) -> None:
    if (count := len(set(sampling.suppress_tokens or ()))) > MOST_SUPPRESSED_TOKENS:
        raise ValueError(
            f"`suppress_tokens` has {count} tokens, and vLLM takes {MOST_SUPPRESSED_TOKENS}. List fewer, or use"
            " TorchEngine."
        )


def format_options(model: nn.Module) -> dict[str, str]:
    """Mistral's repositories hold each model twice, and vLLM prefers the copy whose weights have other names."""
    is_mistral = causal_lm(model).config.model_type.startswith(("mistral", "ministral", "mixtral"))
    return dict.fromkeys(("config_format", "load_format", "tokenizer_mode"), "hf") if is_mistral else {}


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


def engine_dtype(model: nn.Module, dtype: torch.dtype, on_gpus: bool, with_lora: bool) -> torch.dtype:
    """The trainer's `dtype` or, where vLLM has no kernels for that, the nearest for which it has."""
    config = causal_lm(model).config.get_text_config()
    layers = getattr(config, "layer_types", None) or ()
    # These take only 16 bits: 4-bit layers, the GPU kernels of LoRA and of linear attention, and Qwen's on a CPU.
    needs_16_bits = quantization_of(model).get("load_in_4bit") or (
        (with_lora or "linear_attention" in layers) if on_gpus else hasattr(config, "linear_key_head_dim")
    )
    if dtype == torch.float32 and needs_16_bits:
        dtype = torch.bfloat16
    if dtype == torch.bfloat16 and on_gpus and torch.cuda.get_device_capability() < OLDEST_WITH_BF16:
        return torch.float16
    return dtype


def check_lora_dtype(dtype: object) -> None:
    """For a dtype that the user gave vLLM, on a GPU. It would fail an assertion inside a kernel."""
    if str(dtype).removeprefix("torch.") in ("float32", "float"):
        raise ValueError(
            "On a GPU, vLLM applies an adapter only in 16 bits. Leave its `dtype` out or, to generate in fp32, have the"
            " adapter merged: `enable_lora=False` for VLLMEngine, or `--no-enable-lora` in `serve_args`."
        )


def longest(requests: Sequence[Request], sampling: Sampling) -> int:
    return max((len(request.prompt) + request.max_tokens(sampling) for request in requests), default=0)


def completion(
    request: Request, token_ids: list[int], logprobs: list[float], sampling: Sampling, ending: Ending
) -> Completion:
    result = ending.completion(request.prompt, token_ids, logprobs)
    if sampled := set(sampling.suppress_tokens or ()).intersection(result.token_ids):
        raise RuntimeError(
            f"vLLM sampled the suppressed token {min(sampled)}, although its logit was lowered by"
            f" {-SUPPRESSING_BIAS:g}. Lower the temperature, or use TorchEngine."
        )
    if result.truncated and len(token_ids) < request.max_tokens(sampling):
        raise RuntimeError(
            f"vLLM ended a completion after {len(token_ids)} tokens with no stop token. It is probably following the"
            " checkpoint's generation config. Start it with `--generation-config vllm`, and the policy's tokenizer."
        )
    return result


def check_adapter_applied(adapter: Adapter, load: Callable[[Adapter], None], probe: Callable[[], object]) -> None:
    """vLLM says nothing if a layer's name matches none of its modules, or if its kernels go around that module."""
    without, ignored = probe(), []
    for kind in adapter.kinds:
        load(adapter.exaggerated(kind))
        if probe() == without:
            ignored.append(kind)
    if ignored == adapter.kinds:
        raise RuntimeError(f"vLLM ignores this adapter: it can adapt none of the layers that it names. {MERGE_INSTEAD}")
    if ignored:
        raise RuntimeError(
            f"vLLM ignores the adapter on {ignored}, so it would sample from another model. Leave these layers out of"
            f" `target_modules`. {MERGE_INSTEAD}"
        )
