"""One optimizer step and what surrounds it: micro-batches, the optimizer, metrics, health and checkpoints."""
