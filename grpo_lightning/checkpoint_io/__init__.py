"""What a checkpoint holds, and how it is safely written and read."""
