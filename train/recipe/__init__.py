"""What a run should do, as people write it."""
