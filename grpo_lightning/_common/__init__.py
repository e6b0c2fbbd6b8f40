"""Small tools that every layer shares. They know nothing of GRPO."""
