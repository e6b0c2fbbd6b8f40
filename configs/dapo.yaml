# DAPO (arXiv 2503.14476). Pass it after your own config: --config my_run.yaml --config dapo
# The paper generates for 512 prompts at once. To match it, set `prompts_per_step: 32`, since a rollout lasts 16 steps.
# Dynamic sampling differs from the paper in two ways. It stops after 10 rounds, where the paper has no limit. And it
# replaces groups whose total rewards are equal, where the paper looks at correctness alone.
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
  # If you lower `max_completion_length`, lower `free_tokens` and `max_tokens` in proportion.
  rewards+:
    - fn: grpo_lightning.rewards.length_penalty
      kwargs: {free_tokens: 16384, max_tokens: 20480}
