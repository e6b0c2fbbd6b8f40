"""Each family's weights and adapter reach their places in real vLLM, as far as its CPU build can run them."""

import os
import sys
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.processing_utils import VideosKwargs
from transformers.utils import is_torchvision_available

from grpo_lightning._compat.transformers import SavedSettings
from grpo_lightning.engines import VLLMEngine, VLLMServerEngine, vllm_rules
from grpo_lightning.policy.vision import Vision
from grpo_lightning.weight_sync.adapter import adapter_rank_limit
from tests import real_vllm, tiny, vision
from tests.ranks import on_ranks
from tests.real_vllm import assert_agrees, needs_vllm, train
from tests.runs import prompts

pytestmark = needs_vllm

ROOMY = real_vllm.SMALL | {"kv_cache_memory_bytes": 64 << 20, "enable_prefix_caching": False}
ROWS_AND_COLUMNS = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [8, 4, 4]}}
DELTA_RULE = {"head_dim": 32, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
WIDE_TOWER = {"hidden_size": 64, "out_hidden_size": 64}
TEXT = {
    "lfm2": {"conv_bias": False, "conv_dim": 64, "block_dim": 64},
    "granitemoehybrid": {"head_dim": 32, "num_local_experts": 0, "mamba_d_head": 32},
    # Its layers with full attention use their keys' projection for the values too.
    "gemma4_text": {"head_dim": 32, "global_head_dim": 64, "attention_k_eq_v": True, "num_global_key_value_heads": 2},
}
# The options of the text model and of the tower.
SEEING = {
    "gemma3": ({"sliding_window": 64}, {}),
    "gemma4": ({"global_head_dim": 32, "use_bidirectional_attention": None}, {"default_output_length": 70}),
    "mistral3": ({}, {}),
    "qwen2_5_vl": (ROWS_AND_COLUMNS, WIDE_TOWER),
    "qwen3_vl": ({"rope_parameters": ROWS_AND_COLUMNS["rope_parameters"] | {"mrope_interleaved": True}}, WIDE_TOWER),
}
MODULES = {"gemma3": "gemma3_mm", "gemma4": "gemma4_mm", "gemma4_text": "gemma4", "qwen3_5_text": "qwen3_5"}
both_kinds = pytest.mark.parametrize("lora", [None, tiny.lora(lora_dropout=0.0)], ids=["full", "lora"])


@pytest.fixture(autouse=True, scope="module")
def _import_once():
    os.environ.update(real_vllm.ON_CPU)
    import vllm.v1.worker.cpu_worker  # noqa: F401
    from vllm import LLM  # noqa: F401


def prepare(family, architecture, processor=None):
    """In a forked process. vLLM's modules import transformers' processors for torchvision, and get those for PIL."""
    from vllm import ModelRegistry
    from vllm.multimodal.processing import context
    from vllm.transformers_utils import processor as loading

    for package, name in {"qwen2_vl": "Qwen2VL", "gemma3": "Gemma3", "gemma4": "Gemma4", "pixtral": "Pixtral"}.items():
        if not is_torchvision_available():
            module = import_module(f"transformers.models.{package}.image_processing_pil_{package}")
            setattr(module, f"{name}ImageProcessor", getattr(module, f"{name}ImageProcessorPil"))
            sys.modules[f"transformers.models.{package}.image_processing_{package}"] = module
            sys.modules["transformers.models.qwen3_vl.video_processing_qwen3_vl"] = SimpleNamespace(smart_resize=None)
    SavedSettings.valid_kwargs, loading.PROCESSOR_MAPPING_NAMES = VideosKwargs, {}
    context.cached_processor_from_config = lambda *_, **__: processor
    module = import_module(f"vllm.model_executor.models.{MODULES.get(family, family)}")
    ModelRegistry.register_model(architecture, getattr(module, architecture))
    if family == "qwen3_vl":
        module.Qwen3VLProcessingInfo.get_max_video_tokens = lambda *_: 1
        module.Qwen3VLDummyInputsBuilder.get_dummy_text = lambda _, counts: "<boi><image><eoi>" * counts["image"]


@both_kinds
@pytest.mark.parametrize("family", TEXT)
def test_models_for_text(family, lora):
    folder = tiny.saved(model := real_vllm.model(family, **TEXT[family]), "base")
    # With its own CPU kernels, vLLM computes LFM2's attention wrongly, even from the model's files.
    kernels = {"compilation_config": {"custom_ops": ["none"]}} if family == "lfm2" else {}

    def run():
        prepare(family, type(model).__name__)
        engine = VLLMEngine(**ROOMY, **kernels)
        return *train(folder, engine, {"peft_config": lora}, max_steps=2), engine.takes_adapter

    *outcome, takes_adapter = on_ranks(run, 1)[0]
    assert_agrees(*outcome, expected_pushes=2)
    assert takes_adapter == (lora is not None and family != "granitemoehybrid")


@both_kinds
@pytest.mark.parametrize("family", SEEING)
def test_models_with_images(family, lora):
    def run():
        vision.CONFIGS[family][1].update(SEEING[family][1])
        model, processor = real_vllm.seeing_model(family, **SEEING[family][0]), vision.processor(family)
        model.save_pretrained("base")
        prepare(family, type(model).__name__, processor)
        if family == "gemma3":  # On a CPU, vLLM does not let an image's tokens see each other both ways.
            Vision.token_types = lambda _, token_ids: {"token_type_ids": torch.zeros_like(token_ids)}
        options = {"tokenizer": processor, "peft_config": lora, "train_vision_tower": lora is None}
        engine, data = VLLMEngine(**ROOMY), prompts(vision.rows(), prompts_per_step=4)
        return *train("base", engine, options, data, max_steps=2), engine.takes_adapter

    *outcome, takes_adapter = on_ranks(run, 1)[0]
    assert_agrees(*outcome, expected_pushes=2)
    assert takes_adapter == (lora is not None)


@both_kinds
@pytest.mark.parametrize("kind", ["qwen3_next", "qwen3_5_text", "qwen3_5", "qwen3_5 without its tower"])
def test_qwens_hybrids_get_the_weights_that_vllm_reads_from_their_files(kind, lora):
    """The CPU build has no delta rule, so a sum stands in for it, and only the weights can be compared."""
    family = kind.split()[0]
    if family == "qwen3_next" and lora:
        pytest.skip("On a CPU, vLLM has no LoRA for a mixture of experts.")
    if family == "qwen3_5":
        rope = {"rope_parameters": ROWS_AND_COLUMNS["rope_parameters"] | {"partial_rotary_factor": 1.0}}
        model = real_vllm.seeing_model(family, **DELTA_RULE | rope)
    else:
        model = real_vllm.model(family, **DELTA_RULE | {"moe_intermediate_size": 32})
    folder = tiny.saved(model, "base")

    def stand_in(mixed_qkv, b, a, core_attn_out, layer_name):
        core_attn_out += mixed_qkv[:, -core_attn_out[0].numel() :].view_as(core_attn_out) + (a * b)[..., None]

    def weights_in_vllm(is_pushed):
        prepare(family, type(model).__name__)
        kernels = import_module("vllm.model_executor.layers.mamba.ops.cpu.gdn_attention")
        kernels.cpu_gdn_attention_core.__code__ = stand_in.__code__  # Its signature is registered with torch.
        vllm_rules.check_can_reload = lambda *_, **__: None
        engine = VLLMEngine(folder, dtype="float32", load_format="dummy" if is_pushed else "auto", **ROOMY)
        if not is_pushed:
            engine.load_weights = lambda _: None
        policy = folder if kind == family else AutoModelForCausalLM.from_pretrained(folder)
        train(policy, engine, {"peft_config": lora, "max_logprob_gap": None}, prompts(), max_steps=1)
        assert engine.takes_adapter == (lora is not None)  # Each kind of layer has then changed vLLM's answers.
        return engine.llm.apply_model(lambda own: {name: x.tolist() for name, x in own.named_parameters()})[0]

    pushed, read = (on_ranks(lambda x=x: weights_in_vllm(x), 1)[0] for x in (True, False))
    # On a CPU, vLLM reorders the experts' weights, and differently in a reload. It has read them all the same.
    assert pushed.keys() == read.keys()
    assert [name for name in read if pushed[name] != read[name] and "routed_experts" not in name] == []


@pytest.mark.parametrize("family", ["granitemoehybrid", "gpt_oss"])
def test_families_whose_base_vllm_cannot_reload_under_lora_get_merged_weights(family):
    assert adapter_rank_limit(tiny.trained_adapter(tiny.model(family), target_modules=["q_proj"])) is None


def test_a_server_for_mistral_is_kept_from_the_files_in_mistrals_own_format():
    command = VLLMServerEngine()._serving.command(vision.model("mistral3"), torch.float32, on_gpus=False)
    assert "--config-format hf --load-format hf --tokenizer-mode hf" in str(command)
