"""Turns prompts into scored completions, in one turn or in episodes with an agent or tools."""
