"""Our own formats: checkpoints, saved models and run directories."""
