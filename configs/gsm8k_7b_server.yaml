# Trains all weights of Qwen2.5-7B-Instruct on GSM8K, on a node with eight 80 GB GPUs.
# Seven GPUs train with ZeRO-3, and one runs a vLLM server. Run these commands in two terminals:
#   grpo-lightning serve --config gsm8k_7b_server
#   grpo-lightning fit --config gsm8k_7b_server
# The run writes a checkpoint of about 91 GB every ten minutes, and needs disk space for two checkpoints.
# This config has not been run on GPUs.
model:
  model: Qwen/Qwen2.5-7B-Instruct
  rewards:
    - grpo_lightning.rewards.last_number
  objective:
    # With `overlap`, completions come from weights that are one step old. Over a long completion, that moves the
    # importance ratio far from 1. So each token's ratio is bounded instead of the whole completion's.
    vllm_importance_sampling_mode: token_truncate
  sampling:
    num_generations: 8
    max_completion_length: 768
  engine:
    class_path: grpo_lightning.engines.VLLMServerEngine
    init_args:
      url: http://127.0.0.1:8000
      overlap: true
      devices: [7]
      gpu_memory_utilization: 0.85
      max_model_len: 1280
  learning_rate: 1.0e-6
  warmup_ratio: 0.03
  gradient_checkpointing: true
  val_every_n_steps: 50
data:
  train:
    class_path: grpo_lightning.data.GSM8K
    init_args: {split: train}
  val:
    class_path: grpo_lightning.data.GSM8K
    init_args: {split: test}
  prompts_per_step: 56
trainer:
  devices: 7
  precision: bf16-mixed
  strategy:
    class_path: grpo_lightning.strategies.DeepSpeedStrategy
    init_args: {stage: 3}
  max_epochs: 2
  accumulate_grad_batches: 4
  gradient_clip_val: 1.0
