# Shards a run with DeepSpeed ZeRO-3. Pass it after your own config: --config quickstart --config zero3
trainer:
  strategy:
    class_path: grpo_lightning.strategies.DeepSpeedStrategy
    init_args:
      stage: 3
      # Setting either to true saves GPU memory by using CPU memory, and makes steps slower.
      offload_optimizer: false
      offload_parameters: false
