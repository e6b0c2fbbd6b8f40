"""The trained model as a folder that transformers, PEFT and vLLM load."""
