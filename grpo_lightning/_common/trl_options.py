"""Our names for those of TRL's options that are named otherwise here, or that do not exist."""

from typing import NamedTuple


class Counterpart(NamedTuple):
    """What to use in place of an option of TRL's.

    Attributes:
        key: The option's path in a config, or "" if there is no such option.
        note: What else the user has to know.
    """

    key: str
    note: str = ""


_PROMPTS = "It counts prompts over all devices: per-device batch size * devices * accumulation steps / num_generations."
_OPTIMIZER = "It takes a function or a class that builds the optimizer."
_PUSH = "The callback `HFExport` pushes the model if it has a `hub_model_id`."
_SAVE = "Add the callback `AlignedCheckpoint` with `{}`."
_COLOCATED = "Use `VLLMEngine` with `{}`."
_SERVER = "Use `VLLMServerEngine` with `{}`."
_LORA = "It takes the options of PEFT's LoraConfig, such as `{}`."
_NOT_NEEDED = "It is not needed here, so leave it out."
_NOT_SUPPORTED = "It is not supported."

_BY_COUNTERPART = {
    # The arguments of GRPOTrainer.
    "reward_funcs": Counterpart("model.rewards"),
    "reward_weights": Counterpart("model.rewards", "Each reward has its own `weight`: see `Reward`."),
    "reward_processing_classes": Counterpart("model.rewards", "Give each `RewardModel` its `tokenizer`."),
    "processing_class": Counterpart("model.tokenizer"),
    "train_dataset dataset_name": Counterpart("data.train"),
    "eval_dataset": Counterpart("data.val"),
    "rollout_func": Counterpart("model.agent", "An agent is a function that plays one episode."),
    "optimizers optim optim_args adam_beta1 adam_beta2 adam_epsilon": Counterpart("model.optimizer", _OPTIMIZER),
    "args": Counterpart("", "GRPOConfig's options belong to `GRPOModule`, `Sampling`, `Objective` and the Trainer."),
    # Batches and the length of the run.
    "per_device_train_batch_size": Counterpart("data.prompts_per_step", _PROMPTS),
    "gradient_accumulation_steps": Counterpart(
        "trainer.accumulate_grad_batches", "It only cuts a step into pieces, and `prompts_per_step` sets the size."
    ),
    "steps_per_generation generation_batch_size": Counterpart(
        "model.objective.steps_per_rollout", "It counts optimizer steps, not micro-batches or completions."
    ),
    "num_train_epochs": Counterpart("trainer.max_epochs"),
    "shuffle_dataset": Counterpart("data.shuffle"),
    "data_seed": Counterpart("model.seed"),
    "max_grad_norm": Counterpart("trainer.gradient_clip_val"),
    # Hardware.
    "bf16": Counterpart("trainer.precision", 'Set it to "bf16-mixed".'),
    "fp16": Counterpart("trainer.precision", 'Set it to "16-mixed".'),
    "use_cpu": Counterpart("trainer.accelerator", 'Set it to "cpu".'),
    "deepspeed": Counterpart("trainer.strategy", 'For ZeRO-3, set it to "deepspeed_stage_3".'),
    "fsdp fsdp_config": Counterpart("trainer.strategy", "For FSDP2, use Lightning's `ModelParallelStrategy`."),
    "full_determinism": Counterpart("trainer.deterministic"),
    "activation_checkpointing": Counterpart("model.gradient_checkpointing"),
    # Validation, logging and saving.
    "eval_steps eval_strategy": Counterpart("model.val_every_n_steps"),
    "num_generations_eval": Counterpart("model.val_sampling", "It takes the options of `Sampling`."),
    "eval_on_start": Counterpart("trainer.num_sanity_val_steps", "Set it to -1 to use all held-out prompts."),
    "logging_steps logging_strategy": Counterpart("trainer.log_every_n_steps"),
    "report_to run_name project": Counterpart("trainer.logger", "It takes a Lightning logger, such as `WandbLogger`."),
    "disable_tqdm": Counterpart("trainer.enable_progress_bar"),
    "log_completions": Counterpart("trainer.callbacks", "Add the callback `CompletionLogger`."),
    "num_completions_to_print": Counterpart("trainer.callbacks", "The callback `CompletionLogger` takes it."),
    "output_dir": Counterpart("trainer.default_root_dir"),
    "save_steps save_strategy": Counterpart("trainer.callbacks", _SAVE.format("every_n_train_steps")),
    "save_total_limit": Counterpart("trainer.callbacks", _SAVE.format('save_top_k=N, monitor="step", mode="max"')),
    "load_best_model_at_end metric_for_best_model greater_is_better": Counterpart(
        "trainer.callbacks", _SAVE.format("monitor` and `mode")
    ),
    "resume_from_checkpoint": Counterpart("ckpt_path"),
    "push_to_hub hub_model_id hub_private_repo hub_strategy": Counterpart("trainer.callbacks", _PUSH),
    "hub_token": Counterpart("", "Set the environment variable HF_TOKEN instead, or run `hf auth login`."),
    "sync_ref_model ref_model_mixup_alpha ref_model_sync_steps": Counterpart(
        "trainer.callbacks", "The callback `ReferencePolicy` takes it."
    ),
    # Generation.
    "use_vllm vllm_mode": Counterpart("model.engine", "Use `VLLMEngine` to colocate vLLM, or `VLLMServerEngine`."),
    "vllm_gpu_memory_utilization": Counterpart("model.engine", _COLOCATED.format("gpu_memory_utilization")),
    "vllm_tensor_parallel_size": Counterpart("model.engine", _COLOCATED.format("tensor_parallel_size")),
    "vllm_max_model_length": Counterpart("model.engine", _COLOCATED.format("max_model_len")),
    "vllm_enable_sleep_mode": Counterpart("model.engine", _COLOCATED.format("enable_sleep_mode")),
    "vllm_model_impl": Counterpart("model.engine", _COLOCATED.format("model_impl")),
    "vllm_server_base_url vllm_server_host vllm_server_port": Counterpart("model.engine", _SERVER.format("url")),
    "vllm_server_timeout": Counterpart("model.engine", _SERVER.format("timeout")),
    "vllm_group_port": Counterpart("model.engine", _SERVER.format("group_port")),
    "vllm_importance_sampling_cap": Counterpart("model.objective.vllm_importance_sampling_clip_max"),
    "ds3_gather_for_generation": Counterpart("model.engine", "`TorchEngine` takes it."),
    "generation_kwargs": Counterpart("model.sampling", "Only the options of `Sampling` are supported."),
    # The options of TRL's own command line.
    "model_name_or_path": Counterpart("model.model"),
    "teacher_model_name_or_path": Counterpart("model.teacher"),
    "model_revision": Counterpart("model.model_init_kwargs", "Put `revision` in it."),
    "dtype torch_dtype": Counterpart("model.model_init_kwargs", "Put `dtype` in it."),
    "attn_implementation": Counterpart("model.model_init_kwargs", "Put `attn_implementation` in it."),
    "use_peft lora_r": Counterpart("model.peft_config", _LORA.format("r")),
    "lora_target_modules": Counterpart("model.peft_config", _LORA.format("target_modules")),
    "lora_modules_to_save": Counterpart("model.peft_config", _LORA.format("modules_to_save")),
    "lora_target_parameters": Counterpart("model.peft_config", _LORA.format("target_parameters")),
    "load_in_4bit bnb_4bit_quant_type use_bnb_nested_quant": Counterpart(
        "model.quantization_config", "It takes the options of BitsAndBytesConfig."
    ),
    "dataset_config dataset_train_split dataset_test_split dataset_streaming": Counterpart(
        "data.train", "Give it a `HubDataset`."
    ),
    # Those without a counterpart.
    "disable_dropout remove_unused_columns pad_to_multiple_of per_device_eval_batch_size auto_find_batch_size"
    " use_transformers_continuous_batching use_transformers_paged transformers_continuous_batching_config"
    " cache_implementation use_cache do_train do_eval"
    " gradient_checkpointing_kwargs dataloader_num_workers dataloader_pin_memory dataloader_drop_last"
    " ddp_find_unused_parameters logging_first_step lora_task_type log_multimodal": Counterpart("", _NOT_NEEDED),
    "repetition_penalty vllm_structured_outputs_regex use_liger_kernel log_unique_prompts log_completions_hub_repo"
    " cast_lm_head_to_fp32 load_in_8bit torch_compile neftune_noise_alpha": Counterpart("", _NOT_SUPPORTED),
}

COUNTERPARTS = {name: counterpart for names, counterpart in _BY_COUNTERPART.items() for name in names.split()}
