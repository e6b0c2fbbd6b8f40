"""Prepares a model's weights for an inference engine. `VLLMWeightSync` sends them, and the vLLM engines load them."""
