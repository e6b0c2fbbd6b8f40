# Dr. GRPO (arXiv 2503.20783). Pass it after your own config: --config my_run.yaml --config dr_grpo
model:
  objective:
    loss_type: dr_grpo
    scale_rewards: none
    epsilon: 0.2
    beta: 0
  sampling:
    num_generations: 8
    max_completion_length: 3000
