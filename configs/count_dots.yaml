# Teaches SmolVLM-256M-Instruct to count the dots in generated pictures, with LoRA, on two CPU cores.
model:
  model: HuggingFaceTB/SmolVLM-256M-Instruct
  rewards:
    - grpo_lightning.rewards.last_number
  processor_kwargs:
    do_image_splitting: false # Each picture becomes one tile of 64 tokens. The default is 17 tiles.
  peft_config:
    r: 16
    lora_alpha: 32
    target_modules: .*text_model.*_proj
  sampling:
    num_generations: 8
    max_completion_length: 6
  learning_rate: 2.0e-4
data:
  train:
    class_path: grpo_lightning.data.CountDots
    init_args: {split: train}
  val:
    class_path: grpo_lightning.data.CountDots
    init_args: {split: val}
  prompts_per_step: 4
trainer:
  default_root_dir: runs/count_dots
  max_steps: 20
  gradient_clip_val: 1.0
  enable_model_summary: false
