# Shards a run with FSDP2. Give it after the run's own config: --config quickstart --config fsdp2
trainer:
  strategy:
    class_path: lightning.pytorch.strategies.ModelParallelStrategy
