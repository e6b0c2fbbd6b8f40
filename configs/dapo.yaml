# DAPO (arXiv 2503.14476). Give it after the run's own config: --config my_run.yaml --config dapo
# The paper draws 512 prompts at once, which is `prompts_per_step: 32`. It sets no limit on the rounds, and judges ties
# by correctness alone. Here they are judged by the total reward.
model:
  objective:
    loss_type: dapo
    epsilon: 0.2
    epsilon_high: 0.28
    beta: 0
    mask_truncated_completions: true
    dynamic_sampling_rounds: 10
    steps_per_rollout: 16
  sampling:
    num_generations: 16
    max_completion_length: 20480
  # For shorter completions, scale these two with the limit above.
  rewards+:
    - fn: grpo_lightning.rewards.length_penalty
      kwargs: {free_tokens: 16384, max_tokens: 20480}
