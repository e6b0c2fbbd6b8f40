# Qwen2.5-7B-Instruct on GSM8K, with LoRA, on one 80 GB GPU that also runs vLLM.
# This config has not been run on a GPU.
model:
  model: Qwen/Qwen2.5-7B-Instruct
  model_init_kwargs: {dtype: bfloat16}
  rewards:
    - grpo_lightning.rewards.last_number
  peft_config:
    r: 16
    lora_alpha: 32
    target_modules: all-linear
  sampling:
    num_generations: 8
    max_completion_length: 768
  engine:
    class_path: grpo_lightning.engines.VLLMEngine
    init_args:
      gpu_memory_utilization: 0.4
  learning_rate: 2.0e-5
  warmup_ratio: 0.03
  gradient_checkpointing: true
  val_every_n_steps: 100
data:
  train:
    class_path: grpo_lightning.data.GSM8K
    init_args: {split: train}
  val:
    class_path: grpo_lightning.data.GSM8K
    init_args: {split: test}
  prompts_per_step: 16
trainer:
  devices: 1
  precision: bf16-mixed
  max_epochs: 1
  accumulate_grad_batches: 4
  gradient_clip_val: 1.0
