"""What a model is asked to learn."""
