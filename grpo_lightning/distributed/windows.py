"""Accumulation windows: the batches whose gradients make one optimizer step."""

import lightning as L


def window_is_open(trainer: L.Trainer) -> bool:
    """Whether the latest batch leaves gradients that no optimizer step has applied."""
    is_accumulating = trainer.state.fn == "fit" and trainer.lightning_module.automatic_optimization
    return is_accumulating and trainer.fit_loop._should_accumulate()
