# Shards a run with FSDP2. Pass it after your own config: --config quickstart --config fsdp2
trainer:
  strategy:
    class_path: lightning.pytorch.strategies.ModelParallelStrategy
