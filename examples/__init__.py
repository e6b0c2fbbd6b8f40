"""Runnable examples: GRPO runs, subclasses of GRPOModule, and other projects that use only the callbacks."""
