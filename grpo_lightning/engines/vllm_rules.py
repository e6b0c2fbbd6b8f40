"""The options and checks that both vLLM engines share, so that they sample as TorchEngine does."""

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
# vLLM's server refuses more. Any further stop strings are applied afterwards, by cutting the completion.
MOST_STOP_STRINGS = 4
# vLLM can only bias a token's logit, not ban the token. Its server limits the size of the bias, and its GPU sampler
# limits the number of biased tokens.
SUPPRESSING_BIAS = -100.0
MOST_SUPPRESSED_TOKENS = 1024
# vLLM refuses bf16 on a GPU whose compute capability is lower, such as a T4.
OLDEST_WITH_BF16 = (8, 0)
# A short test request. Comparing its answers shows whether vLLM has applied an adapter or new weights.
PROBE = Request(prompt=[1, 2, 3, 4], seeds=[0])
PROBE_SAMPLING = Sampling(max_completion_length=2)
PROBE_ENDING = Ending(frozenset(), PROBE_SAMPLING)


def sampling_parameters(request: Request, seed: int, sampling: Sampling, ending: Ending) -> dict[str, Any]:
    """vLLM's sampling parameters. All are set, because vLLM fills unset ones from the model's generation config."""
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
            f"A prompt and its completion can take {needed} tokens, but vLLM's `max_model_len` is {limit}. Raise"
            " `max_model_len`, or lower `max_completion_length`. If an environment adds to the prompts, also set"
            " `max_prompt_length`."
        )


def check_can_suppress(sampling: Sampling) -> None:
    if (count := len(set(sampling.suppress_tokens or ()))) > MOST_SUPPRESSED_TOKENS:
        raise ValueError(
            f"`suppress_tokens` has {count} tokens, and vLLM takes {MOST_SUPPRESSED_TOKENS}. List fewer, or use"
            " TorchEngine."
        )


def format_options(model: nn.Module) -> dict[str, str]:
    """Make vLLM read Mistral's files in transformers' format. It prefers Mistral's, whose weights have other names."""
    is_mistral = causal_lm(model).config.model_type.startswith(("mistral", "ministral", "mixtral"))
    return dict.fromkeys(("config_format", "load_format", "tokenizer_mode"), "hf") if is_mistral else {}


def check_can_reload(model: nn.Module, on_cpu: bool) -> None:
    if on_cpu and any("experts" in name for name, _ in model.named_parameters()):
        raise ValueError(
            "On a CPU, vLLM scrambles a mixture of experts when it reloads the weights. Use TorchEngine for this model."
        )


def check_can_quantize(model: nn.Module) -> None:
    if quantization_of(model).get("quant_method") == "bitsandbytes" and find_spec("vllm_bnb_plugin") is None:
        raise ImportError("vLLM needs a plugin for a 4-bit base. Install it with `pip install vllm-bnb-plugin`.")


def file_options(base_options: Mapping[str, Any]) -> dict[str, Any]:
    """The options of `from_pretrained` that select the model's files, under vLLM's names."""
    if base_options.get("subfolder"):
        raise ValueError("vLLM cannot load a model from a `subfolder`. Download it, and give that folder as `model`.")
    names = {"revision": "revision", "cache_dir": "download_dir", "trust_remote_code": "trust_remote_code"}
    given = {own: base_options[name] for name, own in names.items() if name in base_options}
    return {name: value if value is True else str(value) for name, value in given.items()}


def engine_dtype(model: nn.Module, dtype: torch.dtype, on_gpus: bool, with_lora: bool) -> torch.dtype:
    """The trainer's `dtype` or, if vLLM has no kernels for it, the nearest dtype that vLLM supports."""
    config = causal_lm(model).config.get_text_config()
    layers = getattr(config, "layer_types", None) or ()
    # 16 bits are needed for 4-bit layers, for LoRA and linear attention on a GPU, and for Qwen's linear attention on a
    # CPU.
    needs_16_bits = quantization_of(model).get("load_in_4bit") or (
        (with_lora or "linear_attention" in layers) if on_gpus else hasattr(config, "linear_key_head_dim")
    )
    if dtype == torch.float32 and needs_16_bits:
        dtype = torch.bfloat16
    if dtype == torch.bfloat16 and on_gpus and torch.cuda.get_device_capability() < OLDEST_WITH_BF16:
        return torch.float16
    return dtype


def check_lora_dtype(dtype: object) -> None:
    """Refuse an explicit fp32 for LoRA on a GPU, where vLLM would fail an assertion inside a kernel."""
    if str(dtype).removeprefix("torch.") in ("float32", "float"):
        raise ValueError(
            "On a GPU, vLLM applies an adapter only in 16 bits. Leave out vLLM's `dtype`. Or, to generate in fp32,"
            " send merged weights: give VLLMEngine `enable_lora=False`, or add `--no-enable-lora` to"
            " VLLMServerEngine's `serve_args`."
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
            f"vLLM ended a completion after {len(token_ids)} tokens with no stop token, probably because it follows"
            " the model's generation config. Start vLLM with `--generation-config vllm`, and with the policy's"
            " tokenizer."
        )
    return result


def check_adapter_applied(adapter: Adapter, load: Callable[[Adapter], None], probe: Callable[[], object]) -> None:
    """Test each kind of adapted layer: vLLM silently skips a layer that it cannot find or that its kernels bypass."""
    without, ignored = probe(), []
    for kind in adapter.kinds:
        load(adapter.exaggerated(kind))
        if probe() == without:
            ignored.append(kind)
    if ignored == adapter.kinds:
        raise RuntimeError(
            f"vLLM ignores this adapter, because it cannot adapt any of the adapter's layers. {MERGE_INSTEAD}"
        )
    if ignored:
        raise RuntimeError(
            f"vLLM ignores the adapter on {ignored}, so it would sample from another model. Leave these layers out of"
            f" `target_modules`. {MERGE_INSTEAD}"
        )
