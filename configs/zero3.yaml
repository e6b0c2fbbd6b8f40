# Shards a run with DeepSpeed ZeRO-3. Give it after the run's own config: --config quickstart --config zero3
trainer:
  strategy:
    class_path: grpo_lightning.strategies.DeepSpeedStrategy
    init_args:
      stage: 3
      # Each trades time for GPU memory.
      offload_optimizer: false
      offload_parameters: false
