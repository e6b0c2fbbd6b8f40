# The full configuration of the grpo-lightning run in this folder.
# lightning.pytorch==2.6.6
seed_everything: 0
trainer:
  accelerator: cpu
  strategy: auto
  devices: auto
  num_nodes: 1
  precision: null
  logger: null
  callbacks:
  - class_path: grpo_lightning.callbacks.AlignedCheckpoint
    init_args:
      dirpath: null
      filename: last
      monitor: null
      verbose: false
      save_last: null
      save_top_k: 1
      save_on_exception: false
      save_weights_only: false
      mode: min
      auto_insert_metric_name: true
      every_n_train_steps: 2
      train_time_interval: null
      every_n_epochs: null
      save_on_train_epoch_end: null
      enable_version_counter: true
  fast_dev_run: false
  max_epochs: null
  min_epochs: null
  max_steps: 3
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: -1
  log_every_n_steps: 1
  enable_checkpointing: null
  enable_progress_bar: false
  enable_model_summary: null
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: run
  enable_autolog_hparams: true
  model_registry: null
model:
  model: model
  rewards:
  - class_path: grpo_lightning.Reward
    init_args:
      fn: tests.runs.hashed
      name: null
      weight: 2.0
      kwargs: null
      timeout: null
      on_failure: stop
  tokenizer: null
  peft_config:
    class_path: peft.LoraConfig
    init_args:
      task_type: null
      peft_type: null
      auto_mapping: null
      peft_version: null
      base_model_name_or_path: null
      revision: null
      inference_mode: false
      r: 2
      target_modules:
      - v_proj
      exclude_modules: null
      lora_alpha: 8
      lora_dropout: 0.0
      fan_in_fan_out: false
      bias: none
      use_rslora: false
      modules_to_save: null
      init_lora_weights: true
      layers_to_transform: null
      layers_pattern: null
      rank_pattern: {}
      alpha_pattern: {}
      megatron_config: null
      megatron_core: megatron.core
      trainable_token_indices: null
      loftq_config:
        loftq_bits: 4
        loftq_iter: 1
      eva_config: null
      corda_config: null
      astra_config: null
      lora_ga_config: null
      use_dora: false
      velora_config: null
      alora_invocation_tokens: null
      use_qalora: false
      qalora_group_size: 16
      monteclora_config: null
      layer_replication: null
      runtime_config:
        ephemeral_gpu_offload: false
      lora_bias: false
      target_parameters: null
      use_bdlora: null
      arrow_config: null
      kasa_config: null
      ensure_weight_tying: false
  quantization_config: null
  objective:
    loss_type: dapo
    beta: 0.1
    epsilon: 0.2
    epsilon_high: null
    scale_rewards: group
    mask_truncated_completions: false
    num_iterations: 1
    use_bias_correction_kl: true
    vllm_importance_sampling_correction: true
    vllm_importance_sampling_mode: sequence_mask
    vllm_importance_sampling_clip_max: 3.0
    vllm_importance_sampling_clip_min: null
    steps_per_rollout: 1
    dynamic_sampling_rounds: 0
    baseline: mean
    multi_objective_aggregation: sum_then_normalize
    advantage_fn: null
    loss_fn: null
    importance_sampling_level: token
    delta: null
    sapo_temperature_pos: 1.0
    sapo_temperature_neg: 1.05
    vespo_k_pos: 2.0
    vespo_lambda_pos: 3.0
    vespo_k_neg: 3.0
    vespo_lambda_neg: 2.0
    off_policy_mask_threshold: null
    top_entropy_quantile: 1.0
    entropy_coef: 0.0
    use_adaptive_entropy: false
    entropy_target: 0.2
    entropy_coef_delta: 0.005
    entropy_coef_min: 0.0
    entropy_coef_max: 1.0
    router_aux_loss_coef: null
  sampling:
    num_generations: 3
    max_completion_length: 8
    temperature: 1.0
    top_p: 1.0
    top_k: 0
    min_p: null
    stop_strings: null
    max_tool_calling_iterations: null
  val_sampling: null
  engine:
    class_path: grpo_lightning.engines.TorchEngine
    init_args:
      ds3_gather_for_generation: true
      decoding_gigabytes: null
  optimizer: null
  lr_scheduler: null
  learning_rate: 0.01
  weight_decay: null
  lr_scheduler_type: constant
  warmup_ratio: 0.0
  model_init_kwargs: null
  trust_remote_code: false
  gradient_checkpointing: false
  fast_path: true
  max_logprob_gap: 0.3
  val_every_n_steps: null
  seed: 0
  tools: null
  environment_factory: null
  tool_timeout: 60.0
  tool_concurrency: 64
data:
  train: '[''1+2'', ''abc de 345+6'', ''7'', ''e+d+c+b+a 9876'', ''0 0'', ''badcab'',
    ''42+42+42'']'
  val: '[''1+2'', ''abc de 345+6'']'
  prompts_per_step: 3
  shuffle: true
  prompt_column: null
  prompt_template: null
  system_prompt: null
  chat: false
  chat_template_kwargs: null
  val_fraction: null
  max_prompt_length: null
  long_prompts: refuse
  encoding: null
ckpt_path: null
weights_only: null
