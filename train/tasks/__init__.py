"""What a model learns. Each task is one file, with its fields, encoding, loss, prediction and score."""
