"""A tokenizer of 24 tokens and random models of many families, small enough to train in milliseconds."""

import re

import torch
import transformers
from peft import LoraConfig, get_peft_model
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    PreTrainedTokenizerFast,
)

SPECIAL = ["<pad>", "<bos>", "<eos>", "<end>", "<user>", "<assistant>"]
VOCABULARY = [*SPECIAL, *"0123456789abcde+ ?"]
PAD, BOS, EOS, END = range(4)
CHAT_TEMPLATE = (
    "<bos>{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
# Of unequal lengths, some beyond the sliding windows below.
PROMPTS = ["1+2", "abc de 345+6", "7", "e+d+c+b+a 9876", "0 0", "badcab", "42+42+42"]

SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA = SHAPE | {"intermediate_size": 48, "num_key_value_heads": 2, "max_position_embeddings": 128}
WINDOW = {"sliding_window": 5, "head_dim": 8, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_local_experts": 4, "experts_implementation": "eager", "router_aux_loss_coef": 0.5}
DELTA_RULE = {f"linear_{name}": 8 for name in ("key_head_dim", "value_head_dim", "num_key_heads", "num_value_heads")}
HYBRID = LLAMA | {"layer_types": ["linear_attention", "full_attention"], "head_dim": 8}
QWEN_HYBRID = HYBRID | DELTA_RULE | {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 32}
# A first token's output can be all but zero, and with the usual epsilon the norm after it would blow its rounding up.
QWEN_HYBRID |= {"rms_norm_eps": 1e-3}
QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "experts_implementation": "eager"}
QWEN_EXPERTS |= {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 4, "mamba_chunk_size": 8}
# In transformers 5.17, Granite 4 reports no router logits, so it can have no load-balancing loss.
GRANITE_ROUTERS = {"router_aux_loss_coef": 0.0} if transformers.__version__.startswith("5.17.") else {}
RECURRENT_FAMILIES = {
    "qwen3_5_text": QWEN_HYBRID,
    "qwen3_5_moe_text": QWEN_HYBRID | QWEN_EXPERTS,
    "qwen3_next": QWEN_HYBRID | QWEN_EXPERTS,
    "lfm2": LLAMA | {"layer_types": ["conv", "full_attention"], "conv_bias": True},
    "granitemoehybrid": HYBRID | MAMBA | EXPERTS | {"shared_intermediate_size": 16} | GRANITE_ROUTERS,
    "falcon_h1": LLAMA | MAMBA | {"mamba_d_ssm": 64, "head_dim": 8},  # Each layer is both recurrent and attention.
}
FAST_FAMILIES = RECURRENT_FAMILIES | {
    "llama": LLAMA | {"attention_dropout": 0.3},
    "qwen2": LLAMA | {"tie_word_embeddings": True},
    "qwen3": LLAMA | {"head_dim": 8},
    "gpt2": SHAPE | {"max_position_embeddings": 128},  # Absolute positions, and dropout everywhere.
    "mistral": LLAMA | {"sliding_window": 5},
    "gemma3_text": LLAMA | WINDOW | {"final_logit_softcapping": 2.0},
    "granite": LLAMA | {"logits_scaling": 3.0, "embedding_multiplier": 2.0, "attention_multiplier": 0.5},
    "cohere": LLAMA | {"logit_scale": 0.5},
    "mixtral": LLAMA | EXPERTS | {"router_jitter_noise": 0.2},
    "gpt_oss": LLAMA | WINDOW | EXPERTS | {"num_experts_per_tok": 2},  # Attention sinks.
    # Its last two layers reuse the keys of the first two.
    "gemma4_text": LLAMA
    | WINDOW
    | {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "layer_types": WINDOW["layer_types"] * 2}
    | {"global_head_dim": 16, "hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": len(VOCABULARY)},
}
PLAIN_FAMILIES = {
    "bloom": SHAPE,  # ALiBi.
    "gemma2": LLAMA | WINDOW | {"attn_logit_softcapping": 1.0, "attn_implementation": "eager"},
    "falcon": SHAPE,
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},  # No attention at all.
}
FAMILIES = FAST_FAMILIES | PLAIN_FAMILIES
TOWERS = {
    "qwen3_5": (
        DELTA_RULE | {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32},
        {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 16},
    ),
    "mistral3": (
        {"model_type": "mistral"},
        {"model_type": "pixtral", "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 8, "image_size": 32},
    ),
}
FOUR_BITS = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


def tokenizer(vocabulary=VOCABULARY, **options):
    """One token per character, after a BOS."""
    backend = Tokenizer(models.WordLevel({token: index for index, token in enumerate(vocabulary)}, unk_token="?"))
    backend.pre_tokenizer = pre_tokenizers.Split(Regex("."), "isolated")
    backend.decoder = decoders.Fuse()
    backend.add_special_tokens(SPECIAL)
    backend.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", BOS)])
    defaults = {"pad_token": "<pad>", "bos_token": "<bos>", "eos_token": "<eos>", "chat_template": CHAT_TEMPLATE}
    return PreTrainedTokenizerFast(tokenizer_object=backend, **defaults | options)


def config(family="llama", **options):
    ids = {"vocab_size": len(VOCABULARY), "pad_token_id": None, "bos_token_id": BOS, "eos_token_id": [EOS, END]}
    return AutoConfig.for_model(family, **ids | FAMILIES[family] | options)


def model(family="llama", seed=0, **options):
    """The weights are large enough that attention and positions matter, so a wrong mask shows."""
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        built = AutoModelForCausalLM.from_config(config(family, **options))
        return with_large_weights(built)


def with_large_weights(built):
    """Gemma 4's norms blow small outputs up. Left at 1, they make each step multiply the rounding before it."""
    for name, parameter in built.named_parameters():
        if parameter.ndim == 2:
            torch.nn.init.normal_(parameter, std=0.2)
        elif "gemma4" in built.config.model_type and re.search("(q|post_.*)_(layer)?norm", name):
            torch.nn.init.constant_(parameter, 0.2)
    return built


def shallow(**options):
    """One layer, for tests that are not about the forward pass. Sharding costs by the module."""
    return model(num_hidden_layers=1, **options)


def with_tower(family):
    """A language model inside the class that also reads images."""
    text, vision = TOWERS[family]
    text = LLAMA | {"vocab_size": len(VOCABULARY), "head_dim": 8, "eos_token_id": EOS, "initializer_range": 0.2} | text
    vision = {"hidden_size": 16, "intermediate_size": 16} | vision
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return AutoModelForImageTextToText.from_config(
            AutoConfig.for_model(family, text_config=text, vision_config=vision)
        )


def classifier(labels=1, family="llama", **options):
    with torch.random.fork_rng():
        torch.manual_seed(2)
        options = {"num_labels": labels, "pad_token_id": PAD, "initializer_range": 0.2} | options
        return AutoModelForSequenceClassification.from_config(config(family, **options))


def saved(built, folder, **tokenizer_options):
    built.save_pretrained(folder)
    tokenizer(**tokenizer_options).save_pretrained(folder)
    return str(folder)


def lora(**options):
    return LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": "all-linear", "lora_dropout": 0.3} | options)


def narrow_lora():
    """For long runs of a Llama under ZeRO-3, whose hooks cost by the module."""
    return lora(target_modules=["v_proj", "down_proj"])


def trained_adapter(base=None, **options):
    """A PeftModel whose adapter changes its answers."""
    with torch.random.fork_rng():
        torch.manual_seed(1)
        adapted = get_peft_model(base or shallow(), lora(task_type="CAUSAL_LM", **options))
        with torch.no_grad():
            for parameter in adapted.parameters():
                if parameter.requires_grad:
                    parameter += 0.05 * torch.randn_like(parameter)
    return adapted


def chat(text):
    return [{"role": "user", "content": text}]
