"""Teachers for on-policy distillation: the models whose log-probs the policy learns from."""

from grpo_lightning.teachers.model import Teacher
from grpo_lightning.teachers.server import VLLMTeacher

__all__ = ["Teacher", "VLLMTeacher"]
