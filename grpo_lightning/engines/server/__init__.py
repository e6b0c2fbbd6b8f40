"""Generating on a `vllm serve` in another process."""
