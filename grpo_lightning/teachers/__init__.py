"""Whose log-probs the policy learns from, in on-policy distillation."""

from grpo_lightning.teachers.model import Teacher
from grpo_lightning.teachers.server import VLLMTeacher

__all__ = ["Teacher", "VLLMTeacher"]
