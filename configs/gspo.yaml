# GSPO (arXiv 2507.18071). Pass it after your own config: --config my_run.yaml --config gspo
model:
  objective:
    loss_type: grpo
    importance_sampling_level: sequence
    epsilon: 3.0e-4
    epsilon_high: 4.0e-4
    beta: 0
    steps_per_rollout: 4
