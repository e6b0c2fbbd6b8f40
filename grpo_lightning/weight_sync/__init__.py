"""A model's weights on their way to an inference engine. VLLMWeightSync sends them, and the vLLM engines receive."""
