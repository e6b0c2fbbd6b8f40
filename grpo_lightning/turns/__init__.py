"""Rollouts of several turns, in which the model calls tools."""
