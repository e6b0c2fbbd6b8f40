# Qwen2.5-7B-Instruct on GSM8K, with LoRA on a 4-bit base, for one 24 GB GPU that also runs vLLM.
# Needs the `qlora` and `vllm` extras and `pip install vllm-bnb-plugin`. This config has not been run on a GPU.
model:
  model: Qwen/Qwen2.5-7B-Instruct
  model_init_kwargs: {dtype: bfloat16}
  quantization_config:
    load_in_4bit: true
    bnb_4bit_quant_type: nf4
    bnb_4bit_use_double_quant: true
    bnb_4bit_compute_dtype: bfloat16
  rewards:
    - grpo_lightning.rewards.last_number
  peft_config:
    r: 16
    lora_alpha: 32
    target_modules: all-linear
  sampling:
    num_generations: 8
    max_completion_length: 512
  engine:
    class_path: grpo_lightning.engines.VLLMEngine
    init_args:
      gpu_memory_utilization: 0.45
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
  prompts_per_step: 8
trainer:
  devices: 1
  precision: bf16-mixed
  max_epochs: 1
  accumulate_grad_batches: 8
  gradient_clip_val: 1.0
