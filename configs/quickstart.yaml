# Teaches SmolLM2-135M-Instruct to add small numbers, with LoRA, in a few minutes on two CPU cores.
model:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  rewards:
    - grpo_lightning.rewards.last_number
  peft_config:
    r: 16
    lora_alpha: 32
    target_modules: all-linear
  sampling:
    num_generations: 8
    max_completion_length: 12
  learning_rate: 2.0e-4
data:
  train:
    class_path: grpo_lightning.data.Addition
    init_args: {split: train}
  val:
    class_path: grpo_lightning.data.Addition
    init_args: {split: val}
  prompts_per_step: 4
trainer:
  default_root_dir: runs/quickstart
  max_steps: 15
  gradient_clip_val: 1.0
  enable_model_summary: false
