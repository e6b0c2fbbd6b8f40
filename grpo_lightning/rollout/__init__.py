"""Prompts in, scored completions out: the types, which rollout a step uses, and episodes with tools."""
