"""A live run's checkpoints and logs."""
