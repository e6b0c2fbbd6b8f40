"""Small helpers that every other package may import. None of them implements a part of GRPO."""
