"""Loading a language model, and computing its log-probs and next tokens."""
