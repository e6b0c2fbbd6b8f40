data:
  prompts_per_step: 3
  train:
  - 1+2
  - abc de 345+6
  - '7'
  - e+d+c+b+a 9876
  - 0 0
  - badcab
  - 42+42+42
  val:
  - 1+2
  - abc de 345+6
model:
  engine:
    class_path: TorchEngine
  learning_rate: 0.01
  model: model
  objective:
    beta: 0.1
  peft_config:
    r: 2
    target_modules:
    - v_proj
  rewards:
  - class_path: Reward
    init_args:
      fn: tests.runs.hashed
      weight: 2
  sampling:
    max_completion_length: 8
    num_generations: 3
trainer:
  accelerator: cpu
  callbacks:
  - class_path: AlignedCheckpoint
    init_args:
      every_n_train_steps: 2
      filename: last
  default_root_dir: run
  enable_progress_bar: false
  max_steps: 3
