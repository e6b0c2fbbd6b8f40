# Trains SmolLM2-135M-Instruct on a CPU, from GSM8K's JSONL file. Pass that file: --data.train path/to/train.jsonl
# A model so small rarely solves a problem, so what it learns here is mostly the format.
model:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  rewards:
    - grpo_lightning.rewards.math_answer
    - fn: grpo_lightning.rewards.regex_match
      name: format
      weight: 0.5
      kwargs: {pattern: '(?i)answer is:? \$?-?\d'}
  peft_config:
    r: 16
    lora_alpha: 32
    target_modules: all-linear
  sampling:
    num_generations: 8
    max_completion_length: 64
  val_sampling:
    num_generations: 4
    max_completion_length: 64
  learning_rate: 3.0e-4
data:
  train: train.jsonl
  prompt_template: "{question}\nBe brief, and end with \"The answer is\" and the number."
  chat: true
  val_fraction: 0.005
  prompts_per_step: 3
trainer:
  max_steps: 15
  gradient_clip_val: 1.0
  enable_model_summary: false
