"""Timings. None of these is a test."""
